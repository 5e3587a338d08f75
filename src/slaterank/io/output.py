"""Writing result tables: whole or not at all, and safe to open in a spreadsheet."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from slaterank.errors import ConfigError
from slaterank.io.atomic import check_writable, replacing
from slaterank.io.discovery import list_files
from slaterank.io.storage import Place, locate

_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
_FORMULA = r"^[\t\r]|^\s*[=@]|^\s*[+-].*[^\d.eE+-]"


def write_table(frames: Iterable[pl.DataFrame], place: Place) -> None:
    suffix = place.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ConfigError(f"{place}: the output's name must end in one of {', '.join(_SUFFIXES)}.")
    with replacing(place) as partial, partial.open("wb") as file, ExitStack() as closing:
        writer = None
        for frame in frames:
            if suffix == ".parquet":
                table = frame.to_arrow()
                writer = writer or closing.enter_context(pq.ParquetWriter(file, table.schema, compression="zstd"))
                writer.write_table(table)
            elif suffix in (".csv", ".tsv"):
                separator = "\t" if suffix == ".tsv" else ","
                text = _without_formulas(frame).write_csv(separator=separator, include_header=not file.tell())
                file.write(text.encode())
            else:
                file.write(frame.write_ndjson().encode())


def _without_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""

    def defuse(texts: pl.Series) -> pl.Series:
        return ("'" + texts).zip_with(texts.str.contains(_FORMULA).fill_null(False), texts)

    names = defuse(pl.Series(frame.columns))
    columns = [defuse(series.alias("")) if series.dtype == pl.String else series for series in frame]
    return pl.DataFrame([series.alias(name) for name, series in zip(names, columns, strict=True)])


def output(out: str | Path, *inputs: str | None, is_folder: bool = False) -> Place:
    """Before the work starts, refuse an output that cannot be written, or that is an input or a file of one."""
    place = locate(out)
    for source in (locate(source) for source in inputs if source and place.exists()):
        if any(_is_same(place, other) for other in [source, *([] if is_folder else list_files(source))]):
            raise ConfigError(f"{out} is also an input, and would be lost. Write to another place.")
    check_writable(place, is_folder)
    return place


def _is_same(one: Place, other: Place) -> bool:
    if isinstance(one, Path) and isinstance(other, Path):
        return other.exists() and one.samefile(other)
    return one == other
