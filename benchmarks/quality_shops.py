"""slaterank beside the live order and the trees in the simulated shops, by the true GMV of their pages."""

import argparse
import shutil
from itertools import product

import numpy as np

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, Judge, kept, over_seeds, prepared, shop, table, yardsticks
from benchmarks.shop_trees import TreePeers
from slaterank.simulation.scenarios import SCENARIOS

DAYS = 20
PAGES = 16_000
_OWN_BENCHMARK = ("choosing", "forced-choice", "returns", "pick-one", "wide-prices", "rare-no-context")
_PRESETS = ["shop", "fatigue", *(name for name in SCENARIOS if name not in _OWN_BENCHMARK)]


@kept
def gains(preset: str, shuffled: float, seed: int) -> dict[str, float]:
    """Each ranker's true GMV over the live order."""
    folder = shop(50_000 if preset == "shop" else PAGES, DAYS, preset, shuffled, seed)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml")
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]), prepared=data.workspace.place)

    has_context = preset not in SCENARIOS or SCENARIOS[preset].context in ("boredom", "complements")
    trees = TreePeers(folder, data, model.internal, seed).pages(judge.candidates, preset, has_context)
    found = {"slaterank": judge.gain_of(model)} | {name: judge.gains(own)["gmv"] for name, own in trees.items()}
    if preset not in SCENARIOS:
        sort, greedy = (own.mean() / judge.live["gmv"].mean() - 1 for own in yardsticks(judge.truth))
        found |= {"@sort": sort, "@greedy": greedy}
    shutil.rmtree(data.workspace.place)
    return found


def row(preset: str, shuffled: float, seeds: list[int]) -> list[str]:
    """Each seed is another shop and another training. The best trees are those with the best mean."""
    results = [gains(preset, shuffled, seed) for seed in seeds]
    by_ranker = {name: np.array([own[name] for own in results]) for name in set.intersection(*map(set, results))}
    ours = by_ranker.pop("slaterank")
    way = ""
    if "@sort" in by_ranker:
        sort, greedy = by_ranker.pop("@sort"), by_ranker.pop("@greedy")
        way = over_seeds((ours - sort) / (greedy - sort), "{:.0%}")
    best = max(by_ranker, key=lambda name: by_ranker[name].mean())
    lead = over_seeds(100 * (ours - by_ranker[best]), "{:+.1f}")
    return [preset, f"{shuffled:.0%}", over_seeds(ours), f"{by_ranker[best].mean():+.1%}", lead, best, way]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=_PRESETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=HELD_OUT_SEEDS)
    parser.add_argument("--shuffled", type=float, nargs="+", default=[0, 0.05])
    arguments = parser.parse_args()
    table(
        "True GMV over the live order",
        [
            "shop",
            "shuffled",
            "slaterank",
            "best trees",
            "lead, points",
            "which",
            "from the true sort to the true greedy",
        ],
        (row(preset, share, arguments.seeds) for preset, share in product(arguments.presets, arguments.shuffled)),
    )
