"""Real servers on loopback, as fixtures: S3 and Redis."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
import redis
from moto.server import DomainDispatcherApplication, ThreadedMotoServer

from tests.serving.test_routes import until

PASSWORD = "s3cret-word"


class RedisServer:
    """A real one, on loopback. It keeps what it has acknowledged when it is killed."""

    def __init__(self, folder):
        self._program = shutil.which("redis-server") or shutil.which(
            Path(__file__).parents[1] / ".tools/bin/redis-server"
        )
        if not self._program:
            pytest.skip("There is no redis-server here, so the Redis store is not tested.")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._folder = folder
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.start()

    def start(self):
        def answers():
            with suppress(redis.RedisError), redis.Redis.from_url(self.url) as client:
                return client.ping()

        flags = f"--bind 127.0.0.1 --port {self.port} --appendonly yes --requirepass {PASSWORD}".split()
        self.process = subprocess.Popen([self._program, *flags], cwd=self._folder, stdout=subprocess.DEVNULL)
        until(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    return request.getfixturevalue("redis_server").url if request.param == "redis" else str(tmp_path / "store.db")


@pytest.fixture
def requests(monkeypatch):
    """The method and the path of each that the server gets."""
    seen = []
    call = DomainDispatcherApplication.__call__

    def noting(app, environ, start):
        seen.append((environ["REQUEST_METHOD"], f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"))
        if "refused" in seen[-1][1] and "partNumber=2" in seen[-1][1]:
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            start("403 Forbidden", [])
            return []
        return call(app, environ, start)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", noting)
    return seen


@pytest.fixture
def bucket(monkeypatch, requests):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "REGION": "us-east-1"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    name = f"shop-{server.get_host_and_port()[1]}"
    s3().create_bucket(Bucket=name)
    yield f"s3://{name}"
    server.stop()


def s3():
    return boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], region_name="us-east-1")
