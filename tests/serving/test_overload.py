"""Faults of load, on a real socket. The work is held up by a gate, so nothing here depends on the machine's speed."""

import json
import logging
import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from slaterank import limits
from slaterank.serving.app import create_app
from slaterank.serving.run import _Server
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from tests.serving.test_routes import BODY, until

DATA = json.dumps(BODY).encode()
HEAD = b"POST /rank HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


class Gate(threading.Event):
    started = 0


@pytest.fixture
def gate(monkeypatch):
    own = Gate()
    answer = Service.reply

    def held(*arguments):
        own.started += 1
        own.wait(60)
        return answer(*arguments)

    monkeypatch.setattr(Service, "reply", held)
    yield own
    own.set()


@contextmanager
def running(settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = _Server(app := create_app(settings))
        address = listener.getsockname()
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with httpx.Client(base_url="http://{}:{}".format(*address), trust_env=False, timeout=60) as client:
                yield client, address, app.state.admission
        finally:
            server.should_exit = True
            thread.join()


def test_an_abandoned_request_is_not_computed_and_not_counted_as_answered(exported, gate):
    with running(Settings(exported)) as (client, address, admission):
        with ExitStack() as lines:
            for _ in range(5):
                lines.enter_context(socket.create_connection(address)).sendall(HEAD % len(DATA) + DATA)
            until(lambda: len(admission._jobs) == 5 and gate.started)
        until(lambda: 'status="499"} 5' in client.get("/metrics").text)
        gate.set()
        assert client.post("/rank", json=BODY).is_success
        assert gate.started == 2 and 'status="200"} 1' in client.get("/metrics").text


def test_a_request_that_would_miss_the_deadline_is_refused_without_any_work(exported, gate):
    with running(Settings(exported, deadline_ms=200)) as (client, _, admission):
        assert client.post("/rank", json=BODY).status_code == 503
        gate.set()
        until(lambda: admission._durations)
        admission._durations[0] = 5.0
        admission._last_finish = float("inf")
        refused = client.post("/rank", json=BODY)
        assert refused.status_code == 503 and "deadline" in refused.text and gate.started == 1


def test_idle_connections_make_room_and_silent_ones_are_closed(exported, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 40)
    monkeypatch.setattr(limits, "SILENT_SECONDS", 600)
    with running(Settings(exported)) as (client, address, _), ExitStack() as stack:
        lines = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(60)]
        assert client.get("/health").is_success and lines[0].recv(1) == b""
        monkeypatch.setattr(limits, "SILENT_SECONDS", 0.3)
        stalled = stack.enter_context(socket.create_connection(address, 60))
        stalled.sendall(HEAD % 1_000 + b"{")
        assert stalled.recv(1) == b""


def test_stalled_uploads_hold_bounded_memory(exported, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 1 << 20)
    with running(Settings(exported)) as (client, address, _), socket.create_connection(address, 60) as line:
        line.sendall(HEAD % (8 << 20) + b" " * ((1 << 20) + 1))
        assert line.recv(99).startswith(b"HTTP/1.1 503") and client.post("/rank", json=BODY).is_success


def test_a_request_that_offers_http_2_as_javas_client_does_is_answered_in_silence(exported, caplog):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    with running(Settings(exported)) as (client, _, _):
        logging.getLogger("uvicorn.error").addHandler(caplog.handler)
        answers = [client.post("/rank", json=BODY, headers=offer) for _ in range(2)]
        logging.getLogger("uvicorn.error").removeHandler(caplog.handler)
    assert all(answer.json()["items"] for answer in answers) and "upgrade" not in caplog.text


def test_a_connection_whose_page_is_being_built_is_not_closed_as_silent(exported, gate, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.3)
    with running(Settings(exported)) as (_, address, _), socket.create_connection(address, 60) as waiting:
        waiting.sendall(HEAD % len(DATA) + DATA)
        until(lambda: gate.started)
        with socket.create_connection(address, 60) as silent:
            assert silent.recv(1) == b""
        gate.set()
        assert waiting.recv(99).startswith(b"HTTP/1.1 200")
