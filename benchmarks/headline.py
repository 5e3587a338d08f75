"""The README's figures."""

import numpy as np

from benchmarks import daily, large_log, real_logs, shops, speed, toys
from benchmarks.common import HELD_OUT_SEEDS
from benchmarks.results import Tables, table, verdict

_SHOPS = {
    "fatigue": "shoppers tire of a brand",
    "shop": "they tire of a category, and compare prices",
    "ragged": "a good live ranker, and long lists",
    "pick-one": "they buy one item at most",
    "choosing": "a third of them choose one item",
}
_LOOP_RANKERS = ("daily", "best trees", "never retrained")


def _real_row(log: str) -> list[str]:
    raw, best, ours, _ = real_logs.compared(log)
    figures = [f"{ndcg:.3f}" for ndcg in (raw, best, np.mean(ours))]
    return [f"{real_logs.NAMES[log]}: NDCG@10", *figures, real_logs.verdict_on(log)]


def _simulated_row(preset: str) -> list[str]:
    gains, _ = shops.compared(preset)
    means = [f"{by_seed.mean():+.0%}" for by_seed in gains.values()]
    return [_SHOPS[preset], *means, verdict(gains["slaterank"] - gains["best trees"])]


def _tastes_rows() -> list[list[str]]:
    names = ("shoppers have tastes that are in no column", f"the same, with a log of {shops.MOST_PAGES:,} pages")
    usual, largest = ([f"{gain:+.0%}" for gain in large_log.gains(pages)] for pages in large_log.SIZES[1:])
    return [[names[0], f"{large_log.lambdamart_gain():+.0%}", *usual, "one seed"], [names[1], "", *largest, "one seed"]]


def toys_sentence() -> str:
    published = " and ".join(f"{ndcg:.3f} for {name}" for name, ndcg in list(toys.PUBLISHED.items())[1:])
    ours = toys.test_ndcg(HELD_OUT_SEEDS[0])
    return f"On Amazon Toys' real purchase sequences its NDCG@10 is **{ours:.3f}**, beside the published {published}."


def tables() -> Tables:
    header = ["", "LambdaMART", "best trees", "slaterank", "against the best trees"]
    loop, trees, stale = (daily.gains_by_day(name)[-1] for name in _LOOP_RANKERS)
    ours, tree_server = (np.median(speed.ratios(name)) for name in (speed.OURS, speed.TREE_SERVER))
    nearest = np.median(large_log.times_ours(large_log.nearest_trees()))
    return {
        "headline": f"{table(header, map(_real_row, real_logs.NAMES))}\n\n{toys_sentence()}",
        "headline-simulated": table(header, [*_tastes_rows(), *map(_simulated_row, _SHOPS)]),
        "headline-loop": (
            "In one simulated marketplace whose products come and go, ten days of the daily loop end at"
            f" **{loop:+.0%} of true GMV** over a weak live ranker.\nThe best trees, retrained on the"
            f" same days, end at {trees:+.0%}, and a model that is never retrained at {stale:+.0%}."
        ),
        "headline-speed": (
            f"A request of 100 candidates over HTTP takes {ours:.1f} times as long as LightGBM's scores alone for 500"
            f" trees. A plain server of those trees takes {tree_server:.1f} times.\nIn the largest simulated shop, a"
            f" plain server of the trees that come nearest in quality takes {nearest:.1f} times as long as slaterank."
        ),
    }
