"""At scale: each command's time and memory against rows, and the rates of preparing and training."""

import shutil
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import torch

from benchmarks.common import prepared, seconds, shop
from benchmarks.costs import COMMAND, cost_of
from benchmarks.results import RUNS, Case, Tables, kept, table
from slaterank.training.processes import ProcessGroup
from slaterank.training.run import new_trainer

_ALONE = ProcessGroup(0, 1, torch.device("cpu"))
_MILLIONS = {"join": (1, 5), "prepare": (0.25, 1)}  # of rows
_REFERENCE_PAGES = 6_000


def _log(millions: float) -> Path:
    return shop(int(millions * 10**6) // 12, 60)


def _preparing(log: Path, workers: int = 1) -> list[object]:
    shutil.rmtree(log / "prepared", ignore_errors=True)
    return [log / "config.yaml", "--out", log / "prepared", "--workers", workers]


def _joining(millions: float) -> list[object]:
    """Pages of 20 from a user per ten pages, with a click on every tenth row and an order on every fiftieth."""
    out = RUNS / f"events-{millions}"
    out.mkdir(exist_ok=True)
    row = pl.int_range(int(millions * 10**6))
    page = row // 20
    rows = pl.LazyFrame().select(
        page_id=pl.format("page-{}", page.hash()),
        item_id=row.hash(1) % 100_000,
        user_id=pl.format("user-{}", page.hash(2) % int(millions * 5_000)),
        time=1_767_225_600 + page * 2_592_000 // int(millions * 50_000),
        position=row % 20 + 1,
        price=9.5,
        draw=row.hash(3) % 50,
    )
    rows.drop("draw").sink_parquet(out / "pages.parquet")
    rows.filter(pl.col("draw") < 5).select("page_id", "item_id", "time").sink_parquet(out / "click.parquet")
    rows.filter(draw=0).select("user_id", "item_id", "time").sink_parquet(out / "order.parquet")
    events = [f"--event={label}={out / label}.parquet" for label in ("click", "order")]
    return [out / "pages.parquet", *events, "--window=order=24h", "--history=before=click", "--out", out / "log"]


_ARGUMENTS: dict[str, Callable[[float], list[object]]] = {
    "join": _joining,
    "prepare": lambda millions: _preparing(_log(millions)),
}


@kept
def growth(command: str) -> list[str]:
    sizes = _MILLIONS[command]
    small, large = (cost_of(*COMMAND, command, *_ARGUMENTS[command](millions)) for millions in sizes)
    times = f"{small.seconds:.0f} → {large.seconds:.0f}"
    peaks = f"{small.peak_gb:.2f} → {large.peak_gb:.2f}"
    return [f"`{command}`", "{} → {}".format(*sizes), times, peaks]


@kept
def reference_rates() -> list[list[str]]:
    log = shop(_REFERENCE_PAGES, 10, "reference")
    rows = 20 * _REFERENCE_PAGES
    preparing = cost_of(*COMMAND, "prepare", *_preparing(log)).seconds
    shards, whole = (
        sum(file.stat().st_size for file in log.glob(f"prepared/{part}/*")) / rows for part in ("shards", "*")
    )
    data = prepared(log / "config.yaml")
    trainer, _ = new_trainer(data, _ALONE)
    steps = islice(trainer.batches.load(trainer.batches.plan(0)), 30)
    training = np.median([seconds(partial(trainer.step, step)) for step in steps]) * trainer.batches.per_pass
    times = {"`prepare`, with its start-up": preparing / rows, "one pass of training": training / rows}
    sizes = {"the shards": shards, "the whole prepared folder": whole}
    return [
        *([name, f"{1e6 * each:.0f} µs", f"{1e9 * each / 3_600:.0f} core-hours"] for name, each in times.items()),
        *([name, f"{each:,.0f} bytes", f"{each:,.0f} GB"] for name, each in sizes.items()),
    ]


def cases() -> list[Case]:
    return [*(partial(growth, command) for command in _MILLIONS), partial(reference_rates)]


def tables() -> Tables:
    return {
        "scale": table(["command", "million rows", "seconds", "peak GB"], map(growth, _MILLIONS)),
        "rates": table(["the `reference` preset", "a row", "so, for a billion rows"], reference_rates()),
    }
