"""Training at scale: memory and time against rows, the loader's and the tables' cost, crashes, and processes."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import slaterank as sr
from benchmarks.common import COMMAND, RUNS, free_port, matmul_rate, seconds, shop, table
from slaterank.config import resolve
from slaterank.training.batches import Step
from slaterank.training.checkpoint import checkpoint_path
from slaterank.training.loop import Trainer
from slaterank.training.prepare import Prepared, Sources, prepare
from slaterank.training.processes import ProcessGroup
from slaterank.training.run import new_trainer

_ALONE = ProcessGroup(0, 1, torch.device("cpu"))
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_KILLS, _INTERVAL = 20, 10


def _measured(*arguments: object) -> tuple[float, float]:
    """A command's seconds and peak resident GB. A bare process starts it, since a child inherits its parent's peak."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _PEAK, *COMMAND, *map(str, arguments)], capture_output=True, check=True
    )
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 2**20


def _log(millions: int) -> Path:
    return shop(millions * 10**6 // 12, 60)


def _growth(sizes: tuple[int, int], commands: dict[str, Callable[[Path], list[object]]]) -> None:
    lines = []
    for name, arguments in commands.items():
        (short, small), (long, large) = (_measured(name, *arguments(_log(millions))) for millions in sizes)
        lines.append(
            (
                name,
                f"{short:.0f} → {long:.0f} ({long / short:.1f}×)",
                f"{small:.2f} → {large:.2f} ({large / small:.2f}×)",
            )
        )
    table(f"From {sizes[0]} to {sizes[1]} million rows", ["command", "seconds", "peak GB"], lines)


def rows() -> None:
    commands = {
        "init": lambda log: [log / "train", "--items", log / "items.parquet", "--out", log / "init.yaml"],
        "train": lambda log: [log / "config.yaml", "--out", log / "model", "--set", "train.epochs=1"],
    }
    _growth((1, 10), commands)


def scoring() -> None:
    """With next to no network, so that what is left is reading, encoding, searching and the metrics."""
    slight, model = ["model={width: 4, layers: 0, tokenizer: flat, derived: []}", "train.epochs=1"], RUNS / "slight"
    sr.train(sr.Config.load(shop(2_000, 5) / "config.yaml", slight)).save(model)
    commands = {
        "predict": lambda log: [model, log / "train", "--out", log / "predicted.parquet"],
        "rank": lambda log: [model, log / "train", "--out", log / "ranked.parquet"],
        "evaluate": lambda log: [model, log / "train", "--by", "country"],
    }
    _growth((1, 3), commands)


def _steps(trainer: Trainer, steps: Iterable[Step]) -> float:
    return seconds(lambda: [trainer.step(step) for step in steps])


def _reference(pages: int) -> tuple[Prepared, float]:
    config = resolve(sr.Config.load(shop(pages, 10, "reference") / "config.yaml"))
    start = time.perf_counter()
    return prepare(config, Sources.of(config)), time.perf_counter() - start


def rate() -> None:
    data, preparing = _reference(6_000)
    trainer = new_trainer(data, _ALONE)
    plan, from_disk, in_memory = trainer.batches.plan(0), 0.0, 0.0
    with FlopCounterMode(display=False) as counter:
        _steps(trainer, trainer.batches.load(plan[:1], 0))
    for at in range(0, len(plan), 4):  # in turns, so that both see the same machine
        from_disk += _steps(trainer, trainer.batches.load(plan[at : at + 4], 0))
        in_memory += _steps(trainer, list(trainer.batches.load(plan[at : at + 4], 0)))
    count, peak = data.train.rows, matmul_rate()
    flops = counter.get_total_flops() / data.train.lengths[plan[0]].sum() * count
    ways = {
        "batches in memory": in_memory,
        "a later epoch, from disk": from_disk,
        "one epoch, with parsing and encoding": from_disk + preparing,
    }
    lines = [
        (name, f"{count / took:,.0f}", f"{in_memory / took:.0%}", f"{flops / took / peak:.0%}")
        for name, took in ways.items()
    ]
    table(
        f"The reference preset, {count:,} rows",
        ["training on", "rows a second", "of in-memory", f"of {peak / 1e9:.0f} GFLOP/s"],
        lines,
    )


def tables() -> None:
    """The same batches, with their item ids spread over the whole table."""
    config = resolve(sr.Config.load(shop(6_000, 10) / "config.yaml"))
    data, trainers, times = prepare(config, Sources.of(config)), {}, {}
    for size in (100_000, 10_000_000):
        data.encoder.layout.tables["item_id"] = (size, data.encoder.layout.tables["item_id"][1])
        trainers[size] = new_trainer(replace(data), _ALONE)
    columns = [
        0,
        *(
            at
            for field in data.encoder.layout.fields
            if field.table == "item_id"
            for at in range(field.start, field.columns.stop)
        ),
    ]
    for pages in trainers[size].batches.plan(0):
        for size, trainer in trainers.items():
            step = next(trainer.batches.load([pages], 0))
            ids = step.tensors.inputs[1]
            ids[:, columns] = torch.where(
                ids[:, columns] > 1, ids[:, columns].long() * 1_000_003 % size, ids[:, columns]
            ).int()
            times.setdefault(size, []).append(_steps(trainer, [step]))
    small, large = (np.median(found) for found in times.values())
    row = (f"{1000 * small:.1f}", f"{1000 * large:.1f}", f"{large / small:.2f}×")
    table("A whole step, ms", ["100,000 ids", "10 million ids", "ratio"], [row])


def crashes() -> None:
    """One run is killed again and again, at random moments of its training, and resumed each time."""
    config, whole, broken = shop(10_000, 10) / "config.yaml", RUNS / "unbroken", RUNS / "broken"
    shutil.rmtree(broken, ignore_errors=True)
    checkpoint_path(broken).unlink(missing_ok=True)
    options = ["--set", "train.epochs=6", "--set", "train.patience=6", "--set", f"train.checkpoint_steps={_INTERVAL}"]
    _measured("train", config, "--out", whole, *options)
    command, rng, resumed = (
        [*COMMAND, "train", config, "--out", broken, "--resume", *options],
        np.random.default_rng(0),
        [],
    )
    for kill in range(_KILLS + 1):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith("Training on"))
            if kill < _KILLS:
                time.sleep(rng.uniform(0, 3))
                assert process.poll() is None, "The run ended before it could be killed."
                process.kill()
            resumed += [line.split()[-1].rstrip(".") for line in process.stderr if line.startswith("Resuming")]
    a, b = (sr.load(path)._parts.weights for path in (whole, broken))
    print(f"\nAfter {_KILLS} kills, resumed from steps {'; '.join(resumed)}.")
    print(
        f"The largest difference from the unbroken run's weights: {max(np.abs(a[name] - b[name]).max() for name in a)}"
    )


def processes() -> None:
    config, out = shop(10_000, 10) / "config.yaml", RUNS / "processes"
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
        port, quiet = (
            f"--master-port={free_port()}",
            {"stderr": subprocess.DEVNULL, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}},
        )
        started = [
            subprocess.Popen([*launcher, *[port] * (len(launcher) > 1), *arguments], **quiet) for launcher in launchers
        ]
        assert not any(process.wait() for process in started)
        return f"{sr.load(out)._parts.record.rounds[-1]['auc']:.4f}"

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
    parts = {part.__name__: part for part in (rows, scoring, rate, tables, crashes, processes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(parts)}")
    Path(RUNS).mkdir(exist_ok=True)
    for name in parser.parse_args().parts or parts:
        parts[name]()
