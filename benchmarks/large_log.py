"""The `tastes` shop against the size of its log. Of the largest: the cost of training, and the time of a request."""

import pickle
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks import release, shops, speed
from benchmarks.common import HELD_OUT_SEEDS, SHORTLIST, as_request, prepared_folder, server, serving
from benchmarks.results import Case, Tables, kept, table
from benchmarks.shop_trees import Variant
from slaterank.simulation.truth import world_of

SIZES = (shops.PAGES, shops.TASTES_PAGES, shops.MOST_PAGES)
OURS = "slaterank"
_SEED = HELD_OUT_SEEDS[0]
_LARGEST = ("tastes", shops.MOST_PAGES, _SEED)
_SERVED_TREES = ("LightGBM with θ, and a tuned rule", "LightGBM told the items above, and a tuned rule")
_RUNS = 3


def gains(pages: int) -> tuple[float, float]:
    """The best trees' and ours."""
    return max(shops.tree_gains("tastes", pages, _SEED).values()), shops.gain("tastes", pages, _SEED, release.NOW)


@kept
def request_times(run: int) -> dict[str, float]:
    """In milliseconds, over HTTP. Each server gets the same requests, with all the fields that the log has."""
    config = shops.config_of(*_LARGEST)
    trained, _ = release.trained(config, _SEED)
    if not (exported := config.with_name("int8")).exists():
        sr.export(trained, exported, int8=True)
    pages = pl.read_parquet(config.with_name("candidates.parquet")).partition_by("page_id")[: speed.REQUESTS]
    page_size = world_of(config.parent).size.page
    bodies = [as_request(page, page_size, page.columns) for page in pages]
    tree_server = [sys.executable, "-m", "benchmarks.shop_tree_server", exported, shops.trees_file(config)]
    servers = {name: serving([*tree_server, name]) for name in _SERVED_TREES}
    servers[OURS] = server(exported, f"--shortlist={SHORTLIST}")
    with ExitStack() as stack:
        ports = {name: stack.enter_context(started)[0] for name, started in servers.items()}
        return speed.milliseconds({name: speed.over_http(port, bodies) for name, port in ports.items()})


def times_ours(name: str) -> list[float]:
    return [request_times(run)[name] / request_times(run)[OURS] for run in range(_RUNS)]


def lambdamart_gain() -> float:
    return shops.lambdamart_gain("tastes", shops.TASTES_PAGES, _SEED)


def nearest_trees() -> str:
    return max(_SERVED_TREES, key=shops.tree_gains(*_LARGEST).get)


def largest_cases() -> list[Case]:
    return [partial(shops.tree_gains, *_LARGEST)]


def cases() -> list[Case]:
    ours = [partial(shops.gain, "tastes", pages, _SEED, release.NOW) for pages in SIZES]
    trees = [partial(shops.tree_gains, "tastes", pages, _SEED) for pages in SIZES[:-1]]
    return [*trees, *ours, partial(shops.lambdamart_gain, "tastes", shops.TASTES_PAGES, _SEED)]


def request_cases() -> list[Case]:
    return [partial(request_times, run) for run in range(_RUNS)]


def _size_row(pages: int) -> list[str]:
    trees, ours = gains(pages)
    lambdamart = f"{lambdamart_gain():+.1%}" if pages == shops.TASTES_PAGES else ""
    return [f"{pages:,}", lambdamart, f"{trees:+.1%}", f"{ours:+.1%}", f"{100 * (ours - trees):+.1f}"]


def _largest_rows() -> list[list[str]]:
    config = shops.config_of(*_LARGEST)
    variants: dict[str, Variant] = pickle.loads(shops.trees_file(config).read_bytes())[1]
    _, preparing = prepared_folder(config)
    costs = {name: preparing.then(variants[name].peer.cost) for name in _SERVED_TREES}
    costs[OURS] = release.trained(config, _SEED)[1]
    earned = shops.tree_gains(*_LARGEST) | {OURS: gains(shops.MOST_PAGES)[1]}
    rows = []
    for name, cost in costs.items():
        ms = np.median([request_times(run)[name] for run in range(_RUNS)])
        training = [f"{cost.processor_seconds / 60:.0f}", f"{cost.peak_gb:.1f}"]
        rows.append([name, f"{earned[name]:+.1%}", *training, f"{ms:.1f}", f"{np.median(times_ours(name)):.2f}×"])
    return rows


def tables() -> Tables:
    of_largest = ["", "true GMV", "processor minutes to train", "peak GB", "ms a request", "of slaterank's"]
    return {
        "sizes": table(["pages", "LambdaMART", "best trees", "slaterank", "lead, in points"], map(_size_row, SIZES)),
        "large-log": table(of_largest, _largest_rows()),
    }
