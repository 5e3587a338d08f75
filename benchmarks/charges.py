"""The charge for competition that `auto` makes, beside none and the best fixed one, by true GMV."""

from functools import partial

import numpy as np

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, Judge, shop, with_rank
from benchmarks.results import Case, Tables, kept, over_seeds, table
from benchmarks.shops import DAYS, PAGES

_FIXED = (0.0, 0.3, 0.6, 1.0)
_SHOPS = {  # their pages, the share of those that is shuffled, and their seeds
    "pick-one": (PAGES, 0, HELD_OUT_SEEDS),
    "cascade": (PAGES, 0, HELD_OUT_SEEDS),
    "marketplace": (PAGES, 0.05, HELD_OUT_SEEDS),
    "choosing": (100_000, 0.3, HELD_OUT_SEEDS[:1]),
}


@kept
def gains(preset: str, seed: int) -> list[float]:
    """Over the live order: under `auto`, and then under each fixed λ."""
    pages, shuffled, _ = _SHOPS[preset]
    folder = shop(pages, DAYS, preset, shuffled, seed)
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]))
    judge = Judge(folder)
    return [judge.gains_of(with_rank(model, competition=charge))["gmv"] for charge in ("auto", *_FIXED)]


def cases() -> list[Case]:
    return [partial(gains, preset, seed) for preset, (_, _, seeds) in _SHOPS.items() for seed in seeds]


def _row(preset: str) -> list[str]:
    pages, _, seeds = _SHOPS[preset]
    auto, *fixed = np.array([gains(preset, seed) for seed in seeds]).T
    best = np.mean(fixed, axis=1).argmax()
    return [f"`{preset}`", f"{pages:,}", *map(over_seeds, (fixed[0], auto, fixed[best])), f"{_FIXED[best]:g}"]


def tables() -> Tables:
    header = ["true GMV over the live order", "pages", "no charge", "`auto`", "the best fixed λ", "which is"]
    return {"charge": table(header, map(_row, _SHOPS))}
