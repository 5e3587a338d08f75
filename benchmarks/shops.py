"""slaterank beside the trees in the simulated shops, by the true GMV of their pages."""

import shutil
from functools import partial

import numpy as np

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, Judge, prepared, shop
from benchmarks.results import Case, Tables, kept, over_seeds, table, verdict
from benchmarks.shop_trees import TreePeers
from slaterank.simulation.scenarios import SCENARIOS

DAYS = 20
PAGES = 10_000
SIZES = (5_000, PAGES, 25_000)  # of the log, in `GROWING`
GROWING = "fatigue"
SHUFFLED = {"fatigue": 0, "shop": 0, "ragged": 0.05, "complements": 0.05, "pick-one": 0, "choosing": 0.3}


@kept
def gains(preset: str, pages: int, seed: int) -> dict:
    """Each ranker's true GMV over the live order."""
    folder = shop(pages, DAYS, preset, SHUFFLED[preset], seed)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml")
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]), prepared=data.workspace.place)
    ranker = model.internal

    has_context = preset not in SCENARIOS or SCENARIOS[preset].context in ("boredom", "complements")
    trees = TreePeers(folder, data, ranker.encoder, ranker.corrections.position_bias.examination, seed)
    requests = trees.requests(judge.candidates)
    variants = trees.pages(requests, preset, has_context, ranker.charge_rule)
    found = {
        "slaterank": judge.gains_of(model)["gmv"],
        "trees": {name: judge.gains(of_trees)["gmv"] for name, of_trees in variants.items()},
    }
    shutil.rmtree(data.workspace.place)
    return found


@kept
def lambdamart_gain(preset: str, seed: int) -> float:
    folder = shop(PAGES, DAYS, preset, SHUFFLED[preset], seed)
    judge = Judge(folder)
    data = prepared(folder / "config.yaml", "model.derived=[]")
    trees = TreePeers(folder, data, data.encoder, np.ones(1), seed)
    return judge.gains(trees.lambdamart(trees.requests(judge.candidates)))["gmv"]


def lambdamart_gains(preset: str) -> np.ndarray:
    return np.array([lambdamart_gain(preset, seed) for seed in HELD_OUT_SEEDS])


def compared(preset: str, pages: int = PAGES) -> tuple[dict[str, np.ndarray], str]:
    """Each ranker's gain by seed; and which trees are best, by their mean.

    A variant with a charge is the plain one in a seed where slaterank makes none.
    """
    results = [gains(preset, pages, seed) for seed in HELD_OUT_SEEDS]
    names = sorted({name for result in results for name in result["trees"]})
    variants = {
        name: [result["trees"].get(name, result["trees"].get(name.removesuffix(", charged"))) for result in results]
        for name in names
    }
    best = max((name for name in names if None not in variants[name]), key=lambda name: np.mean(variants[name]))
    ours = np.array([result["slaterank"] for result in results])
    return {"best trees": np.array(variants[best]), "slaterank": ours}, best


def cases() -> list[Case]:
    shops = [(preset, seed) for preset in SHUFFLED for seed in HELD_OUT_SEEDS]
    ours = [partial(gains, preset, PAGES, seed) for preset, seed in shops]
    return [*ours, *(partial(lambdamart_gain, *case) for case in shops)]


def size_cases() -> list[Case]:
    return [partial(gains, GROWING, pages, seed) for pages in SIZES if pages != PAGES for seed in HELD_OUT_SEEDS]


def _row(preset: str, pages: int) -> list[str]:
    by_ranker, best = compared(preset, pages)
    leads = 100 * (by_ranker["slaterank"] - by_ranker["best trees"])
    lambdamart = f"{lambdamart_gains(preset).mean():+.1%}" if pages == PAGES else ""
    means = [lambdamart, *(f"{by_ranker[name].mean():+.1%}" for name in ("best trees", "slaterank"))]
    lead = f"{over_seeds(leads, '{:+.1f}')}: {verdict(leads)}"
    return [f"`{preset}`", f"{pages:,}", f"{SHUFFLED[preset]:.0%}", *means, lead, best]


def tables() -> Tables:
    shops = [*((GROWING, pages) for pages in SIZES), *((name, PAGES) for name in SHUFFLED if name != GROWING)]
    header = ["shop", "pages", "shuffled", "LambdaMART", "best trees", "slaterank", "lead, in points", "the best trees"]
    return {"shops": table(header, (_row(*case) for case in shops))}
