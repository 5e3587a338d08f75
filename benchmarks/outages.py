"""The server under load, on loopback, while Redis and S3 fail. It needs redis-server, and moto from the `dev` extra."""

import http.client
import json
import logging
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import boto3
import numpy as np
import polars as pl
import redis
from moto.server import DomainDispatcherApplication, ThreadedMotoServer

import slaterank as sr
from benchmarks import speed
from benchmarks.common import free_port, post, post_json, server
from benchmarks.results import RUNS, Case, Tables, kept, table
from slaterank.io.storage import locate

_CANDIDATES = 100
_PAGE_SIZE = 20
_RULES = [{"column": "recalled", "exclude": [True]}]
_PAUSE_SECONDS = 0.01  # between a client's requests


class Page(NamedTuple):
    asked_at: float
    answer: dict


@contextmanager
def _load(port: int, posts_events: bool = False) -> Iterator[tuple[list[Page], list[str]]]:
    """Gives the pages that were answered, and the events that were acknowledged."""
    pages: list[Page] = []
    events: list[str] = []
    stop = threading.Event()

    def keep_asking() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        items = [{"item_id": at} for at in range(_CANDIDATES)]
        with suppress(OSError, http.client.HTTPException):  # the server was killed
            for number in count():
                if stop.wait(_PAUSE_SECONDS):
                    return
                body = {"context": {"user_id": number + 1}, "items": items, "page_size": _PAGE_SIZE, "rules": _RULES}
                pages.append(Page(time.monotonic(), json.loads(post(connection, json.dumps(body).encode())[1])))
                if posts_events:
                    event = {"label": "order", "user_id": number + 1, "item_id": 1, "event_id": f"{port}-{number}"}
                    post_json(connection, "/events", {"events": [event]})
                    events.append(event["event_id"])

    (thread := threading.Thread(target=keep_asking)).start()
    try:
        yield pages, events
    finally:
        stop.set()
        thread.join()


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


def _fail_over(url: str, pid: int) -> None:
    """To a replica that takes the primary's address."""
    primary = redis.Redis.from_url(url)
    port = primary.config_get("port")["port"]
    primary.config_set("repl-diskless-sync-delay", 0)
    with redis_server() as (other, _):
        replica = redis.Redis.from_url(other)
        replica.replicaof("127.0.0.1", port)
        while replica.info("replication").get("master_link_status") != "up":
            time.sleep(0.05)
        os.kill(pid, signal.SIGKILL)
        time.sleep(1)
        replica.replicaof("NO", "ONE")
        replica.config_set("port", port)
        time.sleep(3)


_REDIS_FAILURES: dict[str, Callable[[str, int], object]] = {
    "paused": lambda _, pid: os.kill(pid, signal.SIGSTOP),
    "killed": lambda _, pid: os.kill(pid, signal.SIGKILL),
    "emptied": lambda url, _: redis.Redis.from_url(url).flushall(),
    "failed over": _fail_over,
}


@kept
def redis_fails() -> list[list[object]]:
    """The best items are recalled one by one, by `push` and through another server in turn."""
    model = speed.models()["int8"]

    def row(failure: str) -> list[object]:
        recalled_at = {}
        with redis_server() as (url, pid):
            sr.push(url, items=pl.DataFrame({"item_id": range(_CANDIDATES), "recalled": False}))
            with (
                server(model, "--store", url) as (port, _),
                server(model, "--store", url) as (other, _),
                _load(port) as (pages, _),
            ):
                time.sleep(1)
                for at, entry in enumerate(pages[-1].answer["items"]):
                    change = {"item_id": entry["item_id"], "recalled": True}
                    if at % 2:
                        sr.push(url, items=pl.DataFrame([change]))
                    else:
                        post_json(http.client.HTTPConnection("127.0.0.1", other), "/items", {"items": [change]})
                    recalled_at[entry["item_id"]] = time.monotonic()
                    time.sleep(0.1)
                _REDIS_FAILURES[failure](url, pid)
                time.sleep(4)
        short = sum(len(page.answer.get("items", ())) < _PAGE_SIZE for page in pages)
        late = sum(
            any(page.asked_at > recalled_at.get(item["item_id"], np.inf) + 1 for item in page.answer["items"])
            for page in pages
        )
        return [failure, len(pages), sum("store" in page.answer for page in pages), short, late]

    return [row(failure) for failure in _REDIS_FAILURES]


@kept
def s3_fails() -> str:
    """A minute of errors, and then `kill -9` under load. A second server finishes the journal."""
    is_failing = threading.Event()
    answer = DomainDispatcherApplication.__call__

    def failing(app: object, environ: dict, start: Callable) -> object:
        if not is_failing.is_set():
            return answer(app, environ, start)
        start("503 Slow Down", [])
        return []

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (s3 := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "REGION": "us-east-1"}
    settings |= {"ENDPOINT_URL": "http://{}:{}".format(*s3.get_host_and_port()), "EC2_METADATA_DISABLED": "true"}
    shutil.rmtree(journal := RUNS / "journal", ignore_errors=True)
    flags = ("--log", "s3://shop/served", "--event-log", "s3://shop/events", "--journal", str(journal))
    with (
        patch.dict(os.environ, {f"AWS_{name}": value for name, value in settings.items()}),
        patch.object(DomainDispatcherApplication, "__call__", failing),
    ):
        boto3.client("s3", endpoint_url=settings["ENDPOINT_URL"], region_name="us-east-1").create_bucket(Bucket="shop")
        with server(speed.models()["int8"], *flags) as (port, pid), _load(port, posts_events=True) as (pages, events):
            time.sleep(4)
            is_failing.set()
            time.sleep(60)
            is_failing.clear()
            time.sleep(10)
            killed_at = time.monotonic()
            os.kill(pid, signal.SIGKILL)
        with server(speed.models()["int8"], *flags):
            while list(journal.glob("*/*.jsonl")):
                time.sleep(0.5)
        logged_pages, logged_events = (_logged(folder) for folder in ("served", "events/order"))
    s3.stop()
    page_ids = set(logged_pages["page_id"])
    lost = [killed_at - page.asked_at for page in pages if page.answer["page_id"] not in page_ids]
    twice = logged_pages["page_id", "item_id"].is_duplicated().sum() + logged_events["event_id"].is_duplicated().sum()
    when = f", the earliest {max(lost):.2f} s before the kill" if lost else ""
    return (
        f"Of {len(pages):,} pages, {len(lost)} were lost{when}."
        f" Of {len(events):,} acknowledged events, {len(set(events) - set(logged_events['event_id']))} were lost."
        f" {twice} rows were logged twice."
    )


def _logged(folder: str) -> pl.DataFrame:
    files = [file for day in locate(f"s3://shop/{folder}").iterdir() for file in day.iterdir()]
    return pl.concat([pl.read_parquet(file.read_bytes()) for file in files], how="diagonal_relaxed")


def cases() -> list[Case]:
    return [partial(redis_fails), partial(s3_fails)]


def tables() -> Tables:
    header = ["Redis is", "pages", "without the store", "not full", "with an item recalled a second before"]
    return {"redis-fails": table(header, redis_fails()), "s3-fails": s3_fails()}
