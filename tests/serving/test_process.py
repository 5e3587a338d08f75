import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import polars as pl
import pytest

from tests import tiny
from tests.serving.test_routes import BODY, until

pytestmark = pytest.mark.slow


@contextmanager
def serving(folder, *flags, start=("-m", "slaterank")):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, headers={"Connection": "close"})

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with subprocess.Popen([sys.executable, *start, "serve", folder, "--port", str(port), *flags]) as process:
        try:
            until(is_up)
            yield process, client
        finally:
            process.terminate()


def test_schemathesis_finds_no_server_error_and_sigterm_finishes_a_request(exported, tmp_path, cli):
    with serving(exported) as (process, client):
        checks = "--checks=not_a_server_error,response_schema_conformance,status_code_conformance"
        options = [
            f"{client.base_url}/openapi.json",
            checks,
            "--max-examples=60",
            "--seed=1",
            "--phases=examples,coverage,fuzzing",
        ]
        done = tiny.python("-m", "schemathesis.cli", "run", *options, cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-3000:]
        assert "Cannot listen" in cli("serve", exported, "--port", client.base_url.port)[2]

        body = json.dumps(BODY).encode()
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as line:
            line.sendall(b"POST /rank HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body[:9]))
            client.get("/health")
            process.terminate()
            time.sleep(0.5)
            line.sendall(body[9:])
            assert line.recv(99).startswith(b"HTTP/1.1 200")
        assert process.wait(60) == 0


def test_workers_share_their_metrics(exported):
    with serving(exported, "--workers", "2") as (_, client):
        assert [client.post("/rank", json=BODY).status_code for _ in range(20)] == [200] * 20
        assert 'slaterank_requests_total{status="200"} 20' in client.get("/metrics").text


@pytest.mark.parametrize("flags", [["--beam", 0], ["--shortlist", -1]])
def test_bad_settings_are_refused_at_the_start(cli, exported, flags):
    assert cli("serve", exported, "--port", 65_001, *flags)[0] == 2


def children(pid):
    rows = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,command="], text=True).splitlines()
    return [int(row.split()[0]) for row in rows if int(row.split()[1]) == pid and "spawn_main" in row]


def test_a_dead_worker_is_logged_and_replaced_and_workers_end_with_a_killed_parent(exported, capfd):
    def is_down():
        try:
            socket.create_connection(("127.0.0.1", client.base_url.port)).close()
        except ConnectionRefusedError:
            return True

    with serving(exported, "--workers", "2") as (process, client):
        os.kill(victim := children(process.pid)[0], signal.SIGKILL)
        until(lambda: victim not in (now := children(process.pid)) and len(now) == 2)
        assert client.post("/rank", json=BODY).is_success
        process.kill()
        until(is_down)
    assert f"The worker {victim} died" in capfd.readouterr().err


def test_after_sigterm_the_log_of_two_workers_holds_each_answered_page_once(exported, tmp_path):
    with serving(exported, "--workers", "2", "--log", tmp_path) as (process, client):
        pages = [client.post("/rank", json=BODY).json()["page_id"] for _ in range(50)]
        process.terminate()
        until(lambda: client.get("/ready").status_code == 503)
    assert sorted(pl.read_parquet(tmp_path / "*/*").filter(position=1)["page"]) == sorted(pages)


HANGING = """
import sys, time
from slaterank.cli import main
from slaterank.serving import run, service
run._LAST_SECONDS = 2
service.Service.reply = lambda *_: time.sleep(600)
main()
"""


def test_sigterm_ends_a_server_whose_request_hangs(exported):
    with (
        serving(exported, start=("-c", HANGING)) as (process, client),
        socket.create_connection(("127.0.0.1", client.base_url.port)) as line,
    ):
        line.sendall(b'POST /rank HTTP/1.1\r\nHost: x\r\nContent-Length: 12\r\n\r\n{"items":[]}')
        client.get("/health")
        process.terminate()
        assert process.wait(20) == 0


FORKING = """
import os, sys
from fastapi.testclient import TestClient
import slaterank as sr
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
model, app = sr.load(sys.argv[1]), create_app(Settings(sys.argv[1], threads=2))
if not os.fork():
    status = TestClient(app).post("/rank", json={"items": [{"item": 1}]}).status_code
    print(len(model.rank(sys.argv[2])), status, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("kind", ["folder", "exported"])
def test_a_loaded_model_works_after_a_fork(request, tmp_path, kind):
    (log := tiny.log(50)).write_parquet(tmp_path / "log.parquet")
    threaded = os.environ | {"OMP_NUM_THREADS": "2", "POLARS_MAX_THREADS": "2"}
    done = tiny.python("-c", FORKING, request.getfixturevalue(kind), tmp_path / "log.parquet", env=threaded)
    assert done.stdout.split() == [str(len(log)), "200"], done.stderr
