"""Both stores with 5 million items and a million users: `push`, a request, and posted events. It needs redis-server."""

import http.client
import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import speed
from benchmarks.common import SHORTLIST, free_port, post_json, seconds, server
from benchmarks.results import RUNS, Case, Tables, kept, table
from benchmarks.scale import measured
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings

_ITEMS = 5_000_000
_USERS = 1_000_000
_FIELDS = ("price", "discount", "rating", "units_sold", "days_listed")
_EVENTS = 30_000
_EVENT_BATCH = 500


@contextmanager
def redis_server() -> Iterator[tuple[str, int]]:
    """Its URL and its process id."""
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dbfilename", f"{port}.rdb"]
    with subprocess.Popen(command, cwd=RUNS, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}", process.pid
        finally:
            process.kill()


def _tables() -> tuple[pl.DataFrame, list[str | Path]]:
    rng = np.random.default_rng(0)
    items = pl.DataFrame({"item_id": range(_ITEMS), **{name: rng.uniform(1, 5, _ITEMS).round(2) for name in _FIELDS}})
    items.write_parquet(RUNS / "stored-items.parquet")
    pl.DataFrame({"user_id": range(_USERS), "age": rng.integers(18, 80, _USERS)}).write_parquet(
        RUNS / "stored-users.parquet"
    )
    return items, ["--items", RUNS / "stored-items.parquet", "--users", RUNS / "stored-users.parquet"]


def _added_ms(store: str, items: pl.DataFrame) -> tuple[float, float]:
    """Over the same request with those fields sent; and the MB that copying and reading the items takes."""
    fast = Settings(speed.models()["int8"], shortlist=SHORTLIST)
    rng = np.random.default_rng(1)
    bare = []
    full = []
    for body in speed.requests():
        chosen = items[rng.integers(_ITEMS, size=100)].to_dicts()
        sent = [item | stored for item, stored in zip(body["items"], chosen, strict=True)]
        full.append(body | {"items": sent})
        bare.append(body | {"items": [{name: item[name] for name in item.keys() - _FIELDS} for item in sent]})
    service = Service(replace(fast, store=store, histories={"clicked_before": "click"}))
    before = _anonymous_mb()
    service.stored.follow(seconds=3_600)
    for ids in rng.integers(_ITEMS, size=(3_000, 100)).astype(str).tolist():
        service.stored.look_up(service.main, {}, ids, {}, None, 0)
    gained = _anonymous_mb() - before
    data = [json.dumps(body, default=str).encode() for body in bare]
    ms = speed.milliseconds({"stored": lambda at: service.reply(data[at]), "sent": speed.answering(fast, full)}, 400)
    return ms["stored"] - ms["sent"], gained


def _anonymous_mb() -> float:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1_024


def _events_a_second(store: str) -> float:
    pairs = np.random.default_rng(2).integers(_USERS, size=(_EVENTS // _EVENT_BATCH, _EVENT_BATCH, 2)).tolist()
    batches = [
        [{"label": "click", "user_id": user, "item_id": item, "time": time.time()} for user, item in batch]
        for batch in pairs
    ]
    with server(speed.models()["int8"], "--store", store, "--event-log", str(RUNS / "stored-events")) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        return _EVENTS / seconds(lambda: [post_json(connection, "/events", {"events": batch}) for batch in batches])


@kept
def stores() -> list[list[str]]:
    items, flags = _tables()

    def row(name: str, store: str) -> list[str]:
        took, peak = measured("push", store, *flags)
        events = _events_a_second(store)
        added, gained = _added_ms(store, items)
        pushed = [f"{(_ITEMS + _USERS) / took:,.0f}", f"{peak:.2f}"]
        return [name, *pushed, f"{events:,.0f}", f"{added:+.2f}", f"{gained:.0f}"]

    for file in RUNS.glob("store.db*"):
        file.unlink()
    with redis_server() as (url, _):
        return [row("SQLite", str(RUNS / "store.db")), row("Redis", url)]


def cases() -> list[Case]:
    return [partial(stores)]


def tables() -> Tables:
    header = ["", "rows pushed a second", "`push`'s peak GB", "events a second", "ms more a request", "a worker's MB"]
    return {"store": table(header, stores())}
