"""Collecting a source's records in bounded memory, and writing them as a log and a catalogue."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import polars as pl

from slaterank import limits
from slaterank.clock import DAY_SECONDS, FINE_UNIX_UNITS
from slaterank.errors import BadValue, DataError, shown
from slaterank.io.cells import to_id
from slaterank.io.database import open_database
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.formats.raw import series_of_objects
from slaterank.io.notation import Notation, to_number
from slaterank.io.output import write_table
from slaterank.io.storage import Place
from slaterank.logs.convert.loaded import KEY_COLUMNS, Loaded
from slaterank.logs.join import LOG_FILE
from slaterank.logs.pages import is_nobody

ITEMS_FILE = "items.parquet"
_BATCH_CELLS = 400_000
_UNIX_UNITS = (*FINE_UNIX_UNITS, (0, 1))
_LAST_SECOND = 2**33
_EVENT_TYPES = 64


class RowNumber(int):
    """The page id of a row that has none. It is unique only within its file."""


@dataclass
class Record:
    """One thing that a source says.

    A `shown` row has page_id and item_id. A `listed` row is a hit of a query, and counts as shown only if its page
    has no shown rows. A `page`, `user` or `item` describes one. An `event` has its `type`, and the keys that it knows.
    """

    what: Literal["shown", "listed", "page", "user", "item", "event"]
    values: dict[str, Any]
    where: str


def moment(value: Any, where: str) -> float | None:
    """Seconds since 1970, from a date or from Unix time in any unit."""
    try:
        number = to_number(value, Notation())
    except BadValue:
        raise DataError(f"{where}: {shown(value)} is not a time. Give Unix time or an ISO date.") from None
    if number != number:
        return None
    is_date = not isinstance(value, int | float) and not str(value).strip().replace(".", "", 1).isdigit()
    as_unix_time = next((number / unit for size, unit in _UNIX_UNITS if number >= size), -1)
    seconds = number * DAY_SECONDS if is_date else as_unix_time
    if not 0 <= seconds < _LAST_SECOND:
        raise DataError(f"{where}: {shown(value)} is not a time from 1970 to 2240. Give Unix time or an ISO date.")
    return seconds


@dataclass
class _Spooled:
    """Rows of any columns, on disk and in order. Where batches differ in a column's type, the wider one wins."""

    batches: list[ExternalSort] = field(default_factory=list)
    schemas: list[pl.Schema] = field(default_factory=list)
    held: list[dict[str, Any]] = field(default_factory=list)
    cells: int = 0
    rows: int = 0

    def add(self, values: dict[str, Any]) -> None:
        self.held.append(values)
        self.cells += len(values)
        if self.cells > _BATCH_CELLS:
            self.flush()

    def flush(self) -> None:
        if not self.held:
            return
        names = dict.fromkeys(chain.from_iterable(self.held))
        if len(names) * len(self.held) > 50 * _BATCH_CELLS or len(names) > limits.VECTOR_WIDTH:
            raise DataError(f"The rows have {len(names):,} different fields, which is too many for a table.")
        frame = pl.DataFrame({name: _series([row.get(name) for row in self.held]) for name in names})
        frame = frame.with_columns(pl.int_range(self.rows, self.rows + len(frame)).alias(KEY))
        if not self.schemas or frame.schema != self.schemas[-1]:
            self.batches.append(ExternalSort(run_bytes=1))
            self.schemas.append(frame.schema)
        self.batches[-1].add(frame)
        self.rows = self.rows + len(frame)
        self.held = []
        self.cells = 0

    def __iter__(self) -> Iterator[pl.DataFrame]:
        self.flush()
        types: dict[str, set[Any]] = {}
        for name, dtype in chain.from_iterable(schema.items() for schema in self.schemas):
            types.setdefault(name, set()).add(dtype)
        for frame in chain.from_iterable(self.batches):
            yield pl.DataFrame({name: _as(frame, name, seen_types - {pl.Null}) for name, seen_types in types.items()})


class Collector:
    def __init__(self, absent_is_zero: bool) -> None:
        self._absent_is_zero = absent_is_zero
        self._tables = {what: _Spooled() for what in ("shown", "listed", "page", "user", "item", "event")}
        self._event_types: dict[str, None] = {}

    @property
    def is_empty(self) -> bool:
        return not any(self._tables[what].rows or self._tables[what].held for what in ("shown", "listed"))

    def add_file(self, name: str, records: Iterable[Record], numbers_own_pages: bool) -> None:
        for record in records:
            page = record.values.get("page_id")
            if isinstance(page, RowNumber):
                record.values["page_id"] = f"{name}-{page}"
            values = self._with_ids(record)
            if numbers_own_pages:
                values["page_id"] = f"{name}:{values['page_id']}"
            if record.what == "event":
                self._event_types[values["type"]] = None
                if len(self._event_types) > _EVENT_TYPES:
                    raise DataError(f"{record.where}: the events are over the limit of {_EVENT_TYPES} types.")
            self._tables[record.what].add(values)

    def write(self, out: Place) -> dict[str, int]:
        with open_database() as database:
            loaded = Loaded(database, self._tables)
            counts = loaded.attribute(list(self._event_types))
            write_table(map(self._finished, loaded.log(list(self._event_types))), out / LOG_FILE)
            (out / ITEMS_FILE).unlink(missing_ok=True)
            if "item" in loaded.names:
                write_table(map(self._finished, loaded.catalogue()), out / ITEMS_FILE)
                counts["items"] = database.value(
                    f"SELECT count(DISTINCT {loaded.column('item', 'item_id')}) FROM t_item"
                )
        return counts

    def warnings(self, counts: Mapping[str, int]) -> Iterator[str]:
        for name in self._event_types:
            if counts[f"{name}_orphan"] > counts[f"{name}_joined"] + counts[f"{name}_repeated"]:
                yield (
                    f"Most events of the type '{name}' fit no shown item. Check that they use the pages' item"
                    " ids. In UBI the hits are documents' `_id`, unless the query names an `object_id_field`."
                )

    def _with_ids(self, record: Record) -> dict[str, Any]:
        values = {name: value for name, value in record.values.items() if name != KEY}
        required = {"shown": ("page_id", "item_id"), "listed": ("page_id", "item_id"), "event": ("type",)}
        ids = [*KEY_COLUMNS.values(), "type"] if record.what == "event" else KEY_COLUMNS.values()
        for name in values.keys() & ids:
            try:
                values[name] = to_id(values[name])
            except BadValue as error:
                raise DataError(f"{record.where}, {name}: {shown(values[name])} {error}.") from None
        for name in ("user_id", "page_id") if record.what == "event" else ("user_id",):
            if record.what != "user" and name in values and is_nobody(values[name]):
                values[name] = None
        for name in required.get(record.what, (f"{record.what}_id",)):
            if values.get(name) is None:
                raise DataError(f"{record.where}: its {name} is missing. Give every {record.what} record one.")
        return values

    def _finished(self, frame: pl.DataFrame) -> pl.DataFrame:
        if "time" in frame and frame["time"].dtype == pl.Float64:
            frame = frame.with_columns((frame["time"] * 1000).round().cast(pl.Int64).cast(pl.Datetime("ms")))
        return frame.with_columns(pl.col(r"^f\d+$").fill_null(0)) if self._absent_is_zero else frame


def _series(values: list[Any]) -> pl.Series:
    """Lists of texts or of numbers stay lists. A text among lists of texts is a list of one."""
    has_lists = any(isinstance(value, list) for value in values)
    if has_lists and all(isinstance(value, list | str | None) for value in values):
        lists = [[value] if isinstance(value, str) else value for value in values]
        entries = series_of_objects(list(chain.from_iterable(filter(None, lists))))
        if not any(isinstance(entry, list | dict) for cell in filter(None, lists) for entry in cell):
            flat = iter(entries.to_list())
            inner = pl.String if entries.dtype == pl.Null else entries.dtype
            return pl.Series([cell and [next(flat) for _ in cell] for cell in lists], dtype=pl.List(inner))
    return series_of_objects(values)


def _as(frame: pl.DataFrame, name: str, types: set[Any]) -> pl.Series:
    """The column in the type that all batches can share."""
    series = frame.get_column(name, default=pl.repeat(None, len(frame), eager=True))
    if len(types) <= 1:
        return series.cast(next(iter(types), pl.Null))
    scalars = {dtype.inner if isinstance(dtype, pl.List) else dtype for dtype in types}
    inner = pl.Float64 if scalars <= {pl.Int64(), pl.Float64()} else pl.String
    if not any(isinstance(dtype, pl.List) for dtype in types):
        return series.cast(inner)
    cells = [cell if isinstance(cell, list | None) else [cell] for cell in series.to_list()]
    return pl.Series(cells, strict=False).cast(pl.List(inner))
