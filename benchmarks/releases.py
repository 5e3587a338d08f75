"""Today's defaults beside the last release's: quality, and the time to train."""

from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import real_logs, release, shops
from benchmarks.common import HELD_OUT_SEEDS
from benchmarks.results import Case, Tables, over_seeds, table, verdict

_SHOPS = {"tastes": shops.TASTES_PAGES, **dict.fromkeys(("fatigue", "shop", "ragged", "pick-one"), shops.PAGES)}
_VERSIONS = (release.VERSION, release.NOW)


def _case(log: str, seed: int, version: str) -> Case:
    if log in real_logs.NAMES:
        return partial(real_logs.our_ndcgs, log, seed, version)
    return partial(shops.gain, log, _SHOPS[log], seed, version)


def _config(log: str, seed: int) -> Path:
    return real_logs.config_of(log) if log in real_logs.NAMES else shops.config_of(log, _SHOPS[log], seed)


def cases() -> list[Case]:
    return [_case(*case) for case in product((*real_logs.NAMES, *_SHOPS), HELD_OUT_SEEDS, _VERSIONS)]


def _row(log: str) -> list[str]:
    quality = {}
    seconds = {}
    for version in _VERSIONS:
        quality[version] = np.array([np.nanmean(_case(log, seed, version)()) for seed in HELD_OUT_SEEDS])
        costs = [release.trained(_config(log, seed), seed, version)[1] for seed in HELD_OUT_SEEDS]
        seconds[version] = sum(cost.processor_seconds for cost in costs)
    old, new = quality.values()
    is_real = log in real_logs.NAMES
    form = "{:.4f}" if is_real else "{:+.1%}"
    name = f"{real_logs.NAMES[log]}: test NDCG@10" if is_real else f"`{log}`"
    time = f"{seconds[release.NOW] / seconds[release.VERSION]:.2f}×"
    return [name, over_seeds(old, form), over_seeds(new, form), verdict(new - old), time]


def tables() -> Tables:
    rows = map(_row, (*real_logs.NAMES, *_SHOPS))
    return {"releases": table(["", release.VERSION, "now", "", "processor time to train"], rows)}
