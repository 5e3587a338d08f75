"""Reading the item catalogue: one typed row per item."""

from collections.abc import Sequence

import polars as pl

from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.io.cast import ID_LIST
from slaterank.io.columns import Column
from slaterank.io.reading import Source, describe
from slaterank.logs.roles import item_column
from slaterank.logs.tables.fields import FieldReader
from slaterank.logs.tables.roles import ITEMS, Naming, Table


def read_catalogue(source: Source, config: Config, columns: Sequence[Column]) -> pl.DataFrame:
    """The item id, then those of `columns` that the source has, then its other columns, for rules and slices."""
    table = Table(ITEMS, source, Naming(config))
    if not table.names:
        raise DataError(f"{describe(source)} has no rows. Give a table with a header and at least one row.")
    frame = pl.concat(FieldReader(table, columns), how="vertical_relaxed")
    frame = frame.rename({frame.columns[0]: item_column(config).key})
    kept = [column for column in frame if not column.name.startswith("raw:") or _is_comparable(column.dtype)]
    return pl.DataFrame(kept)


def _is_comparable(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() or dtype == ID_LIST or (isinstance(dtype, pl.List) and dtype.inner.is_integer())
