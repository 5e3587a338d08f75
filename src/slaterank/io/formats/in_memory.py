"""Polars, pandas and Arrow tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from slaterank.errors import DataError
from slaterank.io.formats import raw
from slaterank.io.formats.arrow_types import series_of_arrow
from slaterank.io.formats.raw import RawBatch, Wanted, series_of_objects

TABLE = "the table"


@dataclass
class PostedRows:
    """Some of the objects in a request's list."""

    origin: str
    rows: list[dict[str, Any]]
    places: list[int]

    def batch(self, wanted: Wanted) -> RawBatch:
        names = list({name: None for row in self.rows for name in row})
        columns = {name: series_of_objects([row.get(name) for row in self.rows]) for name in names if wanted(name)}
        return RawBatch(self.origin, names, columns, len(self.rows), sparse=True, places=self.places)


def read_table(table: Any, wanted: Wanted) -> Iterator[RawBatch]:
    if isinstance(table, PostedRows):
        yield table.batch(wanted)
        return
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    if isinstance(table, pl.DataFrame):
        names = table.columns
        columns = {name: _from_polars(table.get_column(name)) for name in names if wanted(name)}
    elif isinstance(table, pa.Table | pa.RecordBatch):
        names = table.column_names
        columns = {name: series_of_arrow(table.column(name), TABLE, name) for name in names if wanted(name)}
    elif hasattr(table, "iloc"):
        names = [str(name) for name in table.columns]
        columns = {name: _from_pandas(table.iloc[:, at], name) for at, name in enumerate(names) if wanted(name)}
    else:
        raise DataError(f"Expected a path or a Polars, pandas or Arrow table, not {type(table).__name__}.")
    for start in range(0, len(table), raw.BATCH_ROWS):
        part = {name: column.slice(start, raw.BATCH_ROWS) for name, column in columns.items()}
        yield RawBatch(TABLE, names, part, min(raw.BATCH_ROWS, len(table) - start), start)


def _from_polars(series: pl.Series) -> pl.Series:
    dtype = series.dtype.inner if isinstance(series.dtype, pl.List) else series.dtype
    if dtype in (pl.Decimal, pl.Binary, pl.Struct, pl.Categorical, pl.Enum):
        return series_of_arrow(series.rechunk().to_arrow(), TABLE, series.name)
    return series.alias("")  # Polars would read a name such as "*" as a pattern


def _from_pandas(column: Any, name: str) -> pl.Series:
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # objects of several types
        return series_of_objects([None if gone else value for value, gone in zip(column, column.isna(), strict=True)])
    return series_of_arrow(array, TABLE, name)
