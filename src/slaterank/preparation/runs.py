"""Sorted runs: files of rows by day and page hash, in batches that a later task picks by their range of hashes.

A task reads every batch that overlaps its range. On a very large day the shards' ranges are far narrower than the
batches', so each row would be read by many tasks. Such a day's runs are first merged, as in an external sort.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import BaseModel

from slaterank.io.atomic import replacing
from slaterank.io.string_views import batch_of
from slaterank.logs.pages import HASH, ROW
from slaterank.preparation.workspace import Workspace, key_of
from slaterank.workers import Workers

DAY = "@day"
_HASH_RANGE = 2**62
_ROW_BITS = 40  # a row's place in the input is its file's number, then its row in the file
_MOST_READS = 4  # of a row by the shards' tasks. A pass of merging costs about as much as the three extra ones
_BATCHES_PER_MERGE = 64  # so a pass makes the batches' ranges about so many times narrower

Batches = list[tuple[str, list[int]]]  # each file's key and some of its batches, in the log's order
HashRange = tuple[int, int]
Contents = list[tuple[int, int, int, int]]  # of a file, per batch: day, lowest hash, highest hash, rows


class _Merged(BaseModel):
    key: str
    batches: Contents


class _Batch(NamedTuple):
    order: int  # of its file in the log
    key: str
    at: int  # in its file
    low: int
    high: int
    rows: int


@dataclass
class _MergeTask:
    key: str
    hashes: HashRange
    batches: Batches


def hash_ranges(pieces: int) -> list[HashRange]:
    return list(pairwise(_HASH_RANGE * at // pieces for at in range(pieces + 1)))


def write_runs(workspace: Workspace, key: str, runs: Iterable[pl.DataFrame], batch_rows: int) -> Contents:
    """Each run is sorted by day and hash."""
    contents: Contents = []
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    writer = None
    with replacing(workspace.file("parsed", key, "arrow")) as path, path.open("wb") as opened:
        for run in runs:
            for start, stop in _batch_bounds(run[DAY].to_numpy(), batch_rows):
                batch = batch_of(run.slice(start, stop - start))
                writer = writer or pa.ipc.new_file(opened, batch.schema, options=options)
                writer.write_batch(batch)
                contents.append((run[DAY][start], run[HASH][start], run[HASH][stop - 1], stop - start))
        if writer:
            writer.close()
    return contents


def read_batches(workspace: Workspace, batches: Batches, hashes: HashRange) -> pl.DataFrame:
    """Their rows within `hashes`, numbered in the log's order."""
    frames = []
    for number, (key, chosen) in enumerate(batches):
        with workspace.file("parsed", key, "arrow").open("rb") as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            table = pa.concat_tables(_within(reader.get_batch(at), hashes) for at in chosen)
        frames.append(pl.DataFrame(table).with_columns(pl.col(ROW) + (number << _ROW_BITS)))
    return pl.concat(frames, rechunk=True) if frames else pl.DataFrame()


class RunIndex:
    """Which batches hold each day's rows."""

    def __init__(self, workspace: Workspace, files: Iterable[tuple[str, Contents]]) -> None:
        self._workspace = workspace
        of_day: dict[int, list[_Batch]] = defaultdict(list)
        for order, (key, contents) in enumerate(files):
            for at, (day, low, high, rows) in enumerate(contents):
                of_day[day].append(_Batch(order, key, at, low, high, rows))
        self._of_day = {day: _DayIndex(batches) for day, batches in of_day.items()}

    def overlapping(self, days: Iterable[int], hashes: HashRange) -> Batches:
        return _by_file(batch for day in days for batch in self._of_day[day].overlapping(hashes))

    def narrow(self, day: int, shards: int, task_rows: int, workers: Workers) -> None:
        """Merge the day's runs until its `shards` can be read without much waste. A task holds about `task_rows`."""
        while 1 + (shards - 1) * self._of_day[day].mean_width > _MOST_READS:
            groups = list(self._of_day[day].merge_groups(task_rows))
            tasks = []
            for hashes, group in groups:
                batches = _by_file(group)
                tasks.append(_MergeTask(key_of("merged", hashes, batches), hashes, batches))
            files = self._workspace.run("parsed", _merge, _Merged, self._workspace, tasks, workers)
            merged = [
                _Batch(group[0].order, file.key, at, low, high, rows)
                for (_, group), file in zip(groups, files, strict=True)
                for at, (_, low, high, rows) in enumerate(file.batches)
            ]
            self._of_day[day] = _DayIndex(sorted(merged, key=lambda batch: batch.order))


class _DayIndex:
    def __init__(self, batches: list[_Batch]) -> None:
        self._batches = batches
        self._lows, self._highs, rows = np.array([(batch.low, batch.high, batch.rows) for batch in batches]).T
        self.mean_width = float(np.average((self._highs - self._lows) / _HASH_RANGE, weights=rows))

    def overlapping(self, hashes: HashRange) -> list[_Batch]:
        return [self._batches[at] for at in np.flatnonzero((self._lows < hashes[1]) & (self._highs >= hashes[0]))]

    def merge_groups(self, task_rows: int) -> Iterator[tuple[HashRange, list[_Batch]]]:
        """Ranges as wide as the batches', each with consecutive batches that have about `task_rows` within it."""
        for start, stop in hash_ranges(int(1 / self.mean_width)):
            group = []
            rows = 0.0
            for batch in self.overlapping((start, stop)):
                share = (min(batch.high + 1, stop) - max(batch.low, start)) / (batch.high + 1 - batch.low)
                group.append(batch)
                rows += batch.rows * share
                if rows >= task_rows:
                    yield (start, stop), group
                    group = []
                    rows = 0.0
            if group:
                yield (start, stop), group


def _merge(workspace: Workspace, task: _MergeTask) -> _Merged:
    run = read_batches(workspace, task.batches, task.hashes)
    run = run.with_columns(pl.col(ROW).rank("ordinal").cast(pl.Int64)).sort(HASH, ROW)
    contents = write_runs(workspace, task.key, [run] if len(run) else [], -(-len(run) // _BATCHES_PER_MERGE))
    return workspace.finish("parsed", task.key, _Merged(key=task.key, batches=contents))


def _by_file(batches: Iterable[_Batch]) -> Batches:
    in_order = sorted(batches, key=lambda batch: batch.order)
    return [(key, [batch.at for batch in of_key]) for key, of_key in groupby(in_order, lambda batch: batch.key)]


def _within(batch: pa.RecordBatch, hashes: HashRange) -> pa.Table:
    """Copied, so that the rest of the batch can be freed."""
    start, stop = batch[HASH].to_numpy().searchsorted(hashes)
    return pa.table(batch if stop - start == len(batch) else batch_of(pl.DataFrame(batch)[np.arange(start, stop)]))


def _batch_bounds(days: np.ndarray, batch_rows: int) -> Iterator[tuple[int, int]]:
    day_starts = [0, *(np.flatnonzero(np.diff(days)) + 1).tolist()]
    for first, end in zip(day_starts, [*day_starts[1:], len(days)], strict=True):
        yield from ((start, min(start + batch_rows, end)) for start in range(first, end, batch_rows))
