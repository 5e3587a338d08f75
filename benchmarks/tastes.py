"""The shop whose tastes are in no column: beside the last release and the trees, and through ten nights."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

import slaterank as sr
from benchmarks import daily, release
from benchmarks.common import HELD_OUT_SEEDS, Judge, prepared, shop
from benchmarks.results import RUNS, Case, Tables, kept, over_seeds, table, verdict
from benchmarks.shop_trees import TreePeers
from benchmarks.trees import Table
from slaterank.simulation import days
from slaterank.simulation.truth import world_of

PAGES = 40_000
_DAYS = 20
_SHUFFLED = 0.05
_NIGHTS = 10
_VERSIONS = (release.VERSION, release.NOW)


def _shop(seed: int) -> Path:
    return shop(PAGES, _DAYS, "tastes", _SHUFFLED, seed)


def _model_folder(version: str, seed: int) -> Path:
    return RUNS / f"model-tastes-{seed}-{version}"


@kept
def trained(seed: int, version: str) -> dict:
    out = _model_folder(version, seed)
    seconds = release.train(version, _shop(seed) / "config.yaml", out, f"--set=train.seed={seed}")
    judge = Judge(_shop(seed))
    model = sr.load(out)
    return {"gmv": judge.gains_of(model)["gmv"], "seconds": seconds, "learned": _learned_shares(model, judge)}


def _learned_shares(model: sr.Model, judge: Judge) -> dict[str, float]:
    """The slope of the model's click logit on each true effect, within requests."""
    ranker = model.internal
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
def tree_gains(seed: int) -> dict[str, float]:
    """They get all of slaterank's derived inputs, the new ones among them."""
    trained(seed, release.NOW)
    ranker = sr.load(_model_folder(release.NOW, seed)).internal
    judge = Judge(_shop(seed))
    data = prepared(_shop(seed) / "config.yaml")
    trees = TreePeers(_shop(seed), data, ranker.encoder, ranker.corrections.position_bias.examination, seed)
    charge = ranker.charge_rule
    variants = trees.pages(trees.requests(judge.candidates), "tastes", True, charge, is_large=True)
    shutil.rmtree(data.workspace.place)
    return {name: judge.gains(pages)["gmv"] for name, pages in variants.items()}


@kept
def after_nights(seed: int) -> dict[str, float]:
    """`daily` learns each day. The release is warm-started on the same days."""
    for version in _VERSIONS:
        trained(seed, version)
    world = world_of(_shop(seed))
    shutil.rmtree(folder := RUNS / f"deployment-tastes-{seed}", ignore_errors=True)
    first_day = _DAYS + 2
    learned = []
    with daily.simulated_time(folder) as set_night:
        set_night(first_day)
        sr.deploy(_model_folder(release.NOW, seed), folder)
        for day in range(first_day, first_day + _NIGHTS + 2):
            set_night(day)
            sr.daily(folder)
            if day < first_day + _NIGHTS:
                (traffic := days.visit(world, sr.load(folder), day, PAGES // _DAYS)).write(folder)
                learned.append(traffic.rows)

    released = _model_folder(release.VERSION, seed)
    for night, rows in enumerate(learned):
        rows.write_parquet(log := folder / "day.parquet")
        out = folder / f"released-{night}"
        settings = [f"--set=data.train={log.absolute()}", "--set=data.valid=null"]
        release.train(release.VERSION, _shop(seed) / "config.yaml", out, "--from", released, *settings)
        released = out
    judge = daily.JudgedDay(world, day, 2_000)
    model = sr.load(folder)
    return {
        "before": judge.gain_of(sr.load(_model_folder(release.NOW, seed))),
        release.VERSION: judge.gain_of(sr.load(released)),
        release.NOW: judge.gain_of(model),
    }


def cases() -> list[Case]:
    ours = [partial(trained, seed, version) for seed in HELD_OUT_SEEDS for version in _VERSIONS]
    return [*ours, partial(tree_gains, HELD_OUT_SEEDS[0]), partial(after_nights, HELD_OUT_SEEDS[0])]


def tables() -> Tables:
    old, new = (np.array([trained(seed, version)["gmv"] for seed in HELD_OUT_SEEDS]) for version in _VERSIONS)
    trees = max(tree_gains(HELD_OUT_SEEDS[0]).values())
    later = after_nights(HELD_OUT_SEEDS[0])
    leads = (1 + new) / (1 + old) - 1
    later_lead = (1 + later[release.NOW]) / (1 + later[release.VERSION]) - 1
    rows = [
        [
            f"slaterank {release.VERSION}",
            over_seeds(old),
            f"{over_seeds(leads)}: {verdict(leads)}",
            f"{leads[0]:+.1%} → {later_lead:+.1%}",
        ],
        ["best trees, on the first seed", f"{trees:+.1%}", f"{(1 + new[0]) / (1 + trees) - 1:+.1%}", ""],
        ["slaterank", over_seeds(new), "", ""],
    ]
    learned = [[trained(seed, version)["learned"] for seed in HELD_OUT_SEEDS] for version in _VERSIONS]
    shares = [[name, *(f"{np.mean([run[name] for run in runs]):.0%}" for runs in learned)] for name in learned[0][0]]
    return {
        "tastes": table(["", "true GMV over the live order", "our lead", "that of one seed, after ten nights"], rows),
        "tastes-learned": table(["the share of each taste that is learned", release.VERSION, "now"], shares),
    }
