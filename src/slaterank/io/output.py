"""Writing results: whole or not at all, and safe to open in a spreadsheet."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from slaterank.errors import ConfigError

_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
_FORMULA = r"^[=@\t\r]|^[+-].*[^\d.eE+-]"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_table(frames: Iterable[pl.DataFrame], path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{path}: the output's name must end in one of {', '.join(_SUFFIXES)}.")
    with replacing(path) as partial, partial.open("wb") as file:
        writer = None
        for frame in frames:
            if suffix == ".parquet":
                table = frame.to_arrow()
                writer = writer or pq.ParquetWriter(file, table.schema, compression="zstd")
                writer.write_table(table)
            elif suffix in (".csv", ".tsv"):
                text = _as_text(frame).write_csv(separator=",\t"[suffix == ".tsv"], include_header=not file.tell())
                file.write(text.encode())
            else:
                file.write(frame.write_ndjson().encode())
        if writer:
            writer.close()


def _as_text(frame: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""

    def defuse(texts: pl.Series) -> pl.Series:
        return ("'" + texts).zip_with(texts.str.contains(_FORMULA).fill_null(False), texts)

    names = defuse(pl.Series(frame.columns))
    columns = [defuse(series.alias("")) if series.dtype == pl.String else series for series in frame]
    return pl.DataFrame([series.alias(name) for name, series in zip(names, columns, strict=True)])
