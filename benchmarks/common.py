"""What the benchmarks share: their shops, their timing and their servers."""

import http.client
import json
import logging
import socket
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.costs import COMMAND, Cost, written_once
from benchmarks.results import RUNS, alone
from slaterank.config import changed, resolve
from slaterank.model.storing import with_config
from slaterank.preparation.prepared import Prepared, open_prepared
from slaterank.simulation import tables
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth, world_of
from slaterank.simulation.world import Preset, World

HELD_OUT_SEEDS = (100, 101, 102)  # shops to report on. Tune on seeds below 100
SHORTLIST = 12  # as a deployment's server has it
logging.getLogger("slaterank").setLevel(logging.ERROR)


def shop(pages: int, days: int = 30, preset: Preset = "shop", shuffled: float = 0, seed: int = 0) -> Path:
    """A simulated shop, written once."""
    folder = RUNS / f"{preset}-{pages}-{days}-{shuffled:g}-{seed}"
    with alone(folder):
        if not (folder / "config.yaml").exists():
            simulate(folder, pages, days, preset, seed, shuffled)
    return folder


def tuning_candidates(shop: Path | World, day: int, pages: int) -> pl.DataFrame:
    """Requests to choose a peer's settings on. The shop's own candidates.parquet is kept for the final figures."""
    world = shop if isinstance(shop, World) else world_of(shop)
    return tables.traffic(world, np.random.default_rng(77), day, pages, "tune", logged=False)


def guessed_config(folder: Path, name: str) -> Path:
    """As `init` writes it, for a folder with train, valid and perhaps items tables."""
    sources = [
        part
        for role in ("valid", "items")
        if (file := folder.resolve() / f"{role}.parquet").exists()
        for part in (f"--{role}", file)
    ]
    path = RUNS / f"{name}.yaml"
    command = [*COMMAND, "init", folder.resolve() / "train.parquet", *sources, "--out", path]
    with alone(path):
        if not path.exists():
            subprocess.run(command, check=True, capture_output=True)
    return path


def prepared_folder(path: Path, *overrides: str, env: dict[str, str] | None = None) -> tuple[Path, Cost]:
    """Beside the config, where later cases find it. `env` is that of another release."""
    out = path.with_suffix(f".prepared-{zlib.crc32(repr((overrides, bool(env))).encode()):08x}")
    settings = [f"--set={override}" for override in overrides]
    return out, written_once(out, "prepare", path, "--workers=1", *settings, env=env)


def prepared(path: Path, *overrides: str) -> Prepared:
    return open_prepared(prepared_folder(path, *overrides)[0], resolve(sr.Config.load(path, overrides)))


class Judge:
    """A shop's fresh requests, and what pages built from them truly earn."""

    def __init__(self, folder: Path) -> None:
        self.candidates = pl.read_parquet(folder / "candidates.parquet")
        self.truth = Truth(folder, self.candidates)
        self.live = self.truth.expected(self.truth.on_page(self.candidates, "upstream_rank"), "upstream_rank")

    def gains(self, pages: pl.DataFrame) -> dict[str, float]:
        """Over the live order, per measure."""
        earned = self.truth.expected(self.truth.on_page(pages))
        return {name: per_page.mean() / self.live[name].mean() - 1 for name, per_page in earned.items()}

    def gains_of(self, model: sr.Model) -> dict[str, float]:
        return self.gains(model.rank(self.candidates, self.truth.page_size, shortlist=SHORTLIST))

    def context_share(self, gain: float) -> float:
        """Of the way from a sort by true stand-alone value to a greedy search on the true rates."""
        shoppers = self.truth.shoppers
        pages = (build(self.truth.page_size) for build in (shoppers.sorted_page, shoppers.greedy_page))
        low, high = (shoppers.expected(page)["gmv"].mean() / self.live["gmv"].mean() - 1 for page in pages)
        return (gain - low) / (high - low)


def with_rank(model: sr.Model, **keys: object) -> sr.Model:
    return sr.Model(with_config(model.internal, changed(model.config, rank=keys)))


def paired(differences: np.ndarray, units: np.ndarray | None = None, form: str = "{:+.4f}") -> str:
    """The mean, with its interval."""
    return f"{form} ({form} to {form})".format(differences.mean(), *bootstrap_interval(differences, units))


def bootstrap_interval(differences: np.ndarray, units: np.ndarray | None = None) -> tuple[float, float]:
    """95%, of their mean, from resampling `units`, or else the differences themselves."""
    index = np.arange(len(differences)) if units is None else np.unique(units, return_inverse=True)[1]
    sums = np.bincount(index, differences)
    counts = np.bincount(index)
    draws = np.random.default_rng(0).integers(len(sums), size=(2_000, len(sums)))
    low, high = np.quantile(sums[draws].sum(1) / counts[draws].sum(1), [0.025, 0.975])
    return low, high


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def server(model: Path, *flags: str, env: dict[str, str] | None = None) -> AbstractContextManager[tuple[int, int]]:
    return serving([*COMMAND, "serve", model, *flags], env)


@contextmanager
def serving(command: list[str | Path], env: dict[str, str] | None = None) -> Iterator[tuple[int, int]]:
    """A server on loopback: its port and its process id."""
    port = free_port()
    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL, env=env) as process:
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
    sent = ["item_id", *(name for name in item_fields if name not in (*shared, "item_id", "page_id", "time"))]
    return {"context": offers[shared].row(0, named=True), "items": offers[sent].to_dicts(), "page_size": page_size}


def post_json(connection: http.client.HTTPConnection, path: str, body: dict) -> dict:
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == 200, answer
    return answer
