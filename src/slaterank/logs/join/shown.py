"""The pages' rows. Only their keys enter the database. The rest waits on disk, and meets its labels by row number."""

import logging
from collections import Counter
from collections.abc import Iterator

import polars as pl

from slaterank.errors import DataError
from slaterank.io.cast import id_column, id_lists, number_column, raw_column, time_column
from slaterank.io.columns import Column
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.formats.raw import find_name
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.roles import NAMES_A_PAGE_NUMBER
from slaterank.logs.guess.sample import words
from slaterank.logs.join.attribution import KEY_SCHEMA
from slaterank.logs.join.columns import Table
from slaterank.logs.join.labelled import AMOUNT, UNPRICED_ORDERS
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.pages import key_column

log = logging.getLogger(__name__)

_SCHEMA = pl.Schema({**KEY_SCHEMA, "position": pl.Float64, "page_number": pl.String})


class ShownRows:
    def __init__(self, table: Table, plan: JoinPlan) -> None:
        self._table = table
        self._plan = plan
        self._waiting = ExternalSort()
        self.counts: Counter[str] = Counter()
        if not table.names:
            raise DataError(f"{table.origin} has no rows. Give a table with a header and at least one row.")
        needed = {"page": True, "item": True, "time": plan.windows or plan.histories, "user": plan.histories}
        for role in (role for role, is_needed in needed.items() if is_needed and role not in table.roles):
            purpose = "" if role in ("page", "item") else ", which --window and --history need"
            raise DataError(
                f"{table.origin} has no {role} column under a usual name{purpose}. Name it with --column {role}=NAME."
            )

    def key_frames(self) -> Iterator[pl.DataFrame]:
        table = self._table
        keys = self._key_columns()
        kept = [raw_column(name, optional=True) for name in table.names]
        kept += [number_column(name, optional=True) for name in self._money_names()]
        for typed in TypedReader(table.source, [*keys.values(), *kept], self._plan.csv):
            first = self.counts["rows"]
            rows = pl.int_range(first, first + len(typed), eager=True)
            self._waiting.add(typed.select(*(typed[column.key] for column in dict.fromkeys(kept)), rows.alias(KEY)))
            self.counts["rows"] += len(typed)
            absent = pl.repeat(None, len(typed), eager=True)
            frame = pl.DataFrame({role: typed[keys[role].key] if role in keys else absent for role in _SCHEMA})
            yield frame.cast(_SCHEMA).with_columns(row=rows)

    def with_labels(self, labelled: Iterator[pl.DataFrame], price: str | None) -> Iterator[pl.DataFrame]:
        """`labelled` has the rows that are kept, in order."""
        pending = next(labelled)
        for rows in self._waiting:
            last = rows[KEY][-1]
            while (not len(pending) or pending[KEY][-1] < last) and (more := next(labelled, None)) is not None:
                pending = pl.concat([pending, more], how="vertical_relaxed")
            taken = int(pending[KEY].search_sorted(last, "right"))
            added = pending.head(taken)
            pending = pending.slice(taken)
            self.counts["written_rows"] += taken
            yield self._finished(rows[added[KEY] - rows[KEY][0]], added, price)

    def _key_columns(self) -> dict[str, Column]:
        roles = self._table.roles
        keys = {"page": key_column(roles["page"], filled=True), "item": id_column(roles["item"], filled=True)}
        if "user" in roles:
            keys["user"] = key_column(roles["user"])
        if "time" in roles:
            keys["time"] = time_column(roles["time"], filled=bool(self._plan.windows))
        if "position" in roles:
            keys["position"] = number_column(roles["position"], optional=True)
        for name in self._table.names:
            if NAMES_A_PAGE_NUMBER.fullmatch(words(name)) and name != roles["page"]:
                keys["page_number"] = id_column(name, optional=True)
        return keys

    def _money_names(self) -> list[str]:
        names = (self._table.roles.get("price"), *self._plan.amounts.values())
        return [name for name in names if name and find_name(name, self._table.names)]

    def _finished(self, rows: pl.DataFrame, added: pl.DataFrame, price: str | None) -> pl.DataFrame:
        """A row's own value wins over the catalogue's, and a history that was logged over one that is built."""
        plan = self._plan
        typed = {series.name: series for series in rows}
        for series in added:
            if series.name.startswith(("raw:", "number:")):
                kind, _, name = series.name.partition(":")
                key = f"{kind}:{find_name(name, self._table.names) or name}"
                typed[key] = _own_or(typed.get(key), series)
        columns = {key.removeprefix("raw:"): series for key, series in typed.items() if key.startswith("raw:")}
        for label in plan.labels:
            columns[label] = added[f"label:{label}"]
        for name in plan.histories:
            logged = id_lists(columns[name]) if name in columns else None
            columns[name] = _own_or(logged, added[f"history:{name}"])

        ordered = added[f"label:{plan.labels[-1]}"]
        prices = typed.get(f"number:{price}", pl.repeat(None, len(rows), dtype=pl.Float64, eager=True))
        prices = prices.fill_null(0).clip(0)
        if plan.amount:
            columns["gmv"] = added[AMOUNT] + prices * added[UNPRICED_ORDERS]
        elif price and "gmv" not in plan.events:
            columns["gmv"] = prices * ordered
        for name, column in plan.amounts.items():
            if f"number:{column}" in typed and f"earned_{name}" not in columns:
                columns[f"earned_{name}"] = typed[f"number:{column}"].fill_null(0) * ordered + 0.0
        return pl.DataFrame(columns)


def _own_or(own: pl.Series | None, other: pl.Series) -> pl.Series:
    if own is None or own.dtype == pl.Null:
        return other
    if own.dtype == pl.String:
        own = own.replace("", None)
    both = pl.concat([own.to_frame("cell"), other.to_frame("cell")], how="vertical_relaxed").to_series()
    return both.head(len(own)).zip_with(own.is_not_null(), both.slice(len(own)))
