"""Files and frames as batches of untyped columns."""

import csv
import glob
import gzip
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from slaterank import limits
from slaterank.errors import DataError

Source = Any  # a file, folder or glob, or a Polars, pandas or Arrow table
IsHeader = Callable[[set[str]], bool]  # judges the folded names on one line

BATCH_ROWS = 32_768
_TEXT_BATCH_CHARS = 16 << 20
_HEADER_LINES = 50
_FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}


@dataclass
class Batch:
    """Consecutive rows of one file. `columns` holds the wanted ones; `names` lists all that there are."""

    origin: str
    names: list[str]
    columns: dict[str, pl.Series]
    rows: int
    start: int = 0
    lines: Sequence[int] = ()
    sparse: bool = False  # JSON leaves out the keys of missing values, so one batch may lack a column

    def where(self, index: int) -> str:
        line = f" (line {self.lines[index]:,})" if self.lines else ""
        return f"{self.origin}, row {self.start + index + 1:,}{line}"


def fold(name: str) -> str:
    """A header, less the differences that spreadsheets introduce."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def describe(source: Source) -> str:
    return str(source) if isinstance(source, str | Path) else "the table"


def list_files(source: str | Path) -> list[Path]:
    path = Path(source)
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [
            file
            for file in path.rglob("*")
            if _format(file) and not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        ]
    else:
        base = next(parent for parent in path.absolute().parents if parent.is_dir())
        pattern = str(path.absolute().relative_to(base))
        matches = [base / match for match in glob.glob(pattern, root_dir=base, recursive=True)]
        matches = [match for match in matches if not match.name.startswith("_")]  # such as _SUCCESS
        found = [file for match in matches for file in (list_files(match) if match.is_dir() else [match])]
    if not (found := sorted({file for file in found if file.is_file()})):
        raise DataError(f"{source}: no Parquet, CSV, TSV or JSON Lines file is there. Check the path.")
    return found


def read_parts(source: Source, wanted: set[str] | None, is_header: IsHeader) -> Iterator[Iterator[Batch]]:
    """The batches of each file in turn. `wanted` holds folded names; None asks for all."""

    def keep(name: str) -> bool:
        return wanted is None or fold(name) in wanted

    if isinstance(source, str | Path):
        for path in list_files(source):
            yield _read_file(path, keep, is_header)
    else:
        yield _read_table(source, keep)


def _format(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _read_file(path: Path, keep: Callable[[str], bool], is_header: IsHeader) -> Iterator[Batch]:
    match _format(path):
        case "parquet":
            batches = _read_parquet(path, keep)
        case "csv":
            batches = _read_csv(path, keep, is_header)
        case "json":
            batches = _read_json(path, keep)
        case _:
            raise DataError(f"{path}: unknown format. Use .parquet, .csv, .tsv or .jsonl; text may end in .gz.")
    partitions = dict(part.split("=", 1) for part in path.parts[:-1] if "=" in part)
    start = 0
    try:
        for batch in batches:
            for name in partitions.keys() - batch.names:  # folders such as day=2026-01-31
                batch.names = [*batch.names, name]
                batch.columns[name] = pl.repeat(unquote(partitions[name]), batch.rows, eager=True)
            batch.start, start = start, start + batch.rows
            yield batch
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException, csv.Error) as error:
        raise DataError(f"{path} cannot be read; it may be empty, truncated or damaged: {error}") from None


def _read_parquet(path: Path, keep: Callable[[str], bool]) -> Iterator[Batch]:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = file.schema_arrow.names
        chosen = [name for name in names if keep(name)] or names[:1]
        for part in file.iter_batches(BATCH_ROWS // 4, columns=chosen, use_threads=False):
            yield Batch(str(path), names, {name: pl.Series(part.column(name)) for name in chosen}, part.num_rows)


def _read_table(table: Any, keep: Callable[[str], bool]) -> Iterator[Batch]:
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if isinstance(table, pl.DataFrame):
        names = table.columns
        columns = {
            name: table.get_column(name).alias("") for name in names if keep(name)
        }  # Polars reads "*" as a pattern
    elif isinstance(table, pa.Table | pa.RecordBatch):
        names = table.column_names
        columns = {name: pl.Series(table.column(name)) for name in names if keep(name)}
    elif hasattr(table, "iloc"):
        names = [str(name) for name in table.columns]
        columns = {name: _from_pandas(table.iloc[:, at]) for at, name in enumerate(names) if keep(name)}
    else:
        raise DataError(f"Expected a path or a Polars, pandas or Arrow table, not {type(table).__name__}.")
    for start in range(0, len(table), BATCH_ROWS):
        part = {name: column.slice(start, BATCH_ROWS) for name, column in columns.items()}
        yield Batch("the table", names, part, min(BATCH_ROWS, len(table) - start), start)


def _from_pandas(column: Any) -> pl.Series:
    try:
        return pl.Series(pa.array(column, from_pandas=True))
    except (pa.ArrowException, OverflowError):  # objects of several types
        return _from_objects([None if gone else value for value, gone in zip(column, column.isna(), strict=True)])


def _from_objects(values: list[Any]) -> pl.Series:
    """One type where the values share it, else text, which loses nothing."""
    types = set(map(type, values)) - {type(None)}
    if types == {int, float} and not any(isinstance(value, int) and abs(value) >= 2**53 for value in values):
        return pl.Series([value if value is None else float(value) for value in values])
    if types in ({float}, {bool}) or (types == {int} and all(abs(value or 0) < 2**63 for value in values)):
        return pl.Series(values)
    texts = [
        value if value is None or isinstance(value, str) else to_json(value, fallback=lambda v: v.tolist()).decode()
        for value in (None if isinstance(value, float) and value != value else value for value in values)
    ]
    return pl.Series(texts, dtype=pl.String)


def _open_text(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline="")


def _read_json(path: Path, keep: Callable[[str], bool]) -> Iterator[Batch]:
    with _open_text(path) as file:
        line_number = 0
        while lines := file.readlines(_TEXT_BATCH_CHARS // 2):
            rows, numbers = [], []
            for line in lines:
                line_number += 1
                if not line.strip():
                    continue
                try:
                    row = from_json(line)
                    if not isinstance(row, dict):
                        raise ValueError("not an object")
                except ValueError as error:
                    raise DataError(f"{path}, line {line_number:,}: {error}. Write one JSON object per line.") from None
                rows.append(row)
                numbers.append(line_number)
            names = list(dict.fromkeys(chain.from_iterable(rows)))
            columns = {name: _from_objects([row.get(name) for row in rows]) for name in names if keep(name)}
            yield Batch(str(path), names, columns, len(rows), lines=numbers, sparse=True)


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """The first line and separator that show the known columns; else the widest, for the error to quote."""
    tried = [
        (at, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for at, line in enumerate(lines)
        for separator in ",;\t|"
    ]
    for at, separator, cells in tried:
        if is_header({fold(cell) for cell in cells}):
            return at, separator
    return max(tried, key=lambda attempt: sum(cell[:1].isalpha() for cell in attempt[2]))[:2]


def _holds_rows(cell: str, separator: str, columns: int) -> bool:
    breaks = cell.rstrip().count("\n")
    return columns > 2 and breaks > 0 and cell.count(separator) == breaks * (columns - 1)


def _read_csv(path: Path, keep: Callable[[str], bool], is_header: IsHeader) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.CSV_CELL_BYTES))
    with _open_text(path) as file:
        if not (head := list(islice(file, _HEADER_LINES))):
            return
        skipped, separator = _find_header(head, is_header)
        reader = csv.reader(chain(head[skipped:], file), delimiter=separator, skipinitialspace=True)
        header = next(reader)
        names = [cell.strip() for cell in header]
        while names and not names[-1]:
            names.pop()
        chosen = [(at, name) for at, name in enumerate(names) if name and keep(name)]
        if twice := [name for _, name in chosen if names.count(name) > 1]:
            raise DataError(f"{path} has two columns named '{twice[0]}'. Rename one, or add a header.")
        rows: list[list[str]] = []
        lines: list[int] = []
        size, line = 0, skipped + 1

        def flush() -> Batch:
            columns = {
                name: pl.Series([row[at] for row in rows], dtype=pl.String).str.strip_chars() for at, name in chosen
            }
            return Batch(str(path), names, columns, len(rows), lines=lines)

        for row in reader:
            first, line = line + 1, skipped + reader.line_num
            if not (text := "".join(row).strip()) or row == header:
                continue
            if len(row) < len(names) or "".join(row[len(names) :]).strip():
                raise DataError(
                    f"{path}, line {first:,}: {len(row)} cells under a header of {len(names)}."
                    f" Quote cells that hold {separator!r}, and give every row all its cells."
                )
            if line > first and any(_holds_rows(cell, separator, len(names)) for cell in row):
                raise DataError(f"{path}, line {first:,}: a quote is opened and swallows the next rows. Close it.")
            rows.append(row)
            lines.append(first)
            if (size := size + len(text)) > _TEXT_BATCH_CHARS or len(rows) == BATCH_ROWS:
                yield flush()
                rows, lines, size = [], [], 0
        if rows and fold(rows[-1][0]) in ("total", "totals", "grand_total", "sum", "合计", "总计"):
            raise DataError(f"{path}, line {lines[-1]:,}: this row holds a spreadsheet's totals. Remove it.")
        yield flush()
