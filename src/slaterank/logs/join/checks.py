"""Signs that the inputs of a `join` do not fit together, which would silently turn positives into negatives."""

from collections.abc import Iterator

from slaterank.errors import shown
from slaterank.io.database import Database

_FEWEST_MISSED = 5  # events expected of pages that got none; chance gives that less than once in a hundred
_HOURS_A_DAY = 24
_YEAR_DAYS = 365.25
_EARLY_HOURS = 0.25


def findings(database: Database, labels: list[str]) -> Iterator[str]:
    """For the tables of `attribution`, once the open pages have left them."""
    for at, label in enumerate(labels):
        yield from _unmatched_events(database, at, label)
        yield from _nameless_events(database, at, label)
        yield from _early_clock(database, at, label)
        yield from _early_end(database, at, label)


def _unmatched_events(database: Database, at: int, label: str) -> Iterator[str]:
    """Events from before or after the pages are left out of this, since they belong to other days' pages."""
    ((events, orphans),) = database.rows(
        f"""SELECT count(*), count(*) - count(row)
            FROM joined_{at}, (SELECT min(time) AS low, max(time) AS high FROM pages)
            WHERE row IS NOT NULL OR (shown_at IS NULL AND coalesce(time BETWEEN low AND high, true))"""
    )
    has_no_match = orphans == events and database.value(f"SELECT count(*) FROM joined_{at}")
    if 2 * orphans > events or has_no_match:
        share = "none" if has_no_match else "under half"
        yield f"{label}: {share} of the events from the pages' time fit a shown row. {_cause(database, at, events)}"


def _nameless_events(database: Database, at: int, label: str) -> Iterator[str]:
    count = database.value(
        f"""SELECT count(*) FROM joined_{at}, (SELECT min(time) AS low, max(time) AS high FROM pages)
            WHERE coalesce(page, user, visitor) IS NULL AND coalesce(time BETWEEN low AND high, true)"""
    )
    if count:
        yield (
            f"{label}: {count:,} events have neither a page nor a user, as guests' may, so their rows get no {label}."
            " Give such events their page, or a visitor's id that columns.visitor names."
        )


def _cause(database: Database, at: int, events_in_span: int) -> str:
    days = database.value(f"SELECT (SELECT median(time) FROM joined_{at}) - (SELECT median(time) FROM pages)")
    if not events_in_span and days is not None and abs(days) > 1:
        span = f"{abs(days) / _YEAR_DAYS:,.0f} years" if abs(days) > 2 * _YEAR_DAYS else f"{abs(days):,.0f} days"
        return f"The events lie {span} {'after' if days > 0 else 'before'} the pages. Check both tables' dates."
    for role in ("item", "user", "page"):
        ((given, found, example),) = database.rows(
            f"""WITH known AS (SELECT DISTINCT "{role}" AS id FROM shown WHERE "{role}" IS NOT NULL)
                SELECT count("{role}"), count(id), min("{role}") FILTER (id IS NULL)
                FROM events_{at} LEFT JOIN known ON "{role}" = id"""
        )
        if 2 * found < given and (theirs := database.value(f'SELECT min("{role}") FROM shown')):
            return (
                f"Most have {'an' if role == 'item' else 'a'} {role} that the pages lack, such as {shown(example)},"
                f" where they have {shown(theirs)}. Write the ids alike, or name another column with --column."
            )
    return "Their ids are known, so check that both tables use one time zone."


def _early_clock(database: Database, at: int, label: str) -> Iterator[str]:
    hours = database.value(
        f"""SELECT median(shown_at - event_time) * {_HOURS_A_DAY} FROM joined_{at}
            WHERE page IS NOT NULL AND event_time % 1 > 0"""
    )
    if hours is not None and hours > _EARLY_HOURS:
        yield (
            f"{label}: most events are {hours:,.1f} hours earlier than the page that they name, and count from that"
            " page's time. Check that both tables use one time zone."
        )


def _early_end(database: Database, at: int, label: str) -> Iterator[str]:
    """One export that lags the others."""
    ((earlier_pages, later_pages, days),) = database.rows(
        f"""SELECT count(*) FILTER (time <= last), count(*) FILTER (time > last), max(time - last)
            FROM pages, (SELECT max(time) AS last FROM joined_{at})"""
    )
    positives = database.value(f"SELECT count(DISTINCT row) FROM joined_{at} WHERE in_time")
    if later_pages and later_pages * positives >= _FEWEST_MISSED * earlier_pages > 0:
        yield (
            f"{label}: the events end {days * _HOURS_A_DAY:,.1f} hours before the pages do, so the last"
            f" {later_pages:,} pages get no {label}. If that export lags, join again once it has caught up."
        )
