"""At scale: time and memory against rows, the gain from workers, the training rate, crashes, and processes."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch.utils.flop_counter import FlopCounterMode

import slaterank as sr
from benchmarks.common import COMMAND, RUNS, free_port, matmul_rate, prepared, run_parts, seconds, shop, table
from slaterank.training.batches import Step
from slaterank.training.checkpoint import beside
from slaterank.training.loop import Trainer
from slaterank.training.processes import ProcessGroup
from slaterank.training.run import new_trainer

_ALONE = ProcessGroup(0, 1, torch.device("cpu"))
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_KILLS = 20
_INTERVAL = 10


def measured(*arguments: object) -> tuple[float, float]:
    """A command's seconds and peak resident GB. A bare process starts it, since a child inherits its parent's peak."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _PEAK, *COMMAND, *map(str, arguments)], capture_output=True, check=True
    )
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 2**20


def _log(millions: float) -> Path:
    return shop(int(millions * 10**6) // 12, 60)


def _growth(sizes: tuple[float, float], commands: dict[str, Callable[[float], list[object]]]) -> None:
    lines = []
    for name, arguments in commands.items():
        (short, small), (long, large) = (measured(name, *arguments(millions)) for millions in sizes)
        lines.append(
            (
                name,
                f"{short:.0f} → {long:.0f} ({long / short:.1f}×)",
                f"{small:.2f} → {large:.2f} ({large / small:.2f}×)",
            )
        )
    table(f"From {sizes[0]} to {sizes[1]} million rows", ["command", "seconds", "peak GB"], lines)


def _preparing(log: Path, workers: int = 1) -> list[object]:
    shutil.rmtree(log / "prepared", ignore_errors=True)
    return [log / "config.yaml", "--out", log / "prepared", "--workers", workers]


def rows() -> None:
    _growth((3, 30), {"prepare": lambda millions: _preparing(_log(millions))})


def workers() -> None:
    lines = []
    for name, log, count in (("shop", _log(3), 3e6), ("reference", shop(12_000, 10, "reference"), 240_000)):
        one, two = (measured("prepare", *_preparing(log, own))[0] for own in (1, 2))
        stored = [
            sum(file.stat().st_size for file in (log / "prepared").glob(glob)) / count for glob in ("shards/*", "*/*")
        ]
        lines.append(
            (name, f"{count:,.0f}", f"{1e6 * one / count:.1f}", f"{one / two:.2f}×", "{:.0f}, {:.0f}".format(*stored))
        )
    table("prepare", ["preset", "rows", "µs a row, one worker", "two workers", "bytes a row: shards, all"], lines)


def joining() -> None:
    """Pages of 20 from a user per ten pages, with a click on every tenth row and an order on every fiftieth."""

    def arguments(millions: float) -> list[object]:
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
            luck=row.hash(3) % 50,
        )
        rows.drop("luck").sink_parquet(out / "pages.parquet")
        rows.filter(pl.col("luck") < 5).select("page_id", "item_id", "time").sink_parquet(out / "click.parquet")
        rows.filter(luck=0).select("user_id", "item_id", "time").sink_parquet(out / "order.parquet")
        events = [f"--event={label}={out / label}.parquet" for label in ("click", "order")]
        return [out / "pages.parquet", *events, "--window=order=24h", "--history=before=click", "--out", out / "log"]

    _growth((3, 30), {"join": arguments})


def scoring() -> None:
    """With next to no network, so that what is left is reading, encoding, searching and the metrics."""
    slight = ["model={width: 4, layers: 0, tokenizer: flat, derived: []}", "train.epochs=1"]
    model = RUNS / "slight"
    sr.train(sr.Config.load(shop(2_000, 5) / "config.yaml", slight)).save(model)
    commands = {
        "predict": lambda millions: [model, _log(millions) / "train", "--out", RUNS / "predicted.parquet"],
        "rank": lambda millions: [model, _log(millions) / "train", "--out", RUNS / "ranked.parquet"],
        "evaluate": lambda millions: [model, _log(millions) / "train", "--by", "country"],
    }
    _growth((1, 3), commands)


def _steps(trainer: Trainer, steps: Iterable[Step]) -> float:
    return seconds(lambda: [trainer.step(step) for step in steps])


def rate() -> None:
    data = prepared(shop(6_000, 10, "reference") / "config.yaml")
    trainer, _ = new_trainer(data, _ALONE)
    steps = trainer.batches.load(trainer.batches.plan(0))
    shares = []
    rates = []
    with FlopCounterMode(display=False) as counter:
        _steps(trainer, islice(steps, 10))
    for _ in range(8):  # in turns, so that both see the same machine
        took = _steps(trainer, islice(steps, 10))
        rates.append(10 * data.rows / trainer.batches.per_pass / took)
        shares.append(counter.get_total_flops() / took / matmul_rate())
    print(f"\nThe reference preset: {np.median(rates):,.0f} rows a second, {np.median(shares):.0%} of the matmul rate.")


def crashes() -> None:
    """One run is killed again and again, at random moments of its training, and resumed each time."""
    config = shop(10_000, 10) / "config.yaml"
    whole = RUNS / "unbroken"
    broken = RUNS / "broken"
    shutil.rmtree(broken, ignore_errors=True)
    beside(broken, "checkpoint").unlink(missing_ok=True)
    options = ["--set", "train.epochs=6", "--set", "train.patience=6", "--set", f"train.checkpoint_steps={_INTERVAL}"]
    measured("train", config, "--out", whole, *options)
    command = [*COMMAND, "train", config, "--out", broken, "--resume", *options]
    rng = np.random.default_rng(0)
    resumed = []
    for kill in range(_KILLS + 1):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("Training on"))
            if kill < _KILLS:
                time.sleep(rng.uniform(0, 3))
                assert process.poll() is None, "The run ended before it could be killed."
                process.kill()
            resumed += [line.split()[-1].rstrip(".") for line in process.stderr if line.startswith("Resuming")]
    a, b = (sr.load(path).internal.training.weights for path in (whole, broken))
    print(f"\nAfter {_KILLS} kills, resumed from steps {'; '.join(resumed)}.")
    print(
        f"The largest difference from the unbroken run's weights: {max(np.abs(a[name] - b[name]).max() for name in a)}"
    )


def processes() -> None:
    config = shop(10_000, 10) / "config.yaml"
    out = RUNS / "processes"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]

    def train(launchers: list[list[str]], seed: int) -> str:
        arguments = [
            "-m",
            "slaterank",
            "train",
            config,
            "--out",
            out,
            "--set",
            "train.epochs=2",
            "--set",
            f"train.seed={seed}",
        ]
        port = f"--master-port={free_port()}"
        quiet = {"stderr": subprocess.DEVNULL, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
        started = [
            subprocess.Popen([*launcher, *[port] * (len(launcher) > 1), *arguments], **quiet) for launcher in launchers
        ]
        assert not any(process.wait() for process in started)
        return f"{sr.load(out).internal.record.rounds[-1]['auc']:.4f}"

    ways = {
        "one process": [[sys.executable]],
        "two processes": [[*torchrun, "--nproc-per-node=2"]],
        "two nodes on loopback": [[*torchrun, "--nnodes=2", f"--node-rank={rank}"] for rank in (0, 1)],
    }
    table(
        "Validation AUC of orders",
        ["", "seed 0", "seed 1", "seed 2"],
        [(name, *(train(way, seed) for seed in range(3))) for name, way in ways.items()],
    )


if __name__ == "__main__":
    run_parts(__doc__, rows, workers, joining, scoring, rate, crashes, processes)
