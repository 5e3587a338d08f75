"""Starting uvicorn, with one worker or several, and stopping it within a bounded time."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import cast

import uvicorn
from fastapi import FastAPI

from slaterank.errors import ConfigError, ModelError
from slaterank.io.scratch import scratch_folder
from slaterank.serving.access import KEY_VARIABLE, api_key, is_loopback
from slaterank.serving.app import create_app
from slaterank.serving.connections import BACKLOG, Connection, telling_connections
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from slaterank.workers import when_parent_ends

log = logging.getLogger(__name__)

# After SIGTERM and the drain, requests in flight may finish, and then the process ends regardless.
_GRACE_SECONDS = 25
_LAST_SECONDS = 27
_RESTART_SECONDS = 1
_FAILED_STARTS = 3  # in a row, of one worker, after which the server gives up
_CANNOT_START = 3  # a worker's exit code


def serve(settings: Settings, host: str, port: int, workers: int) -> None:
    if not is_loopback(host) and not api_key():
        raise ConfigError(f"--host {host} opens the server to others, so it needs a key. Set {KEY_VARIABLE}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    with listener, scratch_folder() as folder:
        settings = replace(settings, cache=folder / "cache")
        announcement = f"Serving {settings.model} on http://{host}:{port}"
        if workers == 1:
            app = create_app(settings)
            log.info(announcement)
            _Server(app).run([listener])
        else:
            Service(settings)  # a broken model is reported once, here, and not by each worker in turn
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
            log.info(announcement)
            _supervise(settings, listener, workers)


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        self._service: Service = app.state.service
        config = uvicorn.Config(
            telling_connections(app),
            http=cast(type[asyncio.Protocol], partial(Connection, set())),
            loop="uvloop",
            ws="none",
            proxy_headers=False,
            backlog=BACKLOG,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=self._service.settings.keep_alive,
            timeout_lame_duck=self._service.settings.drain,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        logging.getLogger("uvicorn.error").addFilter(_is_no_upgrade_warning)
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """During the drain, /ready says 503, and uvicorn answers but asks clients to close. Ctrl-C skips it."""
        if self._service.is_draining:
            return
        self._service.is_draining = True
        if sig != signal.SIGTERM:
            self.config.timeout_lame_duck = 0
        self.should_exit = True
        timer = threading.Timer(self.config.timeout_lame_duck + _LAST_SECONDS, self._end)
        timer.daemon = True
        timer.start()

    def _end(self) -> None:
        """A page that is still being built, or a disk that hangs, must not keep the process alive."""
        flushing = threading.Thread(target=self._service.stop, daemon=True)
        flushing.start()
        flushing.join(1)
        os._exit(0)


def _is_no_upgrade_warning(record: logging.LogRecord) -> bool:
    """Java's client offers HTTP/2 with every request, and goes on in HTTP/1.1 when it is not taken up."""
    return not record.getMessage().startswith(("Unsupported upgrade", "No supported WebSocket"))


def _supervise(settings: Settings, listener: socket.socket, count: int) -> None:
    def start() -> BaseProcess:
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(settings, listener))
        worker.start()
        return worker

    stop = threading.Event()
    workers = [start() for _ in range(count)]
    failed_starts = [0] * count
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    # One worker that cannot start is tried again for as long as another serves the model that it has in memory.
    while not stop.is_set() and min(failed_starts) < _FAILED_STARTS:
        wait([worker.sentinel for worker in workers], timeout=0.1)
        for at, worker in enumerate(workers):
            if not worker.is_alive() and not stop.is_set():
                log.warning(f"The worker {worker.pid} died, with exit code {worker.exitcode}. Another takes its place.")
                failed_starts[at] = failed_starts[at] + 1 if worker.exitcode == _CANNOT_START else 0
                if not stop.wait(_RESTART_SECONDS):
                    workers[at] = start()
    listener.close()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()
    if not stop.is_set():
        raise ModelError(f"No worker can start on {settings.model}, so the server ends. Their messages are above.")


def _work(settings: Settings, listener: socket.socket) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("slaterank").setLevel(logging.INFO)

    when_parent_ends(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]).mkdir(mode=0o700, parents=True, exist_ok=True)
        app = create_app(settings)
    except Exception as error:
        log.error(f"Error: {error}")
        sys.exit(_CANNOT_START)
    _Server(app).run([listener])
