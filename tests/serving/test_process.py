import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests import tiny
from tests.serving.test_routes import BODY, until


@contextmanager
def serving(folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, headers={"Connection": "close"})

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with subprocess.Popen([sys.executable, "-m", "slaterank", "serve", folder, "--port", str(port), *flags]) as process:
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
