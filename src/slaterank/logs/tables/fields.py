"""A table of items or users, as each one's current fields."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from slaterank.errors import DataError
from slaterank.io.cast import cell_column, id_column, time_column
from slaterank.io.columns import Column
from slaterank.io.discovery import format_of
from slaterank.io.formats.raw import fold
from slaterank.io.reading import is_stored, whole_files
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import key_column
from slaterank.logs.tables.roles import USERS, Table

_TIME = "@time"


class FieldReader:
    """Its frames have the id, and then `columns`. Of an id's several rows, the latest by the table's time counts.

    Columns that are not `known` are read as cells, which rules can compare.
    """

    def __init__(self, table: Table, known: Sequence[Column]) -> None:
        self._table = table
        name = table.require("user" if table.name == USERS else "item")
        self._id = key_column(name) if table.name == USERS else id_column(name, filled=True)
        present = set(map(fold, table.names))
        fields = [column for column in known if fold(column.name) != fold(name)]
        needed = [column for column in fields if fold(column.name) in present or not column.optional]
        self.columns = [replace(column, optional=column.optional or self.are_changes) for column in needed]
        named = {fold(column.name) for column in (self._id, *known)}
        self.columns += [cell_column(name) for name in table.names if fold(name) not in named]

    @property
    def are_changes(self) -> bool:
        """A JSON line names only some fields, and the readers cannot tell the others from nulls."""
        source = self._table.source
        return is_stored(source) and any(format_of(file.source) == "json" for file in whole_files(source))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Ids that come several times are settled first, so that a conflict is refused before any row is given."""
        hashes = pl.concat(frame.to_series().hash() for frame in self._frames([]))
        repeated = hashes.filter(hashes.is_duplicated()).unique().implode()
        is_repeated = pl.col(self._id.key).hash().is_in(repeated)
        if repeated.list.len().item():
            yield self._latest([frame.filter(is_repeated) for frame in self._frames(self.columns, dated=True)])
        for frame in self._frames(self.columns):
            yield frame.filter(~is_repeated)

    def _frames(self, columns: list[Column], dated: bool = False) -> Iterator[pl.DataFrame]:
        table = self._table
        times = [time_column(table.roles["time"], optional=True)] if dated and "time" in table.roles else []
        for typed in TypedReader(table.source, [self._id, *columns, *times], table.naming.csv):
            frame = pl.DataFrame([typed[key] for key in dict.fromkeys(column.key for column in (self._id, *columns))])
            if dated:
                frame = frame.with_columns((typed[times[0].key] if times else pl.lit(None, pl.Float64)).alias(_TIME))
            yield frame.drop_nulls(self._id.key)

    def _latest(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        key = self._id.key
        rows = pl.concat(frames, how="vertical_relaxed").sort(_TIME, maintain_order=True)
        if self.are_changes:
            return rows.drop(_TIME).group_by(key, maintain_order=True).agg(pl.all().drop_nulls().last())
        rows = rows.filter(pl.col(_TIME).eq_missing(pl.col(_TIME).max().over(key))).drop(_TIME)
        rows = rows.unique(maintain_order=True)
        if len(conflicts := rows[key].filter(rows[key].is_duplicated())):
            subject = self._table.name.removesuffix("s")
            raise DataError(
                f"{self._table.origin}: {subject} '{conflicts[0]}' is listed twice with different values. Keep one row,"
                " or give each row its time in a column such as updated_at."
            )
        return rows
