"""Today's defaults beside the last release's, where there are no tastes to learn: quality, and the time to train."""

from functools import partial

import numpy as np

import slaterank as sr
from benchmarks import real_logs, release, shops
from benchmarks.common import HELD_OUT_SEEDS, Judge, prepared, shop
from benchmarks.results import RUNS, Case, Tables, kept, over_seeds, table, verdict

_LOGS = {"ranklens": "RankLens", "msrd": "MSRD", "shop": "`shop`", "ragged": "`ragged`", "fatigue": "`fatigue`"}
_VERSIONS = (release.VERSION, release.NOW)


@kept
def trained(log: str, seed: int, version: str) -> dict[str, float]:
    """Its quality is the test NDCG@10 of a real log, or a shop's true GMV over the live order."""
    is_real = log in real_logs.NAMES
    folder = None if is_real else shop(shops.PAGES, shops.DAYS, log, shops.SHUFFLED[log], seed)
    config = real_logs.config_of(log) if is_real else folder / "config.yaml"
    out = RUNS / f"model-{log}-{seed}-{version}"
    seconds = release.train(version, config, out, f"--set=train.seed={seed}")
    if is_real:
        test = real_logs.TestPages(prepared(config), real_logs.DATA / log / "test.parquet")
        return {"seconds": seconds, "quality": float(np.nanmean(test.of_model(sr.load(out))))}
    return {"seconds": seconds, "quality": Judge(folder).gains_of(sr.load(out))["gmv"]}


def cases() -> list[Case]:
    return [partial(trained, log, seed, version) for seed in HELD_OUT_SEEDS for log in _LOGS for version in _VERSIONS]


def _row(log: str) -> list[str]:
    runs = [[trained(log, seed, version) for seed in HELD_OUT_SEEDS] for version in _VERSIONS]
    old, new = (np.array([run["quality"] for run in of_version]) for of_version in runs)
    old_seconds, new_seconds = (sum(run["seconds"] for run in of_version) for of_version in runs)
    form = "{:.4f}" if log in real_logs.NAMES else "{:+.1%}"
    figures = [over_seeds(old, form), over_seeds(new, form), verdict(new - old)]
    return [_LOGS[log], *figures, f"{new_seconds / old_seconds:.2f}×"]


def tables() -> Tables:
    return {"releases": table(["", release.VERSION, "now", "", "processor time to train"], map(_row, _LOGS))}
