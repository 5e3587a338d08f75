"""One label's events into the database, with their ids and their clock matched to the pages'."""

import logging

from slaterank.clock import DAY_SECONDS
from slaterank.errors import DataError
from slaterank.io.database import Database
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.tables.events import SCHEMA, EventReader
from slaterank.logs.tables.repeats import settle_events
from slaterank.logs.tables.roles import Table
from slaterank.logs.tables.statuses import CANCELLED, NO_SALE

log = logging.getLogger(__name__)

_CLEARLY_BETTER = 2  # times as many matches, for a column to win over a likelier name
# Units that a clock may be cut to, in seconds, each with the number of times that show it.
_CLOCK_UNITS = ((DAY_SECONDS, 10), (60, 10), (1, 3))


def load_events(
    database: Database, at: int, reader: EventReader, pages: Table, plan: JoinPlan, guest: str | None
) -> None:
    """Make `events_N`. `guest` is an id that stands for nobody."""
    table = reader.table
    name = f"events_{at}"
    if table.names:
        _check_roles(table, pages, plan)
    elif not plan.is_closed:  # a deployment's data check knows which labels a day should have
        log.warning(f"{table.origin} has no rows, so no row gets a {table.name}.")
    frames = (frame.select(*SCHEMA, *sorted(set(frame.columns) - set(SCHEMA))).drop("row") for frame in reader)
    database.load(name, frames)
    _choose_ids(database, name, table, pages)
    database.run(f"UPDATE {name} SET user = NULL WHERE user = $guest", guest=guest)
    if unsold := database.value(f"SELECT count(*) FROM {name} WHERE status IN ('{CANCELLED}', '{NO_SALE}')"):
        columns = ", ".join(f"'{column.name}'" for column in reader.statuses.columns) or "their status"
        log.info(f"{table.name}: {unsold:,} rows are cancelled or no sales, by {columns}, and do not count.")
    settle_events(database, name)
    table.report(amount=reader.amount, order_id=reader.order_id)


def clock_slack(database: Database, at: int, table: Table, pages: Table) -> float:
    """In days: how much later than its time an event may have been, if its clock is coarser than the pages'."""
    event_unit, theirs = _clock_unit(database, f"events_{at}", table), _clock_unit(database, "pages", pages, enough=1)
    return max(0, event_unit - max(theirs, 0.001)) / DAY_SECONDS


def _clock_unit(database: Database, name: str, table: Table, enough: int | None = None) -> int:
    for seconds, usual in _CLOCK_UNITS:
        off_by = f"abs(time * {DAY_SECONDS} - round(time * {DAY_SECONDS / seconds}) * {seconds})"
        ((count, largest),) = database.rows(f"SELECT count(time), max({off_by}) FROM {name}")
        if count and largest < 0.0005 and (count >= (enough or usual) or table.writes_bare_dates):
            return seconds
    return 0


def _check_roles(table: Table, pages: Table, plan: JoinPlan) -> None:
    roles = table.roles
    if "item" not in roles or not ("page" in roles or _has_user_and_time(table, pages)):
        raise DataError(
            f"{table.origin}: an event needs the item, and either the page, or a user and a time that the pages have"
            f" too. Found: {', '.join(roles.values()) or 'none of them'}. Name the columns with --column ROLE=NAME."
        )
    has_window = table.name in plan.windows and not plan.is_closed
    if "time" not in roles and (has_window or table.name in plan.histories.values()):
        raise DataError(
            f"{table.origin} has no one time column, which --window and --history need."
            f" Name it with --column {table.name}.time=NAME."
        )


def _has_user_and_time(table: Table, pages: Table) -> bool:
    shared = table.roles.keys() & pages.roles.keys()
    return "time" in shared and not shared.isdisjoint(("user", "visitor"))


def _choose_ids(database: Database, events: str, table: Table, pages: Table) -> None:
    """Of each role's columns, the one with the most distinct values that find a shown row."""

    def matches(count: str, **columns: str) -> int:
        equal = " AND ".join(f'e."{column}" = s."{role}"' for role, column in columns.items())
        return int(database.value(f"SELECT {count} FROM {events} e SEMI JOIN shown s ON {equal}"))

    for role, beside in (("user", []), ("item", ["user", "page"]), ("page", ["item"])):
        names = table.choices.get(role, [])
        if len(names) > 1:
            shared = [other for other in beside if other in table.roles and other in pages.roles]
            fixed = {other: other for other in shared[:1]}
            candidates = [f"{role}:{at}" for at in range(len(names))]
            counts = [matches(f'count(DISTINCT e."{each}")', **fixed, **{role: each}) for each in candidates]
            counts[0] *= _CLEARLY_BETTER
            best = counts.index(max(counts))
            table.choices[role] = [names[best]]
            database.run(f'UPDATE {events} SET "{role}" = "{candidates[best]}"')
    if "page" in table.roles and not table.is_certain("page") and _has_user_and_time(table, pages):
        # Other days' events name pages that are not here, which says nothing against their column.
        near_pages = "e.time BETWEEN (SELECT min(time) - 1 FROM pages) AND (SELECT max(time) + 1 FROM pages)"
        by_user = matches(f"count(*) FILTER (e.page IS NOT NULL AND {near_pages})", user="user", item="item")
        if _CLEARLY_BETTER * matches("count(*)", page="page", item="item") < by_user:  # such as a session's id
            del table.choices["page"]
            database.run(f"UPDATE {events} SET page = NULL")
