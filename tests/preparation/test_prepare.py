import os
import threading

import polars as pl
import pytest
from distributed import LocalCluster
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.preparation import sources
from tests import tiny
from tests.serving.test_routes import until

LOG = tiny.log(600, days=12)
DAYS = LOG.with_columns(day=pl.col("time").dt.day()).partition_by("day", include_key=False)


def daily_project(folder, days=DAYS):
    (folder / "days").mkdir(exist_ok=True)
    for at, day in enumerate(days):
        if not (file := folder / f"days/{at:02}.parquet").exists():
            day.write_parquet(file)
    return sr.Config.load(
        tiny.project(folder) if not (folder / "config.yaml").exists() else folder / "config.yaml",
        ["data.train=days", "columns.time=time"],
    )


def shards(folder):
    found = sorted(file.read_bytes() for file in (folder / "shards").glob("*.arrow"))
    assert found
    return found


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as own:
        yield own


@pytest.mark.slow
def test_one_worker_two_and_a_cluster_that_loses_a_worker_give_the_same_shards(cluster, tmp_path):
    config = daily_project(tmp_path)
    victim = cluster.workers[0].pid

    def kill_half_way():
        until(lambda: len(list(tmp_path.glob("dask/parsed/*.json"))) > 3)
        os.kill(victim, 9)

    sr.prepare(config, tmp_path / "one")
    sr.prepare(config, tmp_path / "two", workers=2)
    (killer := threading.Thread(target=kill_half_way)).start()
    sr.prepare(config, tmp_path / "dask", cluster=cluster.scheduler_address)
    killer.join()
    assert cluster.workers[0].pid != victim
    assert shards(tmp_path / "one") == shards(tmp_path / "two") == shards(tmp_path / "dask")


@pytest.mark.slow
def test_scoring_gives_the_same_on_workers_and_on_a_cluster(cluster, exported):
    model = sr.load(exported)
    log = tiny.log(100, seed=1)
    assert_frame_equal(model.rank(log, 3, workers=2), model.rank(log, 3))
    assert_frame_equal(model.predict(log, cluster=cluster.scheduler_address), model.predict(log))
    assert_frame_equal(sr.evaluate(model, log, cluster=cluster.scheduler_address), sr.evaluate(model, log))


def test_a_new_day_or_a_killed_run_parses_only_what_is_new(tmp_path, monkeypatch):
    parsed = []
    parse = sources.parse_split

    def counted(job, task):
        parsed.append(task)
        if len(parsed) == 6:
            raise KeyboardInterrupt
        return parse(job, task)

    monkeypatch.setattr(sources, "parse_split", counted)
    with pytest.raises(KeyboardInterrupt):
        sr.prepare(daily_project(tmp_path, DAYS[:-1]), tmp_path / "grown")
    sr.prepare(daily_project(tmp_path, DAYS[:-1]), tmp_path / "grown")
    sr.prepare(config := daily_project(tmp_path), tmp_path / "grown")
    assert len(parsed) == len(DAYS) + 1
    sr.prepare(config, tmp_path / "fresh")
    assert shards(tmp_path / "grown") == shards(tmp_path / "fresh")


def test_training_from_a_prepared_folder_equals_training_without_and_a_misfit_is_named(cli, tmp_path):
    config = tiny.project(tmp_path)
    out = tmp_path / "prepared"
    assert cli("prepare", config, "--out", out, "--workers", 1)[0] == 0
    assert sr.train(config, prepared=out).predict(LOG[:50]).equals(sr.train(config).predict(LOG[:50]))
    train = ("train", config, "--prepared", out, "--out", tmp_path / "model")
    assert cli(*train, "--set", "train.seed=1", "--set", "model.width=8")[0] == 0
    assert "at 'age'" in cli(*train, "--set", "groups.user.age=category")[2]
    LOG.write_parquet(tmp_path / "log.parquet")
    assert "log.parquet of data.train has changed" in cli(*train)[2]
    (out / "prepared.json").write_text('{"format": 99}')
    assert "format version 99" in cli(*train)[2]
    assert "not a prepared folder" in cli("prepare", config, "--out", tmp_path)[2]
