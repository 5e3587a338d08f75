"""The lift estimate against the truth of the simulated shops, and against an A/B test at a real server."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import RUNS, run_parts, server, shop, table
from benchmarks.live_shop import visit
from slaterank.evaluation.abtest import Design, abtest
from slaterank.model.export import export
from slaterank.simulation import tables
from slaterank.simulation.truth import MARKER, Truth
from slaterank.simulation.world import World

_TRAINING_PAGES = 8_000
_DAYS = 8
_LOG_PAGES = 1_000
_SHUFFLED = 0.2
_MEASURES = {"click": "clicks", "gmv": "gmv"}


def _model(preset: str, layers: int) -> tuple[Path, sr.Model]:
    """It is trained before any shuffling, so its own position bias is wrong."""
    folder = shop(_TRAINING_PAGES, _DAYS, preset)
    overrides = [f"model={{width: 16, layers: {layers}}}", "train.epochs=2"]
    return folder, sr.train(sr.Config.load(folder / "config.yaml", overrides))


def _errors(preset: str, layers: int, logs: int) -> list[list[str]]:
    folder, model = _model(preset, layers)
    world = World(**json.loads((folder / MARKER).read_text()))
    results = {label: [] for label in _MEASURES}
    for at in range(logs):
        log = tables.traffic(world, np.random.default_rng([9, at]), _DAYS, _LOG_PAGES, "l", True, _SHUFFLED)
        found = sr.evaluate(model, log, shuffled="shuffled").filter(metric="lift")
        live = log.filter(~pl.col("shuffled"))
        truth = Truth(folder, live)
        before, after = truth.expected(live, "position"), truth.expected(model.rank(live))
        for label, measure in _MEASURES.items():
            true = after[measure].sum() / before[measure].sum() - 1
            results[label].append((true, *found.filter(label=label).select("value", "low", "high").row(0)))
    rows = []
    for label, own in results.items():
        true, value, low, high = np.array(own).T
        bias = f"{(value - true).mean():+.1%} ± {1.96 * (value - true).std() / np.sqrt(logs):.1%}"
        rows.append(
            [preset, logs, label, f"{true.mean():+.1%}", bias, f"{((low <= true) & (true <= high)).mean():.1%}"]
        )
    return rows


def coverage() -> None:
    cases = (("no-context", 0, 200), ("strong-bias", 1, 30), ("complements", 1, 30), ("cascade", 1, 30))
    header = ["shop", "logs", "measure", "true lift", "bias", "covered"]
    table(
        f"Logs of {_LOG_PAGES:,} pages, {_SHUFFLED:.0%} shuffled",
        header,
        (row for case in cases for row in _errors(*case)),
    )


def loop() -> None:
    """Explore on the live order, join, train, estimate the lift, and then test the model against the live order."""
    folder, first = _model("strong-bias", 1)
    shutil.rmtree(work := RUNS / "loop", ignore_errors=True)
    sr.Model(export(first.internal)).save(work / "live")

    def traffic(name: str, share: float, explore: float, days: range, pages: int) -> pl.DataFrame:
        flags = ("--arm", f"old=upstream:{share}", "--explore", str(explore), "--log", str(work / f"served-{name}"))
        with server(work / "live", *flags) as (port, _):
            served = pl.concat(visit(folder, port, day, pages, work / name) for day in days)
        events = {"click": work / name / "clicks", "order": work / name / "orders"}
        sr.join(work / f"served-{name}", events, work / f"log-{name}", config=first.config)
        return served

    traffic("train", 1, 0.2, range(8, 10), 3_000)
    traffic("judge", 1, 0.2, range(10, 12), 3_000)
    config = first.config
    config.columns.shuffled = "shuffled"
    config.data.valid = None
    model = sr.train(config, work / "log-train", start=first)
    offline = sr.evaluate(model, work / "log-judge").filter(label="gmv", metric="lift").row(0, named=True)
    sr.Model(export(model.internal)).save(work / "live")
    treated = traffic("test", 0.5, 0, range(12, 16), 5_000).filter(arm="main")
    (online,) = abtest(work / "log-test", Design("user_id", "arm", ["old"], ["main"], ["gmv"])).rows
    form = "{:+.1%} ({:+.1%} to {:+.1%})"
    rows = [
        ("offline, on 6,000 pages", form.format(offline["value"], offline["low"], offline["high"])),
        ("A/B test, on 20,000 pages", form.format(online["lift"], online["low"], online["high"])),
        ("true", f"{treated['gmv'].sum() / treated['live_gmv'].sum() - 1:+.1%}"),
    ]
    table("The lift in GMV", ["", "lift (95%)"], rows)


if __name__ == "__main__":
    run_parts(__doc__, coverage, loop)
