"""The charge for competition that `auto` makes, beside none and the best fixed one, by true GMV."""

from functools import partial

import numpy as np

from benchmarks import release, shops
from benchmarks.common import HELD_OUT_SEEDS, Judge, with_rank
from benchmarks.results import Case, Tables, kept, over_seeds, table

_FIXED = (0.0, 0.3, 0.6, 1.0)
_SHOPS = ("pick-one", "choosing", "ragged")


@kept
def gains(preset: str, seed: int) -> list[float]:
    """Over the live order, under each fixed λ."""
    config = shops.config_of(preset, shops.PAGES, seed)
    model = release.model(config, seed)
    judge = Judge(config.parent)
    return [judge.gains_of(with_rank(model, competition=charge))["gmv"] for charge in _FIXED]


def cases() -> list[Case]:
    return [partial(gains, preset, seed) for preset in _SHOPS for seed in HELD_OUT_SEEDS]


def _row(preset: str) -> list[str]:
    auto = [shops.gain(preset, shops.PAGES, seed, release.NOW) for seed in HELD_OUT_SEEDS]
    fixed = np.array([gains(preset, seed) for seed in HELD_OUT_SEEDS]).T
    best = fixed.mean(axis=1).argmax()
    return [f"`{preset}`", *map(over_seeds, (fixed[0], auto, fixed[best])), f"{_FIXED[best]:g}"]


def tables() -> Tables:
    header = ["true GMV over the live order", "no charge", "`auto`", "the best fixed λ", "which is"]
    return {"charge": table(header, map(_row, _SHOPS))}
