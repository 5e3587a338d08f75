"""A very large day, made small: shards of a few pages, from many files that each hold all ranges of hashes."""

import datetime as dt

import polars as pl
import pytest

import slaterank as sr
from slaterank.preparation import regroup, runs
from tests import tiny
from tests.preparation.test_prepare import shards

pytestmark = pytest.mark.slow
FILES = 12


@pytest.fixture
def config(tmp_path, monkeypatch):
    """With no position, a page's order is that of its rows, which lie in many files. Some pages span midnight."""
    monkeypatch.setattr(regroup, "MOST_SHARD_ROWS", 60)
    is_late = (pl.col("page").rank("dense") % 40 == 0) & (pl.col("position") > 2)
    log = tiny.log(400).with_columns(time=dt.datetime(2026, 1, 1, 23) + pl.duration(hours=2 * is_late.cast(pl.Int32)))
    log = log.sort("time", "position", maintain_order=True)
    (tmp_path / "parts").mkdir()
    for at, part in enumerate(log.iter_slices(len(log) // FILES + 1)):
        part.write_parquet(tmp_path / f"parts/{at:02}.parquet")
    return sr.Config.load(tiny.project(tmp_path), ["data.train=parts", "columns.time=time", "columns.position=null"])


def rows_read(config, out, monkeypatch):
    sizes = []
    within = runs._within
    with monkeypatch.context() as patch:
        patch.setattr(runs, "_within", lambda batch, hashes: sizes.append(len(batch)) or within(batch, hashes))
        sr.prepare(config, out)
    return sum(sizes)


@pytest.mark.parametrize("batches_per_merge", [64, 3])
def test_merging_gives_the_same_shards_from_far_fewer_reads(config, tmp_path, monkeypatch, batches_per_merge):
    monkeypatch.setattr(runs, "_BATCHES_PER_MERGE", batches_per_merge)  # with 3, it takes several passes
    with_merging = rows_read(config, tmp_path / "merged", monkeypatch)
    assert rows_read(config, tmp_path / "merged", monkeypatch) == 0
    monkeypatch.setattr(runs, "_MOST_READS", 10**6)
    assert rows_read(config, tmp_path / "direct", monkeypatch) > 3 * with_merging
    assert shards(tmp_path / "merged") == shards(tmp_path / "direct")
