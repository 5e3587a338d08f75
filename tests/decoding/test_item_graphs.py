import numpy as np

from slaterank.decoding import item_graphs


def test_a_full_cache_of_shares_forgets_its_oldest_items_and_never_gives_anothers(monkeypatch):
    monkeypatch.setattr(item_graphs, "_CACHE_BYTES", 4 * 3 * 8)
    cache = item_graphs.ShareCache([1, 2])
    rng = np.random.default_rng(0)
    hits = 0
    for _ in range(300):
        keys = rng.integers(20, size=rng.integers(1, 12))
        shares, missed = cache.get(keys)
        found = np.setdiff1d(np.arange(len(keys)), missed)
        assert (shares[0][found, 0] == keys[found]).all() and (shares[1][found] == -keys[found, None]).all()
        hits += len(found)
        cache.put(keys[missed], [keys[missed, None], -keys[missed, None].repeat(2, axis=1)])
    assert hits > 300 and len(cache.get(np.arange(20))[1]) >= 12
