"""`join --items`: a catalogue's dated snapshots or changes, into the database."""

import logging
import re
from dataclasses import replace

import polars as pl

from slaterank.errors import DataError
from slaterank.io.cast import cell_column, id_column, number_column, time_column
from slaterank.io.database import Database
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.formats.raw import find_name
from slaterank.io.reading import Fetched, Source
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.sample import words
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.join.versions import make_versions
from slaterank.logs.pages import key_column
from slaterank.logs.tables.roles import ITEMS, Table

log = logging.getLogger(__name__)

_DATE_IN_PATH = re.compile(r"(?<!\d)(20\d\d)-?([01]\d)-?([0-3]\d)(?!\d)")
_NAMES_A_START = re.compile(r"valid|effective")
_NAMES_AN_END = re.compile(r"(valid|effective)_(to|until)")


def dated_by_path(source: Source) -> Source:
    """Snapshots such as `items-2026-03-01.csv` get their date as a column."""
    if not isinstance(source, Fetched):
        return source
    found = [_DATE_IN_PATH.findall("/".join(split.source.parts[-2:])) for split in source.splits]
    if not all(found) or len({dates[-1] for dates in found}) < 2:
        return source
    dates = [{"day": "-".join(dates[-1])} for dates in found]
    pairs = zip(source.splits, dates, strict=True)
    splits = [replace(split, partitions=date | split.partitions) for split, date in pairs]
    return replace(source, splits=splits)


def load_catalogue(database: Database, table: Table, pages: Table, plan: JoinPlan) -> dict[str, str]:
    """Make `item_versions`. Gives its columns, by their `Column.key`."""
    roles = table.roles
    table.require("item")
    if "time" in roles and "time" not in pages.roles:
        raise DataError(f"{pages.origin} has no time column, which --items needs. Name it with --column time=NAME.")
    ends = [name for name in table.names if _NAMES_AN_END.fullmatch(words(name))]
    left_out = [roles["item"], roles.get("time"), "day", *ends, *plan.labels]
    left_out += [name for role, name in pages.roles.items() if role not in ("price", "product")]
    kept = [cell_column(name) for name in table.names if name not in left_out]
    for name in (pages.roles.get("price"), roles.get("price"), *plan.amounts.values()):
        kept += [number_column(name, True)] if name and find_name(name, table.names) else []
    keys = {"key": id_column(roles["item"], filled=True), "time": time_column(roles.get("time", ""), optional=True)}

    rows = ExternalSort()  # it gives each column one type
    count = 0
    aliases = {column.key: f"c{at}" for at, column in enumerate(kept)}
    for typed in TypedReader(table.source, [*keys.values(), *kept], table.naming.csv):
        columns = {alias: _without_blanks(typed[key]) for key, alias in aliases.items()}
        columns |= {name: typed[column.key] for name, column in keys.items()}
        rows.add(pl.DataFrame(columns | {KEY: pl.int_range(count, count + len(typed), eager=True)}))
        count += len(typed)
    if not aliases:
        raise DataError(f"{table.origin} has no column besides the item and the time.")
    database.load("catalogue", (frame.rename({KEY: "number"}).cast({pl.Null: pl.String}) for frame in rows))

    if _holds_from_the_days_end(database, table):
        database.run("UPDATE catalogue SET time = time + 1")
    ((items, times),) = database.rows("SELECT count(DISTINCT key), count(DISTINCT time) FROM catalogue")
    are_changes = not ends and 2 * count < items * times  # a snapshot lists most items
    make_versions(database, "item_versions", "FROM catalogue", list(aliases.values()), are_changes)
    table.report(**{"read as": "changes" if are_changes else "snapshots"})
    _warn(database, table, is_dated=times > 0)
    return aliases


def add_products(database: Database, labels: int, pages: Table, items: Table | None) -> bool:
    """Give each event its item's product, from any table. The variant that is bought may never have been shown."""
    naming = pages.naming
    if not (naming.given("product") or "product" in pages.roles or (naming.config and naming.config.columns.product)):
        return False
    events = [f"events_{at}" for at in range(labels)]
    known = " UNION ALL ".join(f"SELECT DISTINCT item, product FROM {name}" for name in ("shown", *events))
    database.run(f"CREATE TABLE listed_products AS {known}")
    if items is None and naming.config and naming.config.data.items:
        items = Table(ITEMS, naming.config.data.items, naming, pages)
    if items and "product" in items.roles:
        columns = [id_column(items.require("item")), key_column(items.roles["product"])]
        database.load("listed_products", TypedReader(items.source, columns, naming.csv))
    database.run("CREATE TABLE products AS SELECT item, min(product) AS product FROM listed_products GROUP BY item")
    for name in events:
        database.run(f"UPDATE {name} e SET product = p.product FROM products p WHERE e.item = p.item")
    return True


def _holds_from_the_days_end(database: Database, table: Table) -> bool:
    """A snapshot with only a date may hold all of that day's sales. A price that is valid from a date is not such."""
    name = table.roles.get("time")
    if name is None or _NAMES_A_START.match(words(name)):
        return False
    return table.writes_bare_dates and not database.value("SELECT count(*) FROM catalogue WHERE time % 1 != 0")


def _without_blanks(series: pl.Series) -> pl.Series:
    return series.replace("", None) if series.dtype == pl.String else series


def _warn(database: Database, table: Table, is_dated: bool) -> None:
    if not is_dated:
        log.warning(
            f"{table.origin} has no time column, so earlier pages get its values too, and may see the future."
            " If it has one, name it with --column items.time=NAME."
        )
    unlisted = database.value(
        """SELECT count(*) FROM shown s LEFT JOIN (SELECT key, min(since) AS since FROM item_versions GROUP BY key) v
           ON s.item = v.key WHERE v.since IS NULL OR v.since > s.time"""
    )
    if unlisted:
        log.warning(
            f"{unlisted:,} rows have an item that {table.origin} did not list by then, and get no values of it."
        )
