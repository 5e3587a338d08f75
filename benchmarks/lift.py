"""The lift estimate against the truth of the simulated shops."""

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, shop
from benchmarks.results import Case, Tables, kept, table
from slaterank.evaluation import evaluate
from slaterank.evaluation.results import Evaluation
from slaterank.evaluation.sums import interval
from slaterank.model.ranker import Ranker
from slaterank.simulation.tables import traffic
from slaterank.simulation.truth import Truth, world_of

_TRAINING_PAGES = 8_000
_DAYS = 8
_LOG_PAGES = 12_000
_LOGS = 20
_PRESETS = ("no-context", "complements", "choosing")
_SHUFFLED = 0.5
_MEASURES = {"order": "orders", "gmv": "gmv"}  # and their names in the shop's truth


def _model(preset: str, seed: int = HELD_OUT_SEEDS[0]) -> tuple[Path, sr.Model]:
    """It is trained before any shuffling, so its own position bias is wrong."""
    folder = shop(_TRAINING_PAGES, _DAYS, preset, seed=seed)
    return folder, sr.train(sr.Config.load(folder / "config.yaml", ["model={width: 32, layers: 1}", "train.epochs=3"]))


def redrawn(ranker: Ranker, log: pl.DataFrame, truth: Truth, question: evaluate.Question) -> Iterator[Evaluation]:
    """Endless evaluations of the same pages, each with its labels drawn anew. The models' scores are kept."""
    judge = evaluate.judge_pages
    judged = {}

    def judge_once(job, pages):
        key = pages.frame[0, 0]
        if key not in judged:
            judged[key] = judge(job, pages)
        return judged[key]

    for draw in count():
        labelled = truth.outcomes(log, np.random.default_rng([10, draw]), "position")
        with patch.object(evaluate, "judge_pages", judge_once), patch.object(evaluate, "reach", lambda *_: []):
            found = evaluate.evaluate_log(ranker, labelled, question)
        yield found


def true_lifts(folder: Path, ranker: Ranker, log: pl.DataFrame) -> dict[str, float]:
    """On the pages that the lift is over: those in the live order."""
    live = log.filter(~pl.col("shuffled"))
    truth = Truth(folder, live)
    before = truth.expected(live, "position")
    after = truth.expected(sr.Model(ranker).rank(live))
    after["gmv"], before["gmv"] = (earned.get("revenue", earned["gmv"]) for earned in (after, before))
    return {name: after[true].sum() / before[true].sum() - 1 for name, true in _MEASURES.items()}


@kept
def errors(preset: str) -> list[list[str]]:
    folder, model = _model(preset)
    ranker = model.internal
    log = traffic(world_of(folder), np.random.default_rng(9), _DAYS, _LOG_PAGES, "l", True, _SHUFFLED)
    found = list(islice(redrawn(ranker, log, Truth(folder, log), evaluate.Question(shuffled="shuffled")), _LOGS))
    rows = []
    for name, true in true_lifts(folder, ranker, log).items():
        value, low, high = np.array([interval(each.model[name, "lift", "all"]) for each in found]).T
        miss = np.maximum(low - true, true - high)
        figures = [f"{true:+.1%}", f"{100 * (value.mean() - true):+.1f}", f"{100 * (high - low).mean():.1f}"]
        covered = f"{(miss <= 1e-9).mean():.0%}"
        rows.append(["" if rows else f"`{preset}`", {"order": "orders", "gmv": "GMV"}[name], *figures, covered])
    return rows


def cases() -> list[Case]:
    return [partial(errors, preset) for preset in _PRESETS]


def tables() -> Tables:
    header = [
        "shop",
        "measure",
        "true lift",
        "bias, in points",
        "interval's width",
        "covers the truth",
    ]
    return {"lift": table(header, (row for preset in _PRESETS for row in errors(preset)))}
