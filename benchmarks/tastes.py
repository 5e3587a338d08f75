"""The shop whose tastes are in no column: how much of each is learned, and whether that lasts through ten nights."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

import slaterank as sr
from benchmarks import daily, release, shops
from benchmarks.common import HELD_OUT_SEEDS, Judge
from benchmarks.results import RUNS, Case, Tables, kept, table
from benchmarks.trees import Table
from slaterank.simulation import days
from slaterank.simulation.truth import world_of

_NIGHTS = 10
_VERSIONS = (release.VERSION, release.NOW)


def _config(seed: int) -> Path:
    return shops.config_of("tastes", shops.TASTES_PAGES, seed)


@kept
def learned_shares(seed: int, version: str) -> dict[str, float]:
    """The slope of the model's click logit on each true effect, within requests."""
    judge = Judge(_config(seed).parent)
    ranker = release.model(_config(seed), seed, version).internal
    rows = Table.of_source(ranker.encoder, judge.candidates, shown=False)
    scored = rows.ids.with_columns(logit=ranker.scorer.backend.encode(rows.inputs).pointwise[:, 0])
    shoppers = judge.truth.shoppers
    in_order = judge.candidates.join(scored, ["page_id", "item_id"], maintain_order="left")
    logits = in_order["logit"].to_numpy().reshape(shoppers.interest.shape)
    ordinary = shoppers.interest - sum(shoppers.effects.values())
    effects = np.stack([*shoppers.effects.values(), ordinary], axis=-1)
    effects -= effects.mean(axis=1, keepdims=True)
    slopes = np.linalg.lstsq(effects.reshape(logits.size, -1), logits.ravel())[0]
    return dict(zip(shoppers.effects, slopes.tolist(), strict=False))


@kept
def after_nights(seed: int) -> dict[str, float]:
    """True GMV on the last day, of the first model and of the one that `daily` has made of it."""
    first, _ = release.trained(_config(seed), seed)
    world = world_of(_config(seed).parent)
    shutil.rmtree(folder := RUNS / f"deployment-tastes-{seed}", ignore_errors=True)
    first_day = shops.DAYS + 2
    with daily.simulated_time(folder) as set_night:
        set_night(first_day)
        sr.deploy(first, folder)
        for day in range(first_day, first_day + _NIGHTS + 2):
            set_night(day)
            sr.daily(folder)
            if day < first_day + _NIGHTS:
                days.visit(world, sr.load(folder), day, shops.TASTES_PAGES // shops.DAYS).write(folder)
    judge = daily.JudgedDay(world, day, 2_000)
    return {"first": judge.gain_of(sr.load(first)), "last": judge.gain_of(sr.load(folder))}


def cases() -> list[Case]:
    shares = [partial(learned_shares, HELD_OUT_SEEDS[0], version) for version in _VERSIONS]
    return [partial(after_nights, HELD_OUT_SEEDS[0]), *shares]


def tables() -> Tables:
    learned = [learned_shares(HELD_OUT_SEEDS[0], version) for version in _VERSIONS]
    shares = [[name, *(f"{of_version[name]:.0%}" for of_version in learned)] for name in learned[0]]
    nights = "After ten nights the model of `daily` earns {last:+.1%}, and the first model {first:+.1%}."
    return {
        "tastes-learned": table(["the share of each taste that is learned", release.VERSION, "now"], shares),
        "tastes-nights": nights.format(**after_nights(HELD_OUT_SEEDS[0])),
    }
