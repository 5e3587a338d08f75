"""Signs that the inputs of a `join` do not fit together, which would silently turn positives into negatives."""

from collections.abc import Iterator

from slaterank.io.database import Database

_FEWEST_MISSED = 5  # events expected of pages that got none; chance gives that less than once in a hundred
_HOURS_A_DAY = 24


def findings(database: Database, labels: list[str], window: float | None) -> Iterator[str]:
    """For the tables of `attribution`, once the open pages have left `shown`."""
    for at, label in enumerate(labels):
        yield from _unmatched_events(database, at, label)
        yield from _early_end(database, at, label)
    if window is not None:
        yield from _lone_latest_time(database, labels, window)


def _unmatched_events(database: Database, at: int, label: str) -> Iterator[str]:
    """Events from before or after the pages are left out of this, since they belong to other days' pages."""
    ((events, orphans),) = database.rows(
        f"""SELECT count(*), count(*) - count(row)
            FROM joined_{at}, (SELECT min(time) AS low, max(time) AS high FROM shown)
            WHERE row IS NOT NULL OR coalesce(time BETWEEN low AND high, true)"""
    )
    has_no_match = orphans == events and database.value(f"SELECT count(*) FROM joined_{at}")
    if 2 * orphans > events or has_no_match:
        yield (
            f"{label}: {'none' if has_no_match else 'under half'} of the events from the pages' time fit a shown row."
            " Check that both tables write their ids alike, such as 00106 and 106, and use one time zone."
        )


def _early_end(database: Database, at: int, label: str) -> Iterator[str]:
    """One export that lags the others."""
    ((earlier_pages, later_pages, days),) = database.rows(
        f"""SELECT count(DISTINCT page) FILTER (time <= last), count(DISTINCT page) FILTER (time > last),
                   max(time - last)
            FROM shown, (SELECT max(time) AS last FROM events_{at})"""
    )
    positives = database.value(f"SELECT count(DISTINCT row) FROM joined_{at} WHERE in_time")
    if later_pages and later_pages * positives >= _FEWEST_MISSED * earlier_pages > 0:
        yield (
            f"{label}: the events end {days * _HOURS_A_DAY:,.1f} hours before the pages do, so the last"
            f" {later_pages:,} pages get no {label}. If that export lags, join again once it has caught up."
        )


def _lone_latest_time(database: Database, labels: list[str], window: float) -> Iterator[str]:
    """The latest time says which windows have closed, so one wrong clock would close them all."""
    times = " UNION ALL ".join(f"SELECT time, {at} AS at_label FROM events_{at}" for at in range(len(labels)))
    latest = database.rows(f"FROM ({times}) WHERE time IS NOT NULL ORDER BY time DESC LIMIT 2")
    last_page = database.value("SELECT max(time) FROM shown")
    if len(latest) < 2 or last_page is None:
        return
    (last, at) = latest[0]
    before = max(latest[1][0], last_page)
    if last - before > 2 * window and before - last_page < window:
        yield (
            f"{labels[at]}: one event is {last - before:,.1f} days later than all else, and it alone closes the last"
            " pages' windows. If its time is wrong, remove it and join again."
        )
