"""Reading the item catalogue: one typed row per item."""

from collections.abc import Sequence
from itertools import islice

import polars as pl

from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.io.cast import ID_LIST, raw_column
from slaterank.io.columns import Column
from slaterank.io.formats.raw import fold
from slaterank.io.reading import Source, describe, read_raw, whole_files
from slaterank.io.typed import TypedReader
from slaterank.logs.roles import item_column


def read_catalogue(source: Source, config: Config, columns: Sequence[Column]) -> pl.DataFrame:
    """The item id, then those of `columns` that the source has, then its other columns, for rules and slices."""
    item = item_column(config)
    others = [raw_column(name, optional=True) for name in _other_names(source, item, columns)]
    reader = TypedReader(source, [item, *columns, *others], config.data.csv)
    frame = pl.concat(reader, how="vertical_relaxed")
    used = [column.key for column in reader.columns if column.type != "raw" and reader.has(column)]
    is_first = frame[item.key].is_first_distinct()
    if not is_first.all():
        _refuse_conflicts(frame.select(used), describe(source))
    return frame.select(*used, *(column.key for column in others)).filter(is_first)


def _other_names(source: Source, item: Column, columns: Sequence[Column]) -> list[str]:
    """Columns that the config does not name, and that hold values which a rule could compare."""
    named = {fold(column.name) for column in (item, *columns)}
    names: dict[str, None] = {}
    for split in whole_files(source):
        batches = read_raw(split, lambda name: fold(name) not in named, lambda header: fold(item.name) in header)
        for batch in islice(batches, 1):
            names |= {name: None for name, series in batch.columns.items() if _is_comparable(series.dtype)}
    return [name for name in names if fold(name) not in named]


def _is_comparable(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() or dtype == ID_LIST or (isinstance(dtype, pl.List) and dtype.inner.is_integer())


def _refuse_conflicts(frame: pl.DataFrame, origin: str) -> None:
    ids = frame.filter(frame.to_series(0).is_duplicated()).unique(maintain_order=True).to_series(0)
    if len(conflicts := ids.filter(ids.is_duplicated())):
        raise DataError(
            f"{origin}: item '{conflicts[0]}' is in the catalogue twice with different values. Keep one row."
        )
