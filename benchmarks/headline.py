"""The README's figures."""

import numpy as np

from benchmarks import daily, real_logs, release, shops, speed, tastes, toys
from benchmarks.common import HELD_OUT_SEEDS
from benchmarks.results import Tables, table, verdict

_SHOPS = {
    "fatigue": "shoppers tire of a brand",
    "shop": "they tire of a category, and compare prices",
    "complements": "items help each other",
    "ragged": "a good live ranker, and long lists",
    "pick-one": "they buy one item at most",
    "choosing": "a third of them choose one item",
}
_LOOP_RANKERS = ("daily", "best trees", "never retrained")


def _real_row(log: str) -> list[str]:
    raw, best, ours, _ = real_logs.compared(log)
    figures = [f"{ndcg:.3f}" for ndcg in (raw, best, np.mean(ours))]
    return [f"{real_logs.NAMES[log]}: NDCG@10", *figures, real_logs.verdict_on(log)]


def _simulated_row(name: str, lambdamart: np.ndarray, best: np.ndarray, ours: np.ndarray) -> list[str]:
    return [name, *(f"{gains.mean():+.0%}" for gains in (lambdamart, best, ours)), verdict(ours - best)]


def tastes_row() -> list[str]:
    seed = HELD_OUT_SEEDS[0]
    gains = max(tastes.tree_gains(seed).values()), tastes.trained(seed, release.NOW)["gmv"]
    return ["shoppers have tastes that are in no column", "", *(f"{gain:+.0%}" for gain in gains), "of one seed"]


def toys_sentence() -> str:
    published = " and ".join(f"{ndcg:.3f} for {name}" for name, ndcg in list(toys.PUBLISHED.items())[1:])
    ours = toys.test_ndcg(HELD_OUT_SEEDS[0])
    return f"On Amazon Toys' real purchase sequences its NDCG@10 is **{ours:.3f}**, beside the published {published}."


def tables() -> Tables:
    header = ["", "LambdaMART", "best trees", "slaterank", "against the best trees"]
    rows = [tastes_row()]
    for preset, name in _SHOPS.items():
        gains, _ = shops.compared(preset)
        rows.append(_simulated_row(name, shops.lambdamart_gains(preset), gains["best trees"], gains["slaterank"]))
    loop, trees, stale = (daily.gains_by_day(name)[:, -1].mean() for name in _LOOP_RANKERS)
    ours, tree_server = (np.median(speed.ratios(name)) for name in (speed.OURS, speed.TREE_SERVER))
    return {
        "headline": f"{table(header, map(_real_row, real_logs.NAMES))}\n\n{toys_sentence()}",
        "headline-simulated": table(header, rows),
        "headline-loop": (
            "In a simulated marketplace whose products come and go, ten days of the daily loop end at"
            f" **{loop:+.0%} of true GMV** over a weak live ranker.\nThe best trees, retrained on the"
            f" same days, end at {trees:+.0%}, and a model that is never retrained at {stale:+.0%}."
        ),
        "headline-speed": (
            f"A request of 100 candidates over HTTP takes {ours:.1f} times as long as LightGBM's scores alone for 500"
            f" trees. A plain server of those trees takes {tree_server:.1f} times."
        ),
    }
