"""A source's records in the database, and the log and catalogue that they make."""

from collections.abc import Iterable, Iterator, Mapping

import polars as pl

from slaterank.clock import DAY_SECONDS
from slaterank.io.database import Database
from slaterank.io.external_sort import KEY
from slaterank.logs.join import attribution, retries
from slaterank.logs.join.versions import as_of, make_versions

KEY_COLUMNS = {"page": "page_id", "item": "item_id", "user": "user_id"}


class Loaded:
    """Its columns are numbered, so that no user's name enters the SQL."""

    def __init__(self, database: Database, tables: Mapping[str, Iterable[pl.DataFrame]]) -> None:
        self._database = database
        self.names: dict[str, list[str]] = {}
        for what, table in tables.items():
            database.load(f"t_{what}", (self._numbered(what, frame) for frame in table))

    def column(self, what: str, name: str) -> str:
        names = self.names.get(what, [])
        return f"t_{what}.c{names.index(name)}" if name in names else "NULL::VARCHAR"

    def attribute(self, event_types: list[str]) -> dict[str, int]:
        database = self._database
        parts = [
            f"SELECT {self._keys(what)}, {self.column(what, KEY)} * 2 + {int(what == 'listed')} AS row,"
            f" try_cast({self.column(what, 'position')} AS DOUBLE) AS position, NULL::VARCHAR AS list FROM t_{what}"
            for what in ("shown", "listed")
            if what in self.names
        ]
        database.run(f"CREATE TABLE shown AS {' UNION ALL '.join(parts)}")
        database.run("DELETE FROM shown WHERE row % 2 = 1 AND page IN (SELECT page FROM shown WHERE row % 2 = 0)")
        retries.find_shared_positions(database)
        counts = {"repeated_rows": retries.drop_repeated_rows(database)}
        attribution.list_pages(database)
        counts["rows"] = database.value("SELECT count(*) FROM shown")
        counts["pages"] = database.value("SELECT count(*) FROM pages")
        for at, name in enumerate(event_types):
            of_type = f"SELECT {self._keys('event')} FROM t_event WHERE {self.column('event', 'type')} = $name"
            database.run(f"CREATE TABLE events_{at} AS {of_type}", name=name)
            attribution.attribute(database, at, attribution.Links())
            outcomes = attribution.count_outcomes(database, at)
            outcomes["orphan"] += outcomes.pop("elsewhere")  # the source is the whole log
            counts |= {f"{name}_{what}": count for what, count in outcomes.items()}
        return counts

    def log(self, event_types: list[str]) -> Iterator[pl.DataFrame]:
        """A row's own value wins over its page's, and that over its user's and its item's at the time.

        An item's fields that never change are left to the catalogue.
        """
        joins = []
        sources: dict[str, list[str]] = {}
        for what in [what for what in ("shown", "listed", "page", "user", "item") if what in self.names]:
            names = [name for name in self.names[what] if name not in (KEY, *event_types)]
            if what in ("user", "item"):
                names = self._changing_fields(what) if what == "item" else self._fields(what)
                joins += [self._as_of(what, names)] if names else []
            elif what == "page":
                joins.append(f"LEFT JOIN {self._latest(what)} ON {self.column(what, 'page_id')} = s.page")
            else:
                joins.append(f"LEFT JOIN t_{what} ON {self.column(what, KEY)} * 2 + {int(what == 'listed')} = s.row")
            for name in names:
                sql_column = self.column(what, name)
                is_dated = what in ("user", "item")
                sources.setdefault(name, []).append(sql_column.replace("t_", "v_") if is_dated else sql_column)
        columns = {name: f"coalesce({', '.join(expressions)})" for name, expressions in sources.items()}
        for at, name in enumerate(event_types):
            columns[name] = f"(s.row IN (SELECT row FROM joined_{at} WHERE in_time))::TINYINT"
        query = f"SELECT {', '.join(columns.values())} FROM shown s {' '.join(joins)} ORDER BY s.row"
        for frame in self._database.frames(query):
            yield pl.DataFrame(dict(zip(columns, frame, strict=True)))

    def catalogue(self) -> Iterator[pl.DataFrame]:
        for frame in self._database.frames(f"FROM {self._latest('item')} ORDER BY {self.column('item', KEY)}"):
            yield pl.DataFrame(dict(zip(self.names["item"], frame, strict=True))).drop(KEY, "time", strict=False)

    def _fields(self, what: str) -> list[str]:
        return [name for name in self.names[what] if name not in (KEY, "time", KEY_COLUMNS[what])]

    def _changing_fields(self, what: str) -> list[str]:
        key = self.column(what, KEY_COLUMNS[what])
        first_page = "(SELECT min(time) FROM pages)"
        is_export = f"(SELECT min({self._days(what)}) FROM t_{what}) > (SELECT max(time) FROM pages)"

        def changes(column: str) -> bool:
            """Being set after the item's first record, and after some page, is a change too."""
            first = f"min({self._days(what)})"
            is_set_later = f"{first} FILTER ({column} IS NOT NULL) > greatest({first}, {first_page})"
            differs = f"count(DISTINCT {column}) > 1 OR ({is_set_later} AND NOT {is_export})"
            changing = f"SELECT 1 FROM t_{what} GROUP BY {key} HAVING {differs}"
            return bool(self._database.value(f"SELECT count(*) FROM ({changing})"))

        return [name for name in self._fields(what) if changes(self.column(what, name))]

    def _as_of(self, what: str, names: list[str]) -> str:
        """An item's first record also holds before its time, or the catalogue's latest values would stand in.

        So does a user's, where all the records are later than all the pages, and so bear the time of their export.
        """
        key = self.column(what, KEY_COLUMNS[what])
        time = self._days(what)
        is_export = self._database.value(f"SELECT min({time}) > (SELECT max(time) FROM pages) FROM t_{what}")
        if what == "item" or is_export:
            time = f"if({time} = min({time}) OVER (PARTITION BY {key}), NULL, {time})"
        columns = [self.column(what, name).partition(".")[2] for name in names]
        records = f"SELECT *, {key} AS key, {time} AS time, {self.column(what, KEY)} AS number FROM t_{what}"
        make_versions(self._database, f"v_{what}", records, columns, are_changes=True)
        return as_of(f"v_{what}", what)

    def _latest(self, what: str) -> str:
        """Each field's last value, since an update may name only the fields that changed."""
        order = f"(coalesce({self._days(what)}, 0), {self.column(what, KEY)})"
        columns = [f"arg_max(c{at}, {order}) AS c{at}" for at in range(len(self.names[what]))]
        return f"(SELECT {', '.join(columns)} FROM t_{what} GROUP BY {self.column(what, KEY_COLUMNS[what])}) t_{what}"

    def _keys(self, what: str) -> str:
        keys = [f'{self.column(what, name)}::VARCHAR AS "{role}"' for role, name in KEY_COLUMNS.items()]
        return f"{', '.join(keys)}, {self._days(what)} AS time"

    def _days(self, what: str) -> str:
        return f"(try_cast({self.column(what, 'time')} AS DOUBLE) / {DAY_SECONDS})"

    def _numbered(self, what: str, frame: pl.DataFrame) -> pl.DataFrame:
        frame = pl.DataFrame([series for series in frame if series.dtype != pl.Null])
        self.names[what] = frame.columns
        return pl.DataFrame({f"c{at}": series for at, series in enumerate(frame)})
