"""One label's events into the database, with their ids and their clock matched to the pages'."""

import logging
import re
from collections.abc import Iterator

import polars as pl

from slaterank.errors import DataError, nearest
from slaterank.io.cast import id_column, id_lists, number_column, time_column
from slaterank.io.columns import Column
from slaterank.io.database import Database
from slaterank.io.formats.raw import find_name
from slaterank.io.notation import DAY_SECONDS, Notation
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.sample import words
from slaterank.logs.join.attribution import KEY_SCHEMA
from slaterank.logs.join.columns import Table
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.pages import key_column

log = logging.getLogger(__name__)

_OTHER_IDS = {"event_id": "(event|message|insert)_?(id|uuid)", "order_id": "(order|transaction)_?(id|no|number)"}
_SCHEMA = pl.Schema({**KEY_SCHEMA, "amount": pl.Float64, **dict.fromkeys(_OTHER_IDS, pl.String)})
_SERIAL_DAYS = 25_569  # from a spreadsheet's day 0 to 1970
_NEAR_DAYS = 1_000
_CLEARLY_BETTER = 2  # times as many matches, for a column to win over a likelier name
# Units that a clock may be cut to, in seconds, each with the number of times that show it.
_CLOCK_UNITS = ((DAY_SECONDS, 10), (60, 10), (1, 3))


def load_events(database: Database, at: int, table: Table, pages: Table, plan: JoinPlan) -> None:
    """Make `events_N`. A repeated `event_id` counts once, though a retry may have got a later time."""
    label = table.name
    if not table.names:
        log.warning(f"{table.origin} has no rows, so no row gets a {label}.")
        database.load(f"events_{at}", [pl.DataFrame(schema=_SCHEMA).drop("event_id")])
        return
    amount = plan.amount if label == plan.labels[-1] else None
    _check_roles(table, pages, plan, amount)
    columns = _columns(table, amount)
    database.load("incoming_events", _frames(table, columns, plan))
    _choose_ids(database, table, pages)

    chosen = {key.partition(":")[0]: f'"{key}"' for key in columns if _is_chosen(key, table)}
    types = {name: "DOUBLE" if dtype == pl.Float64 else "VARCHAR" for name, dtype in _SCHEMA.items()}
    selected = ", ".join(f'{chosen.get(name, "NULL")}::{kind} AS "{name}"' for name, kind in types.items())
    database.run(
        f"""CREATE TABLE events_{at} AS WITH chosen AS (SELECT {selected} FROM incoming_events)
            SELECT * EXCLUDE event_id FROM (
                FROM chosen WHERE event_id IS NULL
                UNION ALL BY NAME
                SELECT * EXCLUDE time, min(time) AS time FROM chosen WHERE event_id IS NOT NULL GROUP BY ALL)"""
    )
    database.run("DROP TABLE incoming_events")
    _mend_spreadsheet_times(database, at, table, pages)
    table.report(amount=amount)


def clock_slack(database: Database, at: int, table: Table, pages: Table) -> float:
    """In days: how much later than its time an event may have been, if its clock is coarser than the pages'."""
    own, theirs = _clock_unit(database, f"events_{at}", table), _clock_unit(database, "pages", pages, enough=1)
    return max(0, own - max(theirs, 0.001)) / DAY_SECONDS


def _clock_unit(database: Database, name: str, table: Table, enough: int | None = None) -> int:
    for seconds, usual in _CLOCK_UNITS:
        off_by = f"abs(time * {DAY_SECONDS} - round(time * {DAY_SECONDS / seconds}) * {seconds})"
        ((count, largest),) = database.rows(f"SELECT count(time), max({off_by}) FROM {name}")
        if count and largest < 0.0005 and (count >= (enough or usual) or table.writes_bare_dates):
            return seconds
    return 0


def _check_roles(table: Table, pages: Table, plan: JoinPlan, amount: str | None) -> None:
    roles = table.roles
    if "item" not in roles or not ("page" in roles or _has_user_and_time(table, pages)):
        raise DataError(
            f"{table.origin}: an event needs the item, and either the page, or a user and a time that the pages have"
            f" too. Found: {', '.join(roles.values()) or 'none of them'}. Name the columns with --column ROLE=NAME."
        )
    if "time" not in roles and (table.name in plan.windows or table.name in plan.histories.values()):
        raise DataError(
            f"{table.origin} has no one time column, which --window and --history need."
            f" Name it with --column {table.name}.time=NAME."
        )
    if amount and not find_name(amount, table.names):
        raise DataError(f"--amount {amount}: {table.origin} has no such column. {nearest(amount, table.names)}")


def _has_user_and_time(table: Table, pages: Table) -> bool:
    return {"user", "time"} <= table.roles.keys() & pages.roles.keys()


def _columns(table: Table, amount: str | None) -> dict[str, Column]:
    """By `role:number`, where the number is the column's place in the table, so that no user's name enters the SQL."""
    found = {}
    for role, names in table.choices.items():
        for name in names:
            is_only = len(names) == 1 and role != "page"  # a day's orders may well name no page at all
            if role == "item":
                column = Column("basket", name, _baskets, optional=not is_only)
            else:
                column = (time_column if role == "time" else key_column)(name, optional=not is_only)
            found[f"{role}:{table.names.index(name)}"] = column
    if amount:
        found["amount:"] = number_column(amount)
    for role, pattern in _OTHER_IDS.items():
        found |= {f"{role}:": id_column(name, True) for name in table.names if re.fullmatch(pattern, words(name))}
    return found


def _is_chosen(key: str, table: Table) -> bool:
    role, _, number = key.partition(":")
    return not number or table.roles.get(role) == table.names[int(number)]


def _baskets(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    """A list in a cell is a basket of items. Any other cell is one item, whatever marks it holds."""
    is_bracketed = series.dtype == pl.String and series.str.contains(r"^\[.*\]$").any()
    return id_lists(series) if is_bracketed or series.dtype == pl.List else id_column("").cast(series, column, notation)


def _frames(table: Table, columns: dict[str, Column], plan: JoinPlan) -> Iterator[pl.DataFrame]:
    for typed in TypedReader(table.source, columns.values(), plan.csv):
        frame = pl.DataFrame({key: typed[column.key] for key, column in columns.items()})
        for key in [key for key, dtype in frame.schema.items() if dtype == pl.List]:
            if "amount:" in frame and (frame[key].list.len() > 1).any():
                raise DataError(
                    f"{table.origin}, column '{columns[key].name}': an order lists several items under one amount."
                    " Give one row per item, each with its own amount."
                )
            frame = frame.explode(key)
        yield frame


def _choose_ids(database: Database, table: Table, pages: Table) -> None:
    """Of each role's columns, the one with the most distinct values that find a shown row."""

    def column(role: str, name: str) -> str:
        return f'e."{role}:{table.names.index(name)}"'

    def matches(count: str = "count(*)", **names: str) -> int:
        equal = " AND ".join(f'{column(role, name)} = s."{role}"' for role, name in names.items())
        return int(database.value(f"SELECT {count} FROM incoming_events e SEMI JOIN shown s ON {equal}"))

    def choose(role: str, *beside: str) -> None:
        names = table.choices.get(role, [])
        if len(names) > 1:
            known = [other for other in beside if other in table.roles and other in pages.roles]
            fixed = {other: table.roles[other] for other in known[:1]}
            counts = [matches(f"count(DISTINCT {column(role, name)})", **fixed, **{role: name}) for name in names]
            counts[0] *= _CLEARLY_BETTER
            table.choices[role] = [names[counts.index(max(counts))]]

    choose("user")
    choose("item", "user", "page")
    choose("page", "item")
    if "page" in table.roles and not table.is_certain("page") and _has_user_and_time(table, pages):
        roles = table.roles
        # Other days' events name pages that are not here, which says nothing against their column.
        near_pages = f"""{column("time", roles["time"])}
            BETWEEN (SELECT min(time) - 1 FROM pages) AND (SELECT max(time) + 1 FROM pages)"""
        paged = f"count(*) FILTER ({column('page', roles['page'])} IS NOT NULL AND {near_pages})"
        by_user = matches(paged, user=roles["user"], item=roles["item"])
        if _CLEARLY_BETTER * matches(page=roles["page"], item=roles["item"]) < by_user:  # such as a session's id
            del table.choices["page"]


def _mend_spreadsheet_times(database: Database, at: int, table: Table, pages: Table) -> None:
    """A bare number of days counts from 1970 here, and from 1899 in a spreadsheet."""
    middle = "SELECT median(time) FROM"
    gap = database.value(f"SELECT ({middle} events_{at}) - ({middle} pages)")
    if gap is None or abs(abs(gap) - _SERIAL_DAYS) > _NEAR_DAYS:
        return
    database.run(f"UPDATE events_{at} SET time = time - $days", days=_SERIAL_DAYS if gap > 0 else -_SERIAL_DAYS)
    later, earlier = (table, pages) if gap > 0 else (pages, table)
    log.warning(
        f"{later.origin}: as day numbers, the times in '{later.roles['time']}' would lie 70 years after those of"
        f" {earlier.origin}. They are read as a spreadsheet's serial dates."
    )
