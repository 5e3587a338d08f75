"""slaterank beside the trees in the simulated shops, by the true GMV of their pages."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import release
from benchmarks.common import HELD_OUT_SEEDS, Judge, prepared, shop
from benchmarks.results import Case, Tables, kept, over_seeds, table, verdict
from benchmarks.shop_trees import LARGE_GRID, TreePeers
from benchmarks.trees import Grid
from slaterank.simulation.scenarios import SCENARIOS

DAYS = 20
PAGES = 10_000
TASTES_PAGES = 40_000
MOST_PAGES = 300_000
SHUFFLED = {"tastes": 0.05, "fatigue": 0, "shop": 0, "ragged": 0.05, "pick-one": 0, "choosing": 0.3}
PRESETS = [preset for preset in SHUFFLED if preset != "tastes"]  # which `large_log.py` measures, at several sizes
_TASTES_GRIDS = {PAGES: LARGE_GRID, TASTES_PAGES: LARGE_GRID, MOST_PAGES: Grid((5,), (500,), rate=0.1)}


def config_of(preset: str, pages: int, seed: int) -> Path:
    return shop(pages, DAYS, preset, SHUFFLED[preset], seed) / "config.yaml"


@kept
def gain(preset: str, pages: int, seed: int, version: str) -> float:
    """True GMV over the live order."""
    config = config_of(preset, pages, seed)
    return Judge(config.parent).gains_of(release.model(config, seed, version))["gmv"]


@kept
def tree_gains(preset: str, pages: int, seed: int) -> dict[str, float]:
    """Of each variant. Those of the largest log are kept, to be served."""
    config = config_of(preset, pages, seed)
    judge = Judge(config.parent)
    ranker = release.model(config, seed).internal
    theta = ranker.corrections.position_bias.examination
    trees = TreePeers(config.parent, prepared(config), ranker.encoder, theta, seed)
    has_context = preset not in SCENARIOS or SCENARIOS[preset].context == "boredom"
    grid = _TASTES_GRIDS[pages] if preset == "tastes" else None
    variants = trees.variants(trees.requests(judge.candidates), preset, has_context, ranker.charge_rule, grid)
    if pages == MOST_PAGES:
        trees_file(config).write_bytes(pickle.dumps((trees.features, variants)))
    return {name: judge.gains(variant.pages)["gmv"] for name, variant in variants.items()}


def trees_file(config: Path) -> Path:
    return config.with_name("trees.pickle")


@kept
def lambdamart_gain(preset: str, pages: int, seed: int) -> float:
    config = config_of(preset, pages, seed)
    judge = Judge(config.parent)
    data = prepared(config)
    trees = TreePeers(config.parent, data, data.encoder, np.ones(1), seed)
    return judge.gains(trees.lambdamart(trees.requests(judge.candidates)))["gmv"]


def compared(preset: str) -> tuple[dict[str, np.ndarray], str]:
    """Each ranker's gain by seed; and which trees are best, by their mean.

    A variant with a charge is the plain one in a seed where slaterank makes none.
    """
    results = [tree_gains(preset, PAGES, seed) for seed in HELD_OUT_SEEDS]
    names = sorted({name for result in results for name in result})
    variants = {name: [each.get(name, each.get(name.removesuffix(", charged"))) for each in results] for name in names}
    best = max((name for name in names if None not in variants[name]), key=lambda name: np.mean(variants[name]))
    by_ranker = {
        "LambdaMART": [lambdamart_gain(preset, PAGES, seed) for seed in HELD_OUT_SEEDS],
        "best trees": variants[best],
        "slaterank": [gain(preset, PAGES, seed, release.NOW) for seed in HELD_OUT_SEEDS],
    }
    return {name: np.array(gains) for name, gains in by_ranker.items()}, best


def cases() -> list[Case]:
    shops = [(preset, PAGES, seed) for preset in PRESETS for seed in HELD_OUT_SEEDS]
    return [
        *(partial(gain, *case, release.NOW) for case in shops),
        *(partial(tree_gains, *case) for case in shops),
        *(partial(lambdamart_gain, *case) for case in shops),
    ]


def _row(preset: str) -> list[str]:
    by_ranker, best = compared(preset)
    leads = 100 * (by_ranker["slaterank"] - by_ranker["best trees"])
    means = [f"{gains.mean():+.1%}" for gains in by_ranker.values()]
    lead = f"{over_seeds(leads, '{:+.1f}')}: {verdict(leads)}"
    return [f"`{preset}`", f"{SHUFFLED[preset]:.0%}", *means, lead, best]


def tables() -> Tables:
    header = ["shop", "shuffled", "LambdaMART", "best trees", "slaterank", "lead, in points", "the best trees"]
    return {"shops": table(header, map(_row, PRESETS))}
