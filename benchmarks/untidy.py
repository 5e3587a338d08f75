"""Untidy traffic, by true GMV: one odd page, and what each of our additions earns."""

import subprocess
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import COMMAND, HELD_OUT_SEEDS, Judge, kept, over_seeds, run_parts, shop, table
from benchmarks.quality_shops import DAYS, PAGES
from slaterank.decoding.pair_effects import PairEffects
from slaterank.nn.attention import SelfGatedAttention
from slaterank.simulation import tables
from slaterank.simulation.truth import world_of

_SHUFFLED = 0.05


def first_model(folder: Path, seed: int) -> tuple[sr.Config, sr.Model]:
    """By the config that `init` writes, as in the launch guide. It is trained once."""
    path = folder / "guessed.yaml"
    if not (trained := folder / "first").exists():
        sources = [folder.resolve() / "train", "--items", folder.resolve() / "items.parquet"]
        subprocess.run([*COMMAND, "init", *sources, "--out", path], check=True, capture_output=True)
        sr.train(sr.Config.load(path, [f"train.seed={seed}"])).save(trained)
    return sr.Config.load(path, [f"train.seed={seed}"]), sr.load(trained)


def _odd_pages(folder: Path, day: int) -> dict[str, pl.DataFrame]:
    world = world_of(folder)
    page = tables.traffic(world, np.random.default_rng(1), day, 1, "odd", True, 1e-9)
    world.size = replace(world.size, scrolled=1)
    return {
        "a deep rank": page.with_columns(pl.col("upstream_rank").replace(3, 5_000)),
        "a long page": tables.traffic(world, np.random.default_rng(1), day, 1, "odd", True, 1e-9),
        "a wrong year": page.with_columns(pl.col("time") + timedelta(365)),
    }


@kept
def odd_page_changes(seed: int) -> dict[str, float]:
    """In a shop whose other pages are all alike, where one page would stand out most."""
    folder = shop(PAGES, DAYS, "no-context", _SHUFFLED, seed)
    judge = Judge(folder)
    config, first = first_model(folder, seed)
    runs = {
        "a first training": (pl.read_parquet(folder / "train"), DAYS // 2, None),
        "a warm start": (pl.read_parquet(folder / "valid.parquet"), DAYS, first),
    }
    changes = {}
    for name, (log, day, start) in runs.items():
        clean = judge.gain_of(sr.train(config, log, start=start) if start else first)
        for odd, page in _odd_pages(folder, day).items():
            model = sr.train(config, pl.concat([log, page]), start=start)
            changes[f"{odd}, in {name}"] = 100 * (judge.gain_of(model) - clean)
    return changes


def odd_page() -> None:
    changes = [odd_page_changes(seed) for seed in HELD_OUT_SEEDS]
    rows = [(case, over_seeds([own[case] for own in changes], "{:+.2f}")) for case in changes[0]]
    table("What one odd page changes", ["", "points of true GMV"], rows)


def _without_prior(model: sr.Model) -> sr.Model:
    ranker = model.internal
    encoder = ranker.encoder.changed(ranker.config, ranker.encoder.statistics.model_copy(update={"rank_prior": None}))
    weights = {name: own * (name != "extrapolation.slope") for name, own in ranker.training.weights.items()}
    return sr.Model(replace(ranker, encoder=encoder, training=replace(ranker.training, weights=weights)))


@kept
def losses_without(preset: str, seed: int) -> dict[str, float]:
    folder = shop(PAGES, DAYS, preset, _SHUFFLED, seed)
    gain_of: Callable[[sr.Model], float] = Judge(folder).gain_of

    def trained(*overrides: str) -> sr.Model:
        return sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}", *overrides]))

    model = trained()
    gains = {
        "the prior": gain_of(_without_prior(model)),
        "the pair effects": gain_of(sr.Model(replace(model.internal, pair_effects=PairEffects()))),
        "the relations": gain_of(trained("model.derived=[matches, rates, relative]")),
    }
    with patch.object(SelfGatedAttention, "_join", lambda _, heads, projected: projected.value * 0):
        gains["attention"] = gain_of(trained())
    whole = gain_of(model)
    return {name: 100 * (own - whole) for name, own in gains.items()}


def parts() -> None:
    def row(preset: str) -> list[str]:
        losses = [losses_without(preset, seed) for seed in HELD_OUT_SEEDS]
        return [preset, *(over_seeds([own[name] for own in losses], "{:+.1f}") for name in losses[0])]

    header = ["shop", "the prior", "the pair effects", "the relations", "attention"]
    table("Points of true GMV without each part", header, map(row, ("ragged", "complements", "fatigue")))


if __name__ == "__main__":
    run_parts(__doc__, odd_page, parts)
