"""The server under load on loopback: a model swap among 10,000 requests, and twice its capacity. Linux only."""

import asyncio
import http.client
import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks import speed
from benchmarks.common import RUNS, as_request, post, seconds, server, shop, table
from slaterank.model.export import export
from slaterank.model.request import rank_request

_REQUESTS, _CLIENTS, _OVERLOAD_SECONDS = 10_000, 16, 20


def _resident_mb(pid: int) -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def swap() -> None:
    """Every answer must equal, exactly, what the model that it names gives for that request."""
    folder, served = shop(2_000, 5), RUNS / "served"
    configs = [sr.Config.load(folder / "config.yaml", ["train.epochs=1"]) for _ in range(2)]
    del configs[1].groups["shop"], configs[1].groups["vectors"]
    pages = pl.read_parquet(folder / "candidates.parquet").partition_by("page_id")
    requests = [as_request(page, 6, ["price", "relevance"]) for page in pages]
    bodies, models, expected = [json.dumps(request).encode() for request in requests], [], {}
    for config in reversed(configs):
        export(sr.train(config)).save(served)
        models.append(model := sr.load(served))
        expected[model._version] = [rank_request(model, request)[0] for request in requests]
    outcomes, memory = Counter(), []

    def client(first: int) -> list[str]:
        connection, found = http.client.HTTPConnection("127.0.0.1", port), []
        for at in range(first, _REQUESTS, _CLIENTS):
            if at == _REQUESTS // 2:
                models[0].save(served)
            if at % 1_000 == 999:
                memory.append(_resident_mb(pid))
            status, body = post(connection, bodies[at % len(bodies)])
            answer = json.loads(body)
            right = status == 200 and answer == expected[answer["model"]][at % len(bodies)]
            found.append(f"right, from model {answer['model']}" if right else f"wrong, with status {status}")
        return found

    with server(served) as (port, pid), ThreadPoolExecutor(_CLIENTS) as clients:
        took = seconds(lambda: [outcomes.update(found) for found in clients.map(client, range(_CLIENTS))])
    table(f"{_REQUESTS:,} requests from {_CLIENTS} clients, in {took:.0f} s", ["answer", "count"], outcomes.items())
    print("\nResident MB after each 1,000:", ", ".join(f"{mb:.0f}" for mb in memory))


async def _one(port: int, body: bytes, delay: float) -> tuple[int, float]:
    await asyncio.sleep(delay)
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST /rank HTTP/1.1\r\nHost: here\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    )
    answer = await reader.read()
    writer.close()
    return int(answer.split()[1]), time.perf_counter() - start


async def _arrivals(port: int, body: bytes, rate: float) -> list[tuple[int, float]]:
    return await asyncio.gather(*(_one(port, body, at / rate) for at in range(int(rate * _OVERLOAD_SECONDS))))


def overload() -> None:
    """Requests arrive at a fixed rate, whether or not earlier ones were answered."""
    body = json.dumps(as_request(speed.offers(100)[0], 20)).encode()
    with server(speed.models()["int8"], "--shortlist", str(speed.SHORTLIST)) as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        capacity = 100 / seconds(lambda: [post(connection, body) for _ in range(100)])
        statuses, times = np.array(asyncio.run(_arrivals(port, body, 2 * capacity))).T
    rows = [
        (
            int(status),
            (statuses == status).sum(),
            *(f"{1000 * q:.0f}" for q in np.quantile(times[statuses == status], [0.5, 0.99, 1])),
        )
        for status in np.unique(statuses)
    ]
    table(
        f"Twice the capacity of {capacity:.0f} requests a second",
        ["status", "count", "median ms", "99%", "longest"],
        rows,
    )


if __name__ == "__main__":
    swap()
    overload()
