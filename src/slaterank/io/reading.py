"""Any source as batches of untyped columns."""

import csv
import shutil
import uuid
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from slaterank.errors import DataError
from slaterank.io.discovery import SMALL_PART, find_files, format_of
from slaterank.io.formats.delimited import read_delimited
from slaterank.io.formats.in_memory import TABLE, PostedRows, read_table
from slaterank.io.formats.json_lines import read_json_lines
from slaterank.io.formats.parquet import read_parquet
from slaterank.io.formats.raw import IsHeader, RawBatch, Wanted
from slaterank.io.objects import SMALL_BYTES, ObjectPath
from slaterank.io.scratch import scratch_folder
from slaterank.io.storage import Place
from slaterank.io.table_logs import Partitions

Source = Any  # a file, folder, glob or URL, a Polars, pandas or Arrow table, or `Fetched` files
_FETCHING_THREADS = 16
_LISTINGS = 3  # that are tried, while a server merges its log's parts


@dataclass(frozen=True, eq=False)
class Split:
    """What one task reads: a file, some row groups of a Parquet file, or a table in memory."""

    source: Source
    row_groups: Sequence[int] | None = None
    partitions: Partitions = field(default_factory=dict)


@dataclass
class Fetched:
    """A source's files as they were at one moment, to be read several times."""

    origin: str
    splits: list[Split]


def is_stored(source: Source) -> bool:
    return isinstance(source, str | Place)


def describe(source: Source) -> str:
    if isinstance(source, Fetched | PostedRows):
        return source.origin
    return str(source) if is_stored(source) else TABLE


def whole_files(source: Source) -> list[Split]:
    if isinstance(source, Fetched):
        return source.splits
    if not is_stored(source):
        return [Split(source)]
    return [Split(file.place, partitions=file.partitions) for file in find_files(source)]


@contextmanager
def fetched(source: Source) -> Iterator[Source]:
    """Small objects are downloaded once, in parallel. A served log's small parts are copied, since they soon vanish."""
    if not is_stored(source) and not isinstance(source, Fetched):
        yield source
        return
    with scratch_folder() as folder, ThreadPoolExecutor(_FETCHING_THREADS) as threads:
        for attempt in range(1, _LISTINGS + 1):
            try:
                splits = list(threads.map(lambda split: _copied(split, folder), whole_files(source)))
                break
            except FileNotFoundError:
                if attempt == _LISTINGS:
                    raise
        yield Fetched(describe(source), splits)


def _copied(split: Split, folder: Path) -> Split:
    file = split.source
    if isinstance(file, ObjectPath) and not file.copy and file.info().size <= SMALL_BYTES:
        copy = folder / uuid.uuid4().hex
        copy.write_bytes(file.read_bytes())
        return replace(split, source=replace(file, copy=copy))
    if isinstance(file, Path) and SMALL_PART.fullmatch(file.name):
        copy = folder.joinpath(*file.resolve().parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        return replace(split, source=shutil.copyfile(file, copy))
    return split


def read_raw(split: Split, wanted: Wanted, is_header: IsHeader) -> Iterator[RawBatch]:
    """Batches that have rows."""
    with reading(describe(split.source)):
        if not is_stored(split.source):
            yield from read_table(split.source, wanted)
            return
        partitions = split.partitions
        for batch in _read_file(split, wanted, is_header):
            for name in [name for name in partitions if name not in batch.names]:
                batch.names = [*batch.names, name]
                batch.columns[name] = pl.repeat(partitions[name], batch.rows, dtype=pl.String, eager=True).alias("")
            if batch.rows:
                yield batch


def column_names(source: Source, is_header: IsHeader, every_row: bool = False) -> list[str]:
    """Those in the first rows of each file or, since a JSON key may first come late, in `every_row`."""
    names: dict[str, None] = {}
    for split in whole_files(source):
        for batch in read_raw(split, lambda name: False, is_header):
            names |= dict.fromkeys(batch.names)
            if not (every_row and batch.sparse):
                break
    return list(names)


@contextmanager
def reading(origin: str) -> Iterator[None]:
    """Turn the libraries' errors into ours."""
    try:
        yield
    except UnicodeDecodeError:
        raise DataError(f"{origin} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None
    except (OSError, EOFError, zlib.error, csv.Error, *TABLE_ERRORS) as error:
        raise DataError(f"{origin} cannot be read; it may be empty, truncated or damaged: {error}") from None


TABLE_ERRORS = (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException, OverflowError)


def _read_file(split: Split, wanted: Wanted, is_header: IsHeader) -> Iterator[RawBatch]:
    match format_of(split.source):
        case "parquet":
            return read_parquet(split.source, wanted, split.row_groups)
        case "csv":
            return read_delimited(split.source, wanted, is_header)
        case "json":
            return read_json_lines(split.source, wanted)
    raise DataError(
        f"{split.source}: unknown format. Use Parquet, or text whose name ends in .csv, .tsv or .jsonl, and perhaps"
        " in .gz after that. Rename the file if it is such text. Its header needs plain names: item_id, and not"
        " item_id:token. `slaterank convert` reads other layouts."
    )
