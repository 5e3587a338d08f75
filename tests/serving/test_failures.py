"""A server whose surroundings fail."""

import errno
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.io.merging import GROUP_BYTES
from slaterank.io.scratch import scratch_folder
from slaterank.serving import journal, reloading
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests.serving.test_process import serving
from tests.serving.test_routes import BODY, until

pytestmark = pytest.mark.slow


def test_a_failed_reload_is_tried_again_and_names_its_cause(served, folder, monkeypatch, caplog):
    monkeypatch.setattr(reloading, "_FIRST_RETRY_SECONDS", 0)
    followed = reloading.FollowedModel(served, Settings(served))
    sr.load(folder).save(served)

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(reloading, "open_ranker", full)
        assert [followed.poll(), followed.poll()] == [None, "failed"] and "No space left" in caplog.text
    assert followed.poll() == "ok" and followed.ranker.training


def test_long_histories_are_flushed_in_little_memory(exported, tmp_path):
    client = TestClient(create_app(Settings(exported, log=tmp_path)))
    body = {"context": {"before": list(range(5_000))}, "items": [{"item": at} for at in range(500)]}
    for _ in range(2):
        client.post("/rank", json=body)
    tracemalloc.start()
    client.app.state.service.logs.journals["pages"].flush()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (file,) = tmp_path.glob("*/*")
    groups = pq.read_metadata(file)
    assert groups.num_rows == 1_000 and peak < 10 << 20 and groups.row_group(0).num_rows * 5_000 * 8 < 2 * GROUP_BYTES


def test_small_parts_are_merged(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_MERGED_PARTS", 3)
    client = TestClient(create_app(Settings(exported, log=tmp_path)))
    for _ in range(7):
        client.post("/rank", json=BODY)
        client.app.state.service.logs.journals["pages"].flush()
    assert len(list(tmp_path.glob("*/*"))) == 3 and len(pl.read_parquet(tmp_path / "*/*")) == 7 * 5


def test_a_killed_runs_temporary_folder_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with scratch_folder() as live:
        left = shutil.copytree(live.parent, f"{live.parent}-killed")
        with scratch_folder():
            assert live.exists() and not Path(left).exists()


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="It finds the workers in /proc")
def test_workers_outlive_a_cleaner_and_the_server_ends_when_none_can_start(served, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with serving(served, "--workers", "2") as (process, client):
        for folder in temporary.glob("slaterank-*"):
            shutil.rmtree(folder)
        until(lambda: client.post("/rank", json=BODY).is_success and 'status="200"' in client.get("/metrics").text)
        (served / "slaterank.json").unlink()
        for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
            if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(int(child), signal.SIGKILL)
        assert process.wait(120) == 2
