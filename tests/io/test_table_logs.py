"""Folders in which not every Parquet file counts."""

import json
import os

import deltalake
import polars as pl
import pytest

import slaterank as sr
from slaterank.io.discovery import list_files
from slaterank.io.formats import parquet
from slaterank.io.output import write_table
from slaterank.io.reading import read_raw, whole_files
from tests import tiny

LOG = tiny.log(20).drop("time")


def names_in(folder, *files):
    for name in files:
        LOG.write_parquet(folder / name)
    return [file.name for file in list_files(folder)]


def test_a_delta_tables_partitions_come_from_its_log_and_a_missing_file_is_an_error(model, tmp_path):
    deltalake.write_deltalake(tmp_path, LOG.to_arrow(), partition_by=["country"])
    commit = next((tmp_path / "_delta_log").glob("*.json"))
    for at, folder in enumerate(tmp_path.glob("country=*")):  # as with randomised prefixes
        commit.write_text(commit.read_text().replace(f"{folder.name}/", f"x{at}/"))
        folder.rename(tmp_path / f"x{at}")
    found = model.predict(tmp_path).sort("page", "item")
    assert tiny.scores(found) == pytest.approx(tiny.scores(model.predict(LOG).sort("page", "item")), abs=1e-5)
    next(tmp_path.glob("x0/*")).unlink()
    with pytest.raises(sr.SlaterankError, match=r"x0/.* is missing"):
        model.predict(tmp_path)


def test_only_what_spark_has_committed_counts(tmp_path):
    (tmp_path / "_spark_metadata").mkdir()
    (tmp_path / "_spark_metadata/0").write_text('v1\n{"path": "s3a://elsewhere/part-0.parquet", "action": "add"}')
    assert names_in(tmp_path, "part-0.parquet", "part-1.parquet") == ["part-0.parquet"]


def test_only_what_databricks_has_committed_counts(tmp_path):
    old, new, failed = (f"part-0-tid-{job}-x.parquet" for job in (1, 2, 3))
    (tmp_path / "_committed_1").write_text(json.dumps({"added": [old], "removed": []}))
    (tmp_path / "_committed_2").write_text(json.dumps({"added": [new], "removed": [old]}))
    (tmp_path / "_started_3").touch()
    assert names_in(tmp_path, old, new, failed) == [new]


def test_a_served_logs_merged_part_replaces_its_small_ones(tmp_path):
    files = ("a.part-000.parquet", "a.parquet", "b.part-000.parquet")
    assert names_in(tmp_path, *files) == list(files[1:])


def test_prepare_tells_files_of_one_name_size_and_time_apart(tmp_path):
    for day in "ab":
        (tmp_path / "logs" / day).mkdir(parents=True)
        tiny.as_text(LOG.with_columns(pl.col("page") + day)).write_csv(file := tmp_path / "logs" / day / "part.csv")
        os.utime(file, (0, 0))
    data = tiny.prepared(tmp_path / "prepared", tmp_path / "logs", valid=tiny.log(5, seed=1))
    assert data.rows == 2 * len(LOG)


def test_long_lists_make_a_batch_shorter(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_VALUES", 10_000)
    pl.DataFrame({"history": [list(range(1_000))] * 50}).write_parquet(tmp_path / "log.parquet")
    (file,) = whole_files(tmp_path)
    assert [batch.rows for batch in read_raw(file, bool, bool)] == [10] * 5


def test_a_formula_after_a_space_stays_text(tmp_path):
    write_table([pl.DataFrame({"id": [" =1+1", "-5"]})], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == ["id", "' =1+1", "-5"]
