"""What the benchmarks share: their data, their timing and their tables."""

import argparse
import http.client
import json
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl
import torch

import slaterank as sr
from slaterank.config import resolve
from slaterank.preparation.prepare import prepare
from slaterank.preparation.prepared import Prepared
from slaterank.preparation.sources import Sources
from slaterank.simulation import tables
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth, world_of
from slaterank.simulation.world import Preset
from slaterank.workers import Workers

T = TypeVar("T")
RUNS = Path("runs")
COMMAND = [sys.executable, "-m", "slaterank"]
HELD_OUT_SEEDS = (100, 101, 102)  # shops to report on. Tune on seeds below 100
logging.getLogger("slaterank").setLevel(logging.ERROR)


def kept(measure: Callable[..., T]) -> Callable[..., T]:
    """Each case's result is kept in `runs/`, so that a long benchmark continues where it stopped."""

    @wraps(measure)
    def measure_once(*case: object) -> T:
        file = RUNS / f"{'-'.join(map(str, [measure.__name__, *case]))}.json"
        if not file.exists():
            file.write_text(json.dumps(measure(*case)))
        return json.loads(file.read_text())

    return measure_once


def shop(pages: int, days: int = 30, preset: Preset = "shop", shuffled: float = 0, seed: int = 0) -> Path:
    """A simulated shop, written once."""
    folder = RUNS / f"{preset}-{pages}-{days}-{shuffled:g}-{seed}"
    if not (folder / "config.yaml").exists():
        simulate(folder, pages, days, preset, seed, shuffled)
    return folder


def tuning_candidates(folder: Path, day: int, pages: int) -> pl.DataFrame:
    """Requests to choose a peer's settings on. The shop's own candidates.parquet is kept for the final figures."""
    return tables.traffic(world_of(folder), np.random.default_rng(77), day, pages, "tune", logged=False)


def guessed_config(folder: Path, name: str, *flags: str) -> Path:
    """As `init` writes it, for a folder with train, valid and perhaps items tables."""
    sources = [
        part
        for role in ("valid", "items")
        if (file := folder.resolve() / f"{role}.parquet").exists()
        for part in (f"--{role}", file)
    ]
    path = RUNS / f"{name}.yaml"
    path.unlink(missing_ok=True)
    subprocess.run(
        [*COMMAND, "init", folder.resolve() / "train.parquet", *sources, "--out", path, *flags],
        check=True,
        capture_output=True,
    )
    return path


def prepared(path: Path, *overrides: str) -> Prepared:
    """Beside the config, where later runs find it."""
    config = resolve(sr.Config.load(path, overrides))
    return prepare(config, Sources.of(config), path.with_suffix(".prepared"), Workers())


def true_gmv(truth: Truth, model: sr.Model, candidates: pl.DataFrame, **search: int) -> np.ndarray:
    return truth.expected(truth.on_page(model.rank(candidates, truth.page_size, **search)))["gmv"]


class Judge:
    """A shop's fresh requests, and what pages built from them truly earn."""

    def __init__(self, folder: Path) -> None:
        self.candidates = pl.read_parquet(folder / "candidates.parquet")
        self.truth = Truth(folder, self.candidates)
        self.live = self.truth.expected(self.truth.on_page(self.candidates, "upstream_rank"), "upstream_rank")

    def gains(self, pages: pl.DataFrame) -> dict[str, float]:
        """Over the live order, per measure."""
        earned = self.truth.expected(self.truth.on_page(pages))
        return {name: own.mean() / self.live[name].mean() - 1 for name, own in earned.items()}

    def gain_of(self, model: sr.Model, measure: str = "gmv", **search: int) -> float:
        return self.gains(model.rank(self.candidates, self.truth.page_size, **search))[measure]


def over_seeds(values: Sequence[float], form: str = "{:+.1%}") -> str:
    """The mean, with the lowest and the highest seed."""
    return f"{form} ({form} to {form})".format(np.mean(values), min(values), max(values))


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """Those that the command line names, or else all."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(by_name)}")
    RUNS.mkdir(exist_ok=True)
    for name in parser.parse_args().parts or by_name:
        by_name[name]()


def yardsticks(truth: Truth) -> tuple[np.ndarray, np.ndarray]:
    """True GMV of the sort by true stand-alone value, and of the greedy search on the true rates."""
    shoppers = truth.shoppers
    low, high = (
        shoppers.expected(page(truth.page_size))["gmv"] for page in (shoppers.sorted_page, shoppers.greedy_page)
    )
    return low, high


def paired(differences: np.ndarray, units: np.ndarray | None = None, form: str = "{:+.4f}") -> str:
    """The mean, with a 95% interval from resampling `units`, or else the differences themselves."""
    index = np.arange(len(differences)) if units is None else np.unique(units, return_inverse=True)[1]
    sums = np.bincount(index, differences)
    counts = np.bincount(index)
    draws = np.random.default_rng(0).integers(len(sums), size=(2_000, len(sums)))
    low, high = np.quantile(sums[draws].sum(1) / counts[draws].sum(1), [0.025, 0.975])
    return f"{form} ({form} to {form})".format(differences.mean(), low, high)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def matmul_rate() -> float:
    """Floating-point operations a second, on one thread."""
    square = torch.randn(1024, 1024)
    return 2 * 1024**3 / float(np.median([seconds(lambda: square @ square) for _ in range(15)]))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(model: Path, *flags: str, cwd: Path | None = None) -> Iterator[tuple[int, int]]:
    """`slaterank serve` on loopback: its port and its process id."""
    port = free_port()
    with subprocess.Popen(
        [*COMMAND, "serve", model, "--port", str(port), *flags], stderr=subprocess.DEVNULL, cwd=cwd
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/ready")
                    connection.getresponse().read()
                    break
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()


def post(connection: http.client.HTTPConnection, body: bytes) -> tuple[int, bytes]:
    connection.request("POST", "/rank", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def as_request(offers: pl.DataFrame, page_size: int, item_fields: Sequence[str] = ()) -> dict:
    """One page's rows as a request. What they all share is the context; each item has its id and `item_fields`."""
    shared = [name for name in offers.columns if offers[name].n_unique() == 1 and name not in ("page_id", "time")]
    own = ["item_id", *(name for name in item_fields if name not in (*shared, "item_id", "page_id", "time"))]
    return {"context": offers[shared].row(0, named=True), "items": offers[own].to_dicts(), "page_size": page_size}


def post_json(connection: http.client.HTTPConnection, path: str, body: dict) -> dict:
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == 200, answer
    return answer
