"""Stage 1: each split of the log as typed rows, in small batches that are sorted by day and page."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic import BaseModel

from slaterank.config import Config
from slaterank.io.atomic import replacing
from slaterank.io.columns import Column
from slaterank.io.discovery import find_files, format_of, names_within
from slaterank.io.formats.parquet import row_group_sizes
from slaterank.io.objects import SMALL_BYTES, ObjectPath
from slaterank.io.reading import Source, Split, describe, is_stored, reading
from slaterank.io.storage import Place, size_and_time
from slaterank.io.typed import TypedReader, vector_width
from slaterank.logs.pages import HASH, ROW, check_page_sizes, stable_hash
from slaterank.logs.roles import page_column, time_columns
from slaterank.preparation.runs import DAY, Contents, write_runs
from slaterank.preparation.workspace import Workspace, key_of

SPLIT_ROWS = 500_000  # of a Parquet file, that one task reads
_RUN_BYTES = 8 << 20  # that are sorted at once
_BATCH_ROWS = 4_096  # the least that a later task reads of a split
_INDEX_ROW_GROUP = 16_384


class InputFile(BaseModel):
    """Named within its source, so that a log may move together with its prepared folder."""

    name: str
    size: int
    written: int

    @classmethod
    def of(cls, file: Place, name: str) -> "InputFile":
        size, written = size_and_time(file)
        return cls(name=name, size=size, written=written // 10**6)


class Parsed(BaseModel):
    key: str
    origin: str
    names: list[str] = []  # of all the file's columns
    with_values: list[str] = []  # keys of the columns that are not null throughout
    vector_widths: dict[str, int] = {}
    batches: Contents = []
    pages: int = 0


@dataclass
class ParseJob:
    workspace: Workspace
    config: Config
    source: Source
    columns: list[Column]


@dataclass
class ParseTask:
    key: str
    split: Split


def input_files(source: Source) -> list[InputFile]:
    files = find_files(source) if is_stored(source) else []
    return [InputFile.of(file.place, name) for file, name in zip(files, names_within(files), strict=True)]


def parse_tasks(job: ParseJob, role: str) -> list[ParseTask]:
    config = job.config
    columns = [(column.key, column.optional, column.filled, column.size) for column in job.columns]
    reading_options = (columns, config.data.csv, config.columns.page)
    if not is_stored(job.source):
        return [ParseTask(key_of(role, reading_options), Split(job.source))]
    files = find_files(job.source)
    return [
        ParseTask(key_of(InputFile.of(file, name), groups, reading_options), Split(file, groups, partitions))
        for (file, partitions), name in zip(files, names_within(files), strict=True)
        for groups in _row_group_ranges(file)
    ]


def parse_split(job: ParseJob, task: ParseTask) -> Parsed:
    reader = TypedReader(job.source, job.columns, job.config.data.csv)
    result = Parsed(key=task.key, origin=describe(task.split.source))
    indexes = []

    def noted_runs() -> Iterator[pl.DataFrame]:
        for run in _sorted_runs(reader.read(task.split), job.config, result.origin):
            _note_columns(run, result)
            indexes.append(run.group_by(HASH, DAY, maintain_order=True).len("rows"))
            yield run

    result.batches = write_runs(job.workspace, task.key, noted_runs(), _BATCH_ROWS)
    if indexes:
        with replacing(job.workspace.file("parsed", task.key, "parquet")) as path, path.open("wb") as file:
            pl.concat(indexes).sort(HASH).write_parquet(file, row_group_size=_INDEX_ROW_GROUP, compression="lz4")
    result.names = list(reader.names)
    result.pages = sum(map(len, indexes))
    return job.workspace.finish("parsed", task.key, result)


def _row_group_ranges(file: Place) -> list[list[int] | None]:
    with reading(str(file)):
        if isinstance(file, ObjectPath) and file.info().size <= SMALL_BYTES:  # asking would cost as much as reading it
            return [None]
        sizes = np.array(row_group_sizes(file) if format_of(file) == "parquet" else [], int)
    if sizes.sum() <= SPLIT_ROWS:
        return [None]
    split_of_group = (sizes.cumsum() - sizes) // SPLIT_ROWS
    return [np.flatnonzero(split_of_group == split).tolist() for split in np.unique(split_of_group)]


def _sorted_runs(frames: Iterable[pl.DataFrame], config: Config, origin: str) -> Iterator[pl.DataFrame]:
    held: list[pl.DataFrame] = []
    held_bytes = 0.0
    rows = 0
    for frame in frames:
        ids = frame[page_column(config).key]
        check_page_sizes(ids, config, origin)
        numbers = pl.int_range(rows, rows + len(frame), eager=True).alias(ROW)
        held.append(frame.with_columns(pl.Series(HASH, stable_hash(ids)), numbers))
        held_bytes = held_bytes + frame.estimated_size()
        rows = rows + len(frame)
        if held_bytes > _RUN_BYTES:
            yield _sorted_run(held, config)
            held = []
            held_bytes = 0
    if held:
        yield _sorted_run(held, config)


def _sorted_run(frames: list[pl.DataFrame], config: Config) -> pl.DataFrame:
    """The day is the row's own. `regroup` reunites a page whose rows fall on different days."""
    run = pl.concat(frames, rechunk=True)
    days = np.zeros(len(run), np.int32)
    for column in time_columns(config):
        days = np.floor(run[column.key].to_numpy()).astype(np.int32)
    return run.with_columns(pl.Series(DAY, days))[np.lexsort((run[HASH].to_numpy(), days))]


def _note_columns(run: pl.DataFrame, result: Parsed) -> None:
    for series in run:
        if series.null_count() < len(series) and series.name not in result.with_values:
            result.with_values.append(series.name)
            if series.name.startswith("vector:"):
                result.vector_widths[series.name] = vector_width(series)
