import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import redis

from tests.serving.test_routes import until

PASSWORD = "s3cret-word"


class RedisServer:
    """A real one, on loopback. It keeps what it has acknowledged when it is killed."""

    def __init__(self, folder):
        self._program = shutil.which("redis-server") or shutil.which(
            Path(__file__).parents[2] / ".tools/bin/redis-server"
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
