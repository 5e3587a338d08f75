"""The time to build one page with the reference network, on one thread."""

import argparse
import http.client
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import lightgbm as lgb
import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure

import slaterank as sr
from benchmarks.common import RUNS, as_request, matmul_rate, paired, post, seconds, server, shop, table, true_gmv
from slaterank.decoding.backend import probabilities
from slaterank.decoding.search import build_pages
from slaterank.features.encoder import Encoded
from slaterank.features.request import from_request
from slaterank.io.values import Style
from slaterank.model.export import export
from slaterank.model.model import open_model
from slaterank.nn.attention import page_distances
from slaterank.simulation import tables, world
from slaterank.simulation.simulate import Truth

SHORTLIST = 12
_PAGES, _DAYS = 20_000, 10
_SIZES = {(50, 10): 5, (100, 20): 5, (200, 50): 1, (500, 100): 1}  # requests for the baseline; rounds for the rest
_REQUESTS = 15


def models() -> dict[str, Path]:
    """One model of the reference preset, trained and exported. They are made once."""
    paths = {name: RUNS / f"reference-{name}" for name in ("torch", "exact", "int8")}
    if not paths["torch"].exists():
        sr.train(sr.Config.load(shop(_PAGES, _DAYS, "reference") / "config.yaml", ["train.epochs=1"])).save(
            paths["torch"]
        )
    for name in ("exact", "int8"):
        if not paths[name].exists():
            export(sr.load(paths["torch"]), int8=name == "int8").save(paths[name])
    return paths


@torch.inference_mode()
def uncached(model: sr.Model, encoded: Encoded, size: int) -> list[int]:
    """The baseline: tokenized once, then at each slot one full sequence per remaining candidate, in one batch."""
    network = model._backend.network
    items, _, traits = network._unpack(network.encode(*map(torch.from_numpy, encoded.inputs)))
    page, free = [], list(range(len(items)))
    for slot in range(size):
        rows = torch.tensor([[*page, candidate] for candidate in free])
        x, compared = items[rows], traits[rows]
        related = x + network.relations(compared, compared, page_distances(slot + 1, rows.device))
        decoded = network.decoder(related, network.decoder.project(x))
        logits = network.head(decoded[:, -1:], torch.tensor([slot]))[:, 0].numpy()
        page.append(free.pop(int((probabilities(logits, funnel=True) * encoded.value_weights[free]).sum(1).argmax())))
    return page


def cached(model: sr.Model, encoded: Encoded, size: int, shortlist: int = 0) -> list[int]:
    return build_pages(model._backend, encoded, model._search(size, shortlist=shortlist)).row.tolist()


def offers(candidates: int) -> list[pl.DataFrame]:
    with patch.dict(world.SIZES, reference=replace(world.SIZES["reference"], candidates=candidates)):
        traffic = tables.traffic(
            world.World("reference", 0), np.random.default_rng(5), _DAYS, _REQUESTS, "s", logged=False
        )
    return traffic.sort("page_id", "item_id").partition_by("page_id")


def encode(model: sr.Model, request: dict) -> Encoded:
    return model._encoder.encode(
        from_request(request["context"], dict(enumerate(request["items"])), model._encoder.columns, Style())
    )


def milliseconds(works: dict[str, Callable[[int], object]], turns: int) -> dict[str, float]:
    """Medians. The works take turns, so that a slow moment of the machine is shared among them."""
    requests = (np.arange(turns) % _REQUESTS).tolist()
    times = [[seconds(lambda work=work, at=at: work(at)) for work in works.values()] for at in requests]
    return dict(zip(works, 1000 * np.median(times, axis=0), strict=True))


def quality(loaded: dict[str, sr.Model]) -> None:
    folder = shop(_PAGES, _DAYS, "reference")
    candidates = pl.read_parquet(folder / "candidates.parquet").head(400 * 100)
    truth, exact_model = Truth(folder, candidates), loaded["exact"]
    exact = true_gmv(truth, exact_model, candidates)
    first_slot = candidates.with_columns(value=_first_slot_values(exact_model, candidates))
    by_value = first_slot.with_columns(rank=pl.col("value").rank("ordinal", descending=True).over("page_id"))
    results = {
        "the model's own context-free sort": truth.expected(by_value.filter(pl.col("rank") <= truth.page_size))["gmv"]
    }
    for name, shortlist in (
        ("exact", SHORTLIST),
        ("int8", 0),
        ("int8", 16),
        ("int8", SHORTLIST),
        ("int8", 8),
        ("int8", 4),
    ):
        label = f"{'int8' if name == 'int8' else 'float32'}, shortlist {shortlist}"
        results[label] = true_gmv(truth, loaded[name], candidates, shortlist=shortlist)
    rows = [
        (name, f"{gmv.mean() / exact.mean():.2%}", paired((gmv - exact) / exact.mean(), form="{:+.2%}"))
        for name, gmv in results.items()
    ]
    table("True GMV kept, on 400 requests of 100 → 20", ["setting", "of the exact search's", "difference (95%)"], rows)


def _first_slot_values(model: sr.Model, candidates: pl.DataFrame) -> np.ndarray:
    values = []
    for page in candidates.partition_by("page_id"):
        encoded, engine = encode(model, as_request(page, 1, page.columns)), model._backend
        logits, _ = engine.step(engine.encode(encoded.inputs)[None], np.zeros((1, 0, engine.cache_width), np.float32))
        values.append((probabilities(logits[0], funnel=True) * encoded.value_weights).sum(1))
    return np.concatenate(values)


def _forest(model: sr.Model) -> Callable[[Encoded], object]:
    """500 trees of 63 leaves, on the same candidates' encoded inputs."""
    log = pl.read_parquet(shop(_PAGES, _DAYS, "reference") / "valid.parquet").head(10_000)
    x = np.vstack(
        [np.hstack(encode(model, as_request(page, 1, page.columns)).inputs) for page in log.partition_by("page_id")]
    )
    options = {"objective": "binary", "num_leaves": 63, "learning_rate": 0.02, "feature_fraction": 0.1, "verbose": -1}
    booster = lgb.train(options | {"num_threads": 1}, lgb.Dataset(x, log["click"].to_numpy()), 500)
    return lambda encoded: booster.predict(np.hstack(encoded.inputs), num_threads=1)


def _time_one_size(
    loaded: dict[str, sr.Model], ports: tuple[int, int], forest: Callable, count: int, size: int
) -> tuple[dict[str, float], list[bool]]:
    """Milliseconds by name, and for each request that the baseline ran, whether exact gave its page."""
    eager, exact, int8 = loaded.values()
    pages, catalogue = offers(count), pl.read_parquet(shop(_PAGES, _DAYS, "reference") / "items.parquet")
    by_id = [as_request(page, size) for page in pages]
    wide = [page.join(catalogue, "item_id", maintain_order="left") for page in pages]
    in_full = [as_request(page, size, page.columns) for page in wide]
    arrays = [encode(exact, request) for request in in_full]
    short, long = ([json.dumps(request).encode() for request in requests] for requests in (by_id, in_full))
    slow = []
    ms = milliseconds({"baseline": lambda at: slow.append(uncached(eager, arrays[at], size))}, _SIZES[count, size])
    to_exact, to_fast = (http.client.HTTPConnection("127.0.0.1", port) for port in ports)
    works = {
        "exact": lambda at: cached(exact, arrays[at], size),
        "fast": lambda at: cached(int8, arrays[at], size, SHORTLIST),
        "trees": lambda at: forest(arrays[at]),
        "encode ids": lambda at: encode(exact, by_id[at]),
        "encode all": lambda at: encode(exact, in_full[at]),
        "http exact": lambda at: _answered(to_exact, short[at]),
        "http ids": lambda at: _answered(to_fast, short[at]),
        "http all": lambda at: _answered(to_fast, long[at]),
    }
    ms |= milliseconds(works, _REQUESTS * _SIZES[count, size])
    return ms, [page == cached(exact, arrays[at], size) for at, page in enumerate(slow)]


def latency(paths: dict[str, Path], loaded: dict[str, sr.Model]) -> None:
    forest, inside, over_http, same = _forest(loaded["exact"]), [], [], []
    with server(paths["exact"]) as (exact, _), server(paths["int8"], "--shortlist", str(SHORTLIST)) as (fast, _):
        for count, size in _SIZES:
            ms, agreed = _time_one_size(loaded, (exact, fast), forest, count, size)
            same, work = same + agreed, f"{count} → {size}"
            faster = [f"{ms[name]:,.1f} ({ms['baseline'] / ms[name]:.0f}×)" for name in ("exact", "fast")]
            inside.append((work, f"{ms['baseline']:,.0f}", *faster, f"{ms['trees']:.1f}"))
            slower = [f"{ms[name]:.1f} ({ms[name] / ms['fast']:.2f}×)" for name in ("http ids", "http all")]
            encoding = [f"{ms[name]:.1f}" for name in ("encode ids", "encode all")]
            over_http.append((work, f"{ms['http exact']:,.1f}", *slower, *encoding))
    table("In process, from encoded arrays, ms", ["work", "baseline", "exact", "fast", "LightGBM, 500 trees"], inside)
    header = ["work", "exact, ids", "fast, ids", "fast, every feature", "encoding ids", "encoding every feature"]
    table("Over HTTP, ms (against the in-process time)", header, over_http)
    print(f"\nExact gave the baseline's page in {sum(same)} of {len(same)} requests.")
    print(f"One thread multiplies matrices at {matmul_rate() / 1e9:.0f} GFLOP/s.")


def _answered(connection: http.client.HTTPConnection, body: bytes) -> None:
    status, answer = post(connection, body)
    assert status == 200, answer


def plot(loaded: dict[str, sr.Model], path: Path) -> None:
    eager, exact, int8 = loaded.values()
    arrays, sizes = [encode(exact, as_request(page, 1, page.columns)) for page in offers(100)], (2, 5, 10, 20, 30, 50)
    lines = {
        "no cache (eager PyTorch)": lambda at, size: uncached(eager, arrays[at], size),
        "KV cache, exact": lambda at, size: cached(exact, arrays[at], size),
        f"KV cache, int8, shortlist {SHORTLIST}": lambda at, size: cached(int8, arrays[at], size, SHORTLIST),
    }
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, line in lines.items():
        times = [milliseconds({"": lambda at, size=size, line=line: line(at, size)}, 3)[""] for size in sizes]
        axes.plot(sizes, times, marker="o", label=name)
    axes.set(xlabel="slots filled from 100 candidates", ylabel="milliseconds", yscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=RUNS / "latency.png")
    folders = models()
    opened = {name: open_model(path, threads=1) for name, path in folders.items()}
    quality(opened)
    latency(folders, opened)
    plot(opened, parser.parse_args().plot)
