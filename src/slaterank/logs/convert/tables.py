"""Collecting a source's records in bounded memory, and writing them as a log and a catalogue."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import polars as pl

from slaterank import limits
from slaterank.errors import BadValue, DataError, shown
from slaterank.io.cells import to_id
from slaterank.io.database import Database, open_database
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.formats.raw import series_of_objects
from slaterank.io.notation import DAY_SECONDS, Notation, to_number
from slaterank.io.output import write_table
from slaterank.io.storage import Place
from slaterank.logs import attribution
from slaterank.logs.join import LOG_FILE

ITEMS_FILE = "items.parquet"
_BATCH_CELLS = 400_000
_UNIX_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3), (0, 1))  # from this size on, so many per second
_LAST_SECOND = 2**33
_EVENT_TYPES = 64
_KEY_COLUMNS = {"page": "page_id", "item": "item_id", "user": "user_id"}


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
    seconds = (
        number * DAY_SECONDS if is_date else next((number / unit for size, unit in _UNIX_UNITS if number >= size), -1)
    )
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
            yield pl.DataFrame({name: _as(frame, name, own - {pl.Null}) for name, own in types.items()})


class Collector:
    def __init__(self, absent_is_zero: bool, prefixes_pages: bool) -> None:
        self._absent_is_zero = absent_is_zero
        self._prefixes_pages = prefixes_pages
        self._tables = {what: _Spooled() for what in ("shown", "listed", "page", "user", "item", "event")}
        self._event_types: dict[str, None] = {}

    @property
    def is_empty(self) -> bool:
        return not any(self._tables[what].rows or self._tables[what].held for what in ("shown", "listed"))

    def add_file(self, file: Place, records: Iterable[Record]) -> None:
        for record in records:
            values = self._with_ids(record)
            if self._prefixes_pages:  # each file numbers its queries from 1
                values["page_id"] = f"{file.name}:{values['page_id']}"
            if record.what == "event":
                self._event_types[values["type"]] = None
                if len(self._event_types) > _EVENT_TYPES:
                    raise DataError(f"{record.where}: the events are over the limit of {_EVENT_TYPES} types.")
            self._tables[record.what].add(values)

    def write(self, out: Place) -> dict[str, int]:
        with open_database() as database:
            loaded = _Loaded(database, self._tables)
            counts = loaded.attribute(list(self._event_types))
            write_table(map(self._finished, loaded.log(list(self._event_types))), out / LOG_FILE)
            (out / ITEMS_FILE).unlink(missing_ok=True)
            if "item" in loaded.names:
                write_table(map(self._finished, loaded.latest("item", "item_id")), out / ITEMS_FILE)
                counts["items"] = database.value(
                    f"SELECT count(DISTINCT {loaded.column('item', 'item_id')}) FROM t_item"
                )
        return counts

    def _with_ids(self, record: Record) -> dict[str, Any]:
        values = {name: value for name, value in record.values.items() if name != KEY}
        required = {"shown": ("page_id", "item_id"), "listed": ("page_id", "item_id"), "event": ("type",)}
        for name in {"type" * (record.what == "event"), *_KEY_COLUMNS.values()} & values.keys():
            try:
                values[name] = to_id(values[name])
            except BadValue as error:
                raise DataError(f"{record.where}, {name}: {shown(values[name])} {error}.") from None
        for name in required.get(record.what, (f"{record.what}_id",)):
            if values.get(name) is None:
                raise DataError(f"{record.where}: its {name} is missing. Give every {record.what} record one.")
        return values

    def _finished(self, frame: pl.DataFrame) -> pl.DataFrame:
        if "time" in frame and frame["time"].dtype == pl.Float64:
            frame = frame.with_columns((frame["time"] * 1000).round().cast(pl.Int64).cast(pl.Datetime("ms")))
        return frame.with_columns(pl.col(r"^f\d+$").fill_null(0)) if self._absent_is_zero else frame


class _Loaded:
    """The records in the database. Its columns are numbered, so that no user's name enters the SQL."""

    def __init__(self, database: Database, tables: dict[str, _Spooled]) -> None:
        self._database = database
        self.names = dict[str, list[str]]()
        for what, table in tables.items():
            database.load(f"t_{what}", (self._numbered(what, frame) for frame in table))

    def column(self, what: str, name: str, sql_type: str = "VARCHAR") -> str:
        names = self.names.get(what, [])
        return f"t_{what}.c{names.index(name)}" if name in names else f"NULL::{sql_type}"

    def attribute(self, event_types: list[str]) -> dict[str, int]:
        database = self._database
        parts = [
            f"SELECT {self._keys(what)}, {self.column(what, KEY)} * 2 + {int(what == 'listed')} AS row,"
            f" try_cast({self.column(what, 'position')} AS DOUBLE) AS position FROM t_{what}"
            for what in ("shown", "listed")
            if what in self.names
        ]
        database.run(f"CREATE TABLE shown AS {' UNION ALL '.join(parts)}")
        database.run("DELETE FROM shown WHERE row % 2 = 1 AND page IN (SELECT page FROM shown WHERE row % 2 = 0)")
        counts = {"repeated_rows": attribution.drop_repeated_rows(database)}
        counts["rows"], counts["pages"] = database.rows("SELECT count(*), count(DISTINCT page) FROM shown")[0]
        for at, name in enumerate(event_types):
            database.run(
                f"CREATE TABLE events_{at} AS SELECT {self._keys('event')} FROM t_event WHERE"
                f" {self.column('event', 'type')} = $name",
                name=name,
            )
            counts |= {f"{name}_{what}": count for what, count in attribution.attribute(database, at, None).items()}
        return counts

    def log(self, event_types: list[str]) -> Iterator[pl.DataFrame]:
        """A row's own value wins over its page's, and that over its user's."""
        conditions = {
            "shown": f"{self.column('shown', KEY)} * 2 = s.row",
            "listed": f"{self.column('listed', KEY)} * 2 + 1 = s.row",
            "page": f"{self.column('page', 'page_id')} = s.page",
            "user": f"{self.column('user', 'user_id')} = s.user",
        }
        sources = [what for what in conditions if what in self.names]
        joins = [
            f"LEFT JOIN {self._latest(what, f'{what}_id') if what in ('page', 'user') else f't_{what}'} ON"
            f" {conditions[what]}"
            for what in sources
        ]
        names = dict.fromkeys(name for what in sources for name in self.names[what] if name not in (KEY, *event_types))
        columns = [
            f"coalesce({', '.join(self.column(what, name) for what in sources if name in self.names[what])})"
            for name in names
        ]
        columns += [
            f"(s.row IN (SELECT row FROM joined_{at} WHERE in_time))::TINYINT" for at in range(len(event_types))
        ]
        for frame in self._database.frames(
            f"SELECT {', '.join(columns)} FROM shown s {' '.join(joins)} ORDER BY s.row"
        ):
            yield pl.DataFrame(dict(zip([*names, *event_types], frame, strict=True)))

    def latest(self, what: str, key: str) -> Iterator[pl.DataFrame]:
        for frame in self._database.frames(f"FROM {self._latest(what, key)} ORDER BY {self.column(what, KEY)}"):
            yield pl.DataFrame(dict(zip(self.names[what], frame, strict=True))).drop(KEY, "time", strict=False)

    def _latest(self, what: str, key: str) -> str:
        """Each field's last value, since an update may name only the fields that changed."""
        order = f"(coalesce(try_cast({self.column(what, 'time')} AS DOUBLE), 0), {self.column(what, KEY)})"
        columns = [f"arg_max(c{at}, {order}) AS c{at}" for at, name in enumerate(self.names[what])]
        return f"(SELECT {', '.join(columns)} FROM t_{what} GROUP BY {self.column(what, key)}) t_{what}"

    def _keys(self, what: str) -> str:
        keys = [f'{self.column(what, name)}::VARCHAR AS "{role}"' for role, name in _KEY_COLUMNS.items()]
        return f"{', '.join(keys)}, try_cast({self.column(what, 'time')} AS DOUBLE) / {DAY_SECONDS} AS time"

    def _numbered(self, what: str, frame: pl.DataFrame) -> pl.DataFrame:
        frame = pl.DataFrame([series for series in frame if series.dtype != pl.Null])
        self.names[what] = frame.columns
        return pl.DataFrame({f"c{at}": series for at, series in enumerate(frame)})


def _series(values: list[Any]) -> pl.Series:
    """Lists of texts or of numbers stay lists. A text among lists of texts is a list of one."""
    if any(isinstance(value, list) for value in values) and all(
        isinstance(value, list | str | None) for value in values
    ):
        lists = [[value] if isinstance(value, str) else value for value in values]
        entries = series_of_objects(list(chain.from_iterable(filter(None, lists))))
        if not any(isinstance(entry, list | dict) for cell in filter(None, lists) for entry in cell):
            flat = iter(entries.to_list())
            return pl.Series(
                [cell and [next(flat) for _ in cell] for cell in lists],
                dtype=pl.List(pl.String if entries.dtype == pl.Null else entries.dtype),
            )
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
