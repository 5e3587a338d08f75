"""Both stores with 5 million items and a million users: `push`, a request, and posted events. It needs redis-server."""

import http.client
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import redis

from benchmarks import speed
from benchmarks.common import RUNS, free_port, post_json, run_parts, seconds, server, table
from benchmarks.scale import measured
from slaterank.serving.settings import Settings

_ITEMS = 5_000_000
_USERS = 1_000_000
_FIELDS = ("price", "discount", "rating", "units_sold", "days_listed")
_EVENTS = 100_000
_EVENT_BATCH = 500


@contextmanager
def redis_server() -> Iterator[str]:
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=RUNS, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


def _tables() -> tuple[pl.DataFrame, list[str | Path]]:
    rng = np.random.default_rng(0)
    items = pl.DataFrame({"item_id": range(_ITEMS), **{name: rng.uniform(1, 5, _ITEMS).round(2) for name in _FIELDS}})
    items.write_parquet(RUNS / "stored-items.parquet")
    pl.DataFrame({"user_id": range(_USERS), "age": rng.integers(18, 80, _USERS)}).write_parquet(
        RUNS / "stored-users.parquet"
    )
    return items, ["--items", RUNS / "stored-items.parquet", "--users", RUNS / "stored-users.parquet"]


def _added_ms(store: str, items: pl.DataFrame) -> tuple[float, float | None]:
    """Over the same request with those fields sent; and Redis's reads of its socket, per request."""
    fast = Settings(speed.models()["int8"], shortlist=speed.SHORTLIST)
    rng = np.random.default_rng(1)
    bare = []
    full = []
    for body in speed.requests():
        chosen = items[rng.integers(_ITEMS, size=100)].to_dicts()
        sent = [item | own for item, own in zip(body["items"], chosen, strict=True)]
        full.append(body | {"items": sent})
        bare.append(body | {"items": [{name: item[name] for name in item.keys() - _FIELDS} for item in sent]})
    stored = speed.answering(replace(fast, store=store, histories={"clicked_before": "click"}), bare)
    ms = speed.milliseconds({"stored": stored, "sent": speed.answering(fast, full)}, 400)
    trips = None
    if store.startswith("redis"):
        stats = redis.Redis.from_url(store).info
        before = stats()["total_reads_processed"]
        [stored(at % 20) for at in range(100)]
        trips = (stats()["total_reads_processed"] - before - 1) / 100
    return ms["stored"] - ms["sent"], trips


def _events_a_second(store: str) -> float:
    pairs = np.random.default_rng(2).integers(_USERS, size=(_EVENTS // _EVENT_BATCH, _EVENT_BATCH, 2)).tolist()
    batches = [
        [{"label": "click", "user_id": user, "item_id": item, "time": time.time()} for user, item in own]
        for own in pairs
    ]
    with server(speed.models()["int8"], "--store", store, "--event-log", str(RUNS / "stored-events")) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        return _EVENTS / seconds(lambda: [post_json(connection, "/events", {"events": own}) for own in batches])


def stores() -> None:
    items, flags = _tables()

    def row(name: str, store: str) -> list[str]:
        took, peak = measured("push", store, *flags)
        events = _events_a_second(store)
        added, trips = _added_ms(store, items)
        pushed = [f"{(_ITEMS + _USERS) / took:,.0f}", f"{peak:.2f}"]
        return [name, *pushed, f"{events:,.0f}", f"{added:+.2f}", "" if trips is None else f"{trips:.2f}"]

    for file in RUNS.glob("store.db*"):
        file.unlink()
    with redis_server() as url:
        header = ["", "rows pushed a second", "push's GB", "events a second", "ms more a request", "round trips"]
        table("The store", header, map(row, ("SQLite", "Redis"), (str(RUNS / "store.db"), url)))


if __name__ == "__main__":
    run_parts(__doc__, stores)
