"""A table of one label's events, as typed rows under our own column names."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from slaterank import limits
from slaterank.config.events import AMOUNT, Event
from slaterank.errors import DataError, nearest
from slaterank.io.cast import BadRow, id_column, id_lists, number_column, refuse, time_column
from slaterank.io.columns import Cast, Column
from slaterank.io.discovery import SERVER_PART
from slaterank.io.formats.in_memory import PostedRows
from slaterank.io.formats.raw import find_name
from slaterank.io.notation import Notation
from slaterank.io.reading import is_stored, whole_files
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.sample import words
from slaterank.logs.pages import key_column
from slaterank.logs.tables.roles import NO_COLUMN, Table
from slaterank.logs.tables.statuses import REFUND, SALE, Statuses

log = logging.getLogger(__name__)

POSTED = "posted"  # the server's digest of an event as it was sent, by which a retry is known
POSTED_AS = "posted_as"  # what the server took its status for
POSTED_STATE = "posted_state"  # its statuses as they were written
BASKET = "@basket"  # as the line of an item whose order listed several under one amount
MADE_UP_ORDER = "basket "  # starts the id of such an order, if it has none
DETAILS = {  # by their usual names
    "event_id": "(event|message|insert)_?(id|uuid)",
    "order_id": "(order|transaction|purchase|invoice|receipt|booking)_?(id|no|nr|num(ber)?|ref(erence)?|key|code|uuid)",
    "line": "((order_)?line(_item)?|order_item)_?(id|no|number)|size|variant(_id)?",
    "quantity": "(item_)?(quantity|qty)|units",
    POSTED: POSTED,
    POSTED_AS: POSTED_AS,
    POSTED_STATE: POSTED_STATE,
}
SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("page", "item", "user", "visitor", "product"), pl.String),
        **dict.fromkeys(("time", "amount", "price", "quantity"), pl.Float64),
        **dict.fromkeys(("event_id", "order_id", "line", POSTED, "status", "state"), pl.String),
        "file": pl.Int64,
        "row": pl.Int64,  # in its batch
    }
)
_NAMES_AN_AMOUNT = re.compile(r"((line|order|item|net|gross|total)_)*(amount|paid|revenue|value|(sub)?total|gmv)")
_NAMES_ORDERS = re.compile(r"order|purchas|sale|buy|bought|transaction|book|conver|checkout|paid")


class EventReader:
    """Its frames have the columns of `SCHEMA`. Where a role has a choice, each candidate is also there as `role:N`."""

    def __init__(self, table: Table, settings: Event) -> None:
        self.table = table
        self.amount = self._amount_column(settings.amount)
        self._columns = self._find_columns()
        are_orders = bool(self.amount or "order_id" in self._columns or _NAMES_ORDERS.search(words(table.name)))
        self.statuses = Statuses(table.name, table.names, settings.where, are_orders)
        for name in settings.where or () if table.names and POSTED_AS not in table.names else ():
            if not find_name(name, table.names):
                raise DataError(f"{table.origin} has no column '{name}', which events.{table.name}.where names.")

    def __iter__(self) -> Iterator[pl.DataFrame]:
        table = self.table
        if not table.names:
            yield pl.DataFrame(schema=SCHEMA)
            return
        columns = [*self._columns.values(), *self.statuses.columns]
        strict = TypedReader(table.source, columns, table.naming.csv)
        lenient_columns = [replace(column, cast=partial(_or_empty, column.cast)) for column in columns]
        lenient = TypedReader(table.source, lenient_columns, table.naming.csv)
        for number, split in enumerate(whole_files(table.source)):
            reader = lenient if is_stored(split.source) and SERVER_PART.fullmatch(split.source.name) else strict
            for typed in reader.read(split):
                frame = pl.DataFrame({name: typed[column.key] for name, column in self._columns.items()})
                frame = _with_details_merged(frame)
                meaning = self.statuses.of(typed)
                status = pl.coalesce(POSTED_AS, meaning) if POSTED_AS in frame else meaning
                state = pl.coalesce(frame.get_column(POSTED_STATE, default=None), self.statuses.as_written(typed))
                frame = frame.with_columns(status=status, state=state, file=number, row=pl.int_range(pl.len()))
                frame = self._one_item_a_row(frame)
                frame = _with_absent_candidates_filled(frame, table)
                likeliest = {role: pl.col(f"{role}:0") for role, names in table.choices.items() if len(names) > 1}
                absent = {name: None for name in SCHEMA if name not in frame and name not in likeliest}
                frame = frame.with_columns(**likeliest, **absent).cast(SCHEMA)
                pays_back = (pl.col("amount") < 0) & (pl.col("status") == SALE)
                yield frame.with_columns(status=pl.when(pays_back).then(pl.lit(REFUND)).otherwise("status"))

    def _amount_column(self, name: str | None) -> str | None:
        table = self.table
        if not name or name == NO_COLUMN or not table.names:
            return None
        if found := find_name(name, table.names):
            return found
        if name != AMOUNT:
            raise DataError(f"{table.origin} has no column '{name}' for the amount. {nearest(name, table.names)}")
        likely = [name for name in table.names if _NAMES_AN_AMOUNT.fullmatch(words(name))]
        if likely and not isinstance(table.source, PostedRows):  # the server logs it, and the config can still name it
            raise DataError(
                f"{table.origin} has no column '{AMOUNT}', but '{likely[0]}' may be what was paid. Name it in the"
                f" config as events.{table.name}.amount, or write `{NO_COLUMN}` there to go by the shown prices."
            )
        return None

    @property
    def order_id(self) -> str | None:
        return self._columns["order_id"].name if "order_id" in self._columns else None

    def _find_columns(self) -> dict[str, Column]:
        """No user's name is among the keys, so none enters the SQL."""
        found = {}
        for role, names in self.table.choices.items():
            for at, name in enumerate(names):
                is_only = len(names) == 1
                found[role if is_only else f"{role}:{at}"] = _role_column(role, name, is_only)
        if self.amount:
            found["amount"] = _bounded_column(self.amount, optional=self.amount == AMOUNT)
        free = [name for name in self.table.names if name not in (self.amount, *self.table.roles.values())]
        for detail, pattern in DETAILS.items():
            usual = [name for name in free if re.fullmatch(pattern, words(name))]
            for at, name in enumerate(dict.fromkeys([*(self.table.given(detail) or ()), *usual])):
                column = (_bounded_column if detail == "quantity" else key_column)(name, optional=True)
                found[f"{detail}/{at}" if at else detail] = column
        return found

    def _one_item_a_row(self, frame: pl.DataFrame) -> pl.DataFrame:
        for key in [key for key, dtype in frame.schema.items() if dtype == pl.List]:
            if self.amount and (frame[key].list.len() > 1).any():
                if "order_id" not in frame:  # its lines must be found again, to share the amount
                    digests = frame.drop("file", "row").hash_rows()
                    frame = frame.with_columns(order_id=pl.format(MADE_UP_ORDER + "{}", digests))
                frame = frame.with_columns(line=pl.lit(BASKET))
            frame = frame.explode(key)
        return frame


def _with_details_merged(frame: pl.DataFrame) -> pl.DataFrame:
    """One file may call `order_id` what the next calls `transaction_id`."""
    for name in [name for name in frame.columns if "/" in name]:
        frame = frame.with_columns(pl.coalesce(name.partition("/")[0], name)).drop(name)
    return frame


def _with_absent_candidates_filled(frame: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Files may name a role differently. Whichever name is chosen, a file that has only another one keeps its ids."""
    for role, names in table.choices.items():
        keys = [f"{role}:{at}" for at in range(len(names))] if len(names) > 1 else []
        if given := [key for key in keys if frame[key].null_count() < len(frame)]:
            frame = frame.with_columns(frame[given[0]].alias(key) for key in keys if key not in given)
    return frame


def _role_column(role: str, name: str, is_only: bool) -> Column:
    """A day's orders may well name no page at all, and a day's guests no user."""
    if role == "item":
        return Column("basket", name, _baskets, optional=not is_only)
    if role == "time":
        return time_column(name)
    return (number_column if role == "price" else key_column)(name, optional=True)


def _bounded_column(name: str, optional: bool) -> Column:
    plain = number_column(name, optional=optional)

    def cast(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
        numbers = plain.cast(series, column, notation)
        refuse(numbers.abs() > limits.AMOUNT, f"is over the limit of {limits.AMOUNT:g}. If unknown, leave it empty")
        return numbers

    return replace(plain, cast=cast)


def _baskets(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    """A list in a cell is a basket of items. Any other cell is one item, whatever marks it holds."""
    is_bracketed = series.dtype == pl.String and series.str.contains(r"^\[.*\]$").any()
    return id_lists(series) if is_bracketed or series.dtype == pl.List else id_column("").cast(series, column, notation)


def _or_empty(cast: Cast, series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    """Nobody can fix what a server has acknowledged, so a value of its log that cannot be read counts as empty."""
    bad_values = 0
    while True:
        try:
            typed = cast(series, column, notation)
            break
        except BadRow as bad:
            series = series.clone().scatter(bad.index, None)
            bad_values += 1
    if bad_values:
        log.warning(f"{bad_values:,} logged values of '{column.name}' cannot be read, and count as empty.")
    return typed
