"""The server under load on loopback: swaps, the log, overload and a large catalogue. Linux only."""

import asyncio
import http.client
import json
import re
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks import speed
from benchmarks.common import RUNS, as_request, post, run_parts, seconds, server, shop, table
from slaterank.features.vocabulary import Vocabulary
from slaterank.model.export import export
from slaterank.nn.tables import id_tables
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings

_REQUESTS = 10_000
_CLIENTS = 8
_OVERLOAD_SECONDS = 15
_CATALOGUE_ITEMS = 2_000_000
_SMALL = ("complements", 20_000)
_TABLE_IDS = 12_000_000
_TABLE_DIM = 64


def _pss_mb(pid: int, kind: str = "Pss") -> float:
    """Of a process and its children, with shared memory counted once. `Pss_Anon` leaves out mapped files."""
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]
    own = int(re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1024
    return own + sum(_pss_mb(child, kind) for child in children)


def _small_bodies() -> list[bytes]:
    pages = pl.read_parquet(shop(_SMALL[1], 10, _SMALL[0]) / "candidates.parquet").partition_by("page_id")[:200]
    return [json.dumps(as_request(page, 6, ["price", "relevance", "upstream_rank"])).encode() for page in pages]


def swap() -> None:
    """Every answer must be exactly what the model that it names gives, and the log must hold each once."""
    paths = speed.models(*_SMALL)
    bodies = _small_bodies()
    served = RUNS / "served"
    log = RUNS / "served-log"
    shutil.rmtree(log, ignore_errors=True)
    services = [Service(Settings(paths[name])) for name in ("int8", "exact")]
    expected = {own.main.version: [json.loads(own.reply(body).body)["items"] for body in bodies] for own in services}
    sr.load(paths["exact"]).save(served)

    def client(first: int) -> list[tuple[str, str]]:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        found = []
        for at in range(first, _REQUESTS, _CLIENTS):
            if at == _REQUESTS // 4:
                sr.load(paths["int8"]).save(served)
            answer = json.loads(post(connection, bodies[at % len(bodies)])[1])
            is_right = answer["items"] == expected[answer["model"]][at % len(bodies)]
            found.append((answer["page_id"], f"right, from model {answer['model']}" if is_right else "wrong"))
        return found

    with server(served, "--workers", "2", "--log", str(log)) as (port, _), ThreadPoolExecutor(_CLIENTS) as clients:
        pages, outcomes = zip(*(pair for found in clients.map(client, range(_CLIENTS)) for pair in found), strict=True)
    table(f"{_REQUESTS:,} requests to two workers", ["answer", "count"], Counter(outcomes).items())
    logged = pl.read_parquet(log / "*/*.parquet", columns=["page_id", "position"]).filter(position=1)["page_id"]
    print(f"\nThe log holds each answered page once: {sorted(logged) == sorted(pages)}")


def recall() -> None:
    """Under load on two workers: an item is recalled, the model is swapped, and then rolled back."""
    paths = speed.models(*_SMALL)
    body = _small_bodies()[0]
    (link := RUNS / "recalled").unlink(missing_ok=True)
    link.symlink_to(paths["exact"].name)
    answers = []
    stop = threading.Event()

    def client() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        while not stop.is_set():
            answers.append((time.monotonic(), *post(connection, body)))

    with (
        server(link, "--workers", "2", "--policy", str(speed.policy_file())) as (port, _),
        ThreadPoolExecutor() as pool,
    ):
        clients = [pool.submit(client) for _ in range(4)]
        time.sleep(5)
        item = json.loads(answers[0][2])["items"][0]["item_id"]
        speed.policy_file([item, *range(10**6, 10**6 + 9_999)])
        recalled_at = time.monotonic()
        for name in ("int8", "exact"):
            time.sleep(5)
            (new := RUNS / "recalled.new").symlink_to(paths[name].name)
            new.replace(link)
        time.sleep(5)
        stop.set()
        [own.result() for own in clients]
    pages = [(sent, json.loads(text)) for sent, status, text in answers if status == 200]
    last = max(sent for sent, page in pages if item in (own["item_id"] for own in page["items"]))
    models = len({page["model"] for sent, page in pages if sent > last})
    print(f"\nThe recalled item was last served after {last - recalled_at:.2f} s, and not by {models} later models.")
    print(f"Of {len(answers):,} requests, {len(answers) - len(pages)} failed.")


def _search_model() -> tuple[Path, pl.DataFrame]:
    """A small one with a query, titles and a history; and a million items for it."""
    rng = np.random.default_rng(0)
    words = pl.Series([f"word{at}" for at in range(50_000)])
    titles = pl.concat_str(
        [words.gather(rng.zipf(1.3, 10**6) % len(words)).alias(str(at)) for at in range(8)], separator=" "
    )
    items = pl.select(item_id=pl.int_range(10**6), title=titles, rating=pl.Series(rng.uniform(1, 5, 10**6)))
    if not (folder := RUNS / "search-model").exists():
        log = pl.DataFrame({"page_id": np.arange(6_000) // 20, "item_id": rng.integers(2_000, size=6_000)})
        log = log.with_columns(
            query=pl.format("word{}", pl.col("page_id") % 50), before=[1, 2], click=rng.random(6_000) < 0.2
        )
        groups = {"query": {"query": "text", "before": "history"}, "item": {"title": "text", "rating": "number"}}
        sections = {"groups": groups, "model": {"width": 32}, "train": {"epochs": 1}}
        config = sr.Config(columns={"page": "page_id", "item": "item_id"}, labels=["click"], **sections)
        sr.export(sr.train(config, log, items=items.head(2_000)), folder, int8=True)
    return folder, items


def large_items() -> None:
    folder, items = _search_model()
    items.write_parquet(file := RUNS / "million.parquet")
    rows = []
    for workers in (1, 4):
        start = time.perf_counter()
        with server(folder, "--items", str(file), "--workers", str(workers)):
            rows.append((workers, f"{time.perf_counter() - start:.1f}"))
    table("`--items` with a million titles", ["workers", "seconds to the first answer"], rows)


def logging_cost() -> None:
    """In processor time, with the writing of the parts counted too."""
    bodies = [json.dumps(request).encode() for request in speed.requests()] * 15
    service = Service(Settings(speed.models()["int8"], shortlist=speed.SHORTLIST, log=RUNS / "logging-cost"))
    answering = logging = 0.0
    for _ in range(3):
        start = time.process_time()
        replies = [service.reply(body) for body in bodies]
        middle = time.process_time()
        for reply in replies:
            service.logs.add_page(reply.page, reply.answer, reply.listed, reply.request_bytes)
        service.logs.journals["pages"].flush()
        answering = answering + middle - start
        logging = logging + time.process_time() - middle
    print(f"\nLogging adds {logging / answering:.1%} to the reference request.")


async def _one(port: int, body: bytes, delay: float, patience: float) -> tuple[str, float]:
    await asyncio.sleep(delay)
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST /rank HTTP/1.1\r\nHost: here\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    )
    try:
        status = (await asyncio.wait_for(reader.read(), patience)).split()[1].decode()
    except TimeoutError:
        status = "gave up"
    writer.close()
    return status, time.perf_counter() - start


def overload() -> None:
    """Requests arrive at twice the capacity. Clients give up after ten requests' time, and the deadline is nine."""
    body = json.dumps(speed.requests()[0]).encode()
    fast = (speed.models()["int8"], "--shortlist", str(speed.SHORTLIST))
    with server(*fast) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        each = seconds(lambda: [post(connection, body) for _ in range(200)]) / 200

    async def arrivals() -> list[tuple[str, float]]:
        delays = np.arange(0, _OVERLOAD_SECONDS, each / 2)
        return await asyncio.gather(*(_one(port, body, 1 + delay, 10 * each) for delay in delays))

    with server(*fast, "--deadline-ms", str(9_000 * each)) as (port, _):
        results = pl.DataFrame(asyncio.run(arrivals()), ["status", "seconds"], orient="row")
    rows = [
        (status, f"{len(own) * each / _OVERLOAD_SECONDS:.0%}", f"{1000 * own['seconds'].median():.0f}")
        for (status,), own in results.group_by("status")
    ]
    table(f"Twice the capacity of {1 / each:.0f} requests a second", ["status", "of the capacity", "median ms"], rows)


def catalogue() -> None:
    paths = speed.models(*_SMALL)
    large = RUNS / "large-catalogue"
    bodies = _small_bodies()
    items = pl.read_parquet(shop(_SMALL[1], 10, _SMALL[0]) / "items.parquet")
    if not large.exists():
        repeated = items[np.arange(_CATALOGUE_ITEMS) % len(items)].with_columns(item_id=pl.int_range(pl.len()))
        sr.load(paths["int8"], repeated).save(large)

    def measured(folder: Path, workers: int) -> np.ndarray:
        start = time.perf_counter()
        with server(folder, "--workers", str(workers)) as (port, pid):
            took = time.perf_counter() - start
            time.sleep(3 * workers)  # until every worker is up
            for body in bodies:
                post(http.client.HTTPConnection("127.0.0.1", port), body)
            return np.array([_pss_mb(pid), took])

    added = {workers: measured(large, workers) - measured(paths["int8"], workers) for workers in (1, 4)}
    rows = [(workers, f"{mb:.0f}", f"{took:.1f}") for workers, (mb, took) in added.items()]
    table(f"What {_CATALOGUE_ITEMS:,} items add", ["workers", "summed PSS, MB", "seconds to the start"], rows)


def tables() -> None:
    """The small model, with its item ids and their table blown up to 3 GB. Requests ask for ids from all of it."""
    folder = shop(_SMALL[1], 10, _SMALL[0])
    keys = ["train.epochs=1", f"groups.item.item_id={{kind: category, dim: {_TABLE_DIM}}}"]
    ranker = sr.train(sr.Config.load(folder / "config.yaml", keys)).internal
    sr.Model(export(ranker, int8=True)).save(small := RUNS / "small-tables")

    item = ranker.encoder.features.item
    ids = pl.select(id=pl.int_range(_TABLE_IDS).cast(pl.String), pages=1.0, row=pl.int_range(2, _TABLE_IDS + 2))
    item.vocabulary = Vocabulary(ids.to_arrow())
    (name,) = (name for name, table in id_tables(ranker.scorer.backend.network).items() if table.feature == item.name)
    weights = np.resize(ranker.training.weights[name][2:], (_TABLE_IDS + 2, _TABLE_DIM))
    weights[0] = 0
    ranker.training.weights[name] = weights
    sr.Model(export(replace(ranker, encoder=ranker.encoder.changed(ranker.config)), int8=True)).save(
        large := RUNS / "large-tables"
    )

    def measured(model: Path) -> np.ndarray:
        with server(model, "--workers", "4") as (port, pid):
            time.sleep(12)  # until every worker is up
            for items in np.random.default_rng(0).integers(_TABLE_IDS, size=(400, 100)).tolist():
                body = json.dumps({"items": [{"item_id": item} for item in items], "page_size": 10}).encode()
                assert post(http.client.HTTPConnection("127.0.0.1", port), body)[0] == 200
            return np.array([_pss_mb(pid, "Pss_Anon"), _pss_mb(pid)])

    own, mapped_too = (measured(large) - measured(small)) / 4
    print(f"\n{weights.nbytes / 1e9:.1f} GB of tables add {own:.0f} MB of its own to each of four workers,")
    print(f"and {mapped_too:.0f} MB with its share of the mapped pages that were read.")
    shutil.rmtree(large)


def soak() -> None:
    """Ten minutes of ever-new Chinese queries and long histories, with the log on and a swap every 20 seconds."""
    folder, _ = _search_model()
    served = RUNS / "soaked"
    memory = []
    rng = np.random.default_rng(0)
    (model := sr.load(folder)).save(served)
    with server(served, "--log", str(RUNS / "soak-log")) as (port, pid):
        for _ in range(30):
            model.save(served)
            connection = http.client.HTTPConnection("127.0.0.1", port)
            end = time.monotonic() + 20
            while time.monotonic() < end:
                query = "".join(map(chr, rng.integers(0x4E00, 0x9FFF, 2_000)))
                context = {"query": query, "before": rng.integers(10**6, size=5_000).tolist()}
                body = {"context": context, "items": [{"item_id": at} for at in range(50)]}
                assert post(connection, json.dumps(body).encode())[0] == 200
                time.sleep(0.05)
            memory.append(_pss_mb(pid))
    shutil.rmtree(RUNS / "soak-log")
    print("\nPSS in MB, every minute:", ", ".join(f"{mb:.0f}" for mb in memory[2::3]))


if __name__ == "__main__":
    run_parts(__doc__, swap, recall, logging_cost, overload, catalogue, large_items, tables, soak)
