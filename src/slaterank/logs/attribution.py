"""The SQL that gives each event to a shown row, for `join` and `convert`.

The table `shown` has a row number, a position and the keys; `events_N` has the keys of the N-th label's events.
"""

from collections.abc import Iterator

import polars as pl

from slaterank.io.database import Database
from slaterank.io.external_sort import KEY

KEY_SCHEMA = {"page": pl.String, "item": pl.String, "user": pl.String, "time": pl.Float64}
OUTCOMES = ("joined", "repeated", "late", "orphan")
_TOLERANCE = 1e-9  # of a day. Times are floats, and an event at the very end of its window is inside it


def create_events(database: Database, at: int) -> None:
    database.load(f"events_{at}", [pl.DataFrame(schema=KEY_SCHEMA)])


def drop_repeated_rows(database: Database) -> int:
    """A row that was logged twice has the same page, item and position."""
    before = database.value("SELECT count(*) FROM shown")
    database.run(
        "DELETE FROM shown WHERE position IS NOT NULL AND row NOT IN (SELECT min(row) FROM shown GROUP BY page,"
        " item, position)"
    )
    return int(before - database.value("SELECT count(*) FROM shown"))


def attribute(database: Database, at: int, window: float | None) -> dict[str, int]:
    """Make `joined_N`, with each event's row, and count what became of the events.

    An event that names its page goes to that page's row of the item. Otherwise it goes to its user's last earlier
    event of another kind on the item, such as the click before an order, or else to the last view, within the window.
    """
    earlier = " UNION ALL ".join(
        f"SELECT row, user, item, time, shown_at FROM joined_{n} WHERE in_time" for n in range(at)
    )
    earlier = earlier or "SELECT row, user, item, time, time AS shown_at FROM shown WHERE false"
    database.run(
        f"""CREATE TABLE joined_{at} AS
            WITH by_page AS (
                SELECT s.row, coalesce(e.user, s.user) AS user, e.item, e.time, s.time AS shown_at
                FROM (FROM events_{at} WHERE page IS NOT NULL) e
                LEFT JOIN (SELECT page, item, min(row) AS row, min(user) AS user, min(time) AS time
                       FROM shown GROUP BY ALL) s
                    ON e.page = s.page AND e.item = s.item),
            touches AS (SELECT user, item, coalesce(time, shown_at) AS time, max(row) AS row, arg_max(shown_at,
                   row) AS shown_at
                        FROM ({earlier}) GROUP BY 1, 2, 3),
            views AS (SELECT user, item, time, min(row) AS row FROM shown GROUP BY ALL),
            by_user AS (
                SELECT e.user, e.item, e.time, t.row AS touched, t.shown_at AS touched_at, v.row AS viewed,
                       v.time AS viewed_at,
                       coalesce(e.time - t.shown_at <= $window, false) AS follows_touch
                FROM (FROM events_{at} WHERE page IS NULL) e
                ASOF LEFT JOIN touches t ON e.user = t.user AND e.item = t.item AND e.time >= t.time
                ASOF LEFT JOIN views v ON e.user = v.user AND e.item = v.item AND e.time >= v.time)
            SELECT *, row IS NOT NULL AND coalesce(time - shown_at <= $window, true) AS in_time FROM (
                FROM by_page UNION ALL
                SELECT if(follows_touch, touched, viewed), user, item, time, if(follows_touch, touched_at,
                       viewed_at) FROM by_user)""",
        window=float("inf") if window is None else window + _TOLERANCE,
    )
    ((events, matched, in_time, rows),) = database.rows(
        f"SELECT count(*), count(row), count(*) FILTER (in_time), count(DISTINCT row) FILTER (in_time) FROM joined_{at}"
    )
    return dict(zip(OUTCOMES, (rows, in_time - rows, matched - in_time, events - matched), strict=True))


def hold_back_open_pages(database: Database, labels: int, window: float | None) -> int:
    """Drop the pages that could still get an event, going by the latest time in any input."""
    if window is None:
        return 0
    latest = max(
        database.value(f"SELECT coalesce(max(time), '-inf') FROM {table}")
        for table in ("shown", *(f"events_{n}" for n in range(labels)))
    )
    database.run(
        "CREATE TABLE open AS SELECT DISTINCT page FROM shown WHERE time > $start", start=latest - window + _TOLERANCE
    )
    database.run("DELETE FROM shown WHERE page IN (FROM open)")
    return int(database.value("SELECT count(*) FROM open"))


def labelled_rows(
    database: Database, labels: list[str], histories: dict[str, tuple[int, int]]
) -> Iterator[pl.DataFrame]:
    """Row numbers in order, with a 0 or 1 per label, and per history column, given as its label's number and length."""
    for number, (at, length) in enumerate(histories.values()):
        _make_history(database, number, at, length)
    columns = [f"(j{at}.row IS NOT NULL)::TINYINT" for at in range(len(labels))]
    joins = [
        f"LEFT JOIN (SELECT DISTINCT row FROM joined_{at} WHERE in_time) j{at} ON s.row = j{at}.row"
        for at in range(len(labels))
    ]
    for number in range(len(histories)):
        columns.append(f"coalesce(h{number}.items, []::VARCHAR[])")
        joins.append(f"LEFT JOIN history_{number} h{number} ON s.page = h{number}.page")
    schema = {KEY: pl.Int64, **dict.fromkeys(labels, pl.Int8), **dict.fromkeys(histories, pl.List(pl.String))}
    yield pl.DataFrame(schema=schema)  # type: ignore[arg-type]
    for frame in database.frames(f"SELECT s.row, {', '.join(columns)} FROM shown s {' '.join(joins)} ORDER BY s.row"):
        yield pl.DataFrame(dict(zip(schema, frame, strict=True)))


def _make_history(database: Database, number: int, at: int, length: int) -> None:
    """Per page, the items of its user's latest events that are strictly earlier than the page, oldest first."""
    database.run(
        f"""CREATE OR REPLACE TABLE numbered AS
            SELECT *, row_number() OVER (PARTITION BY user ORDER BY time, item) AS number
            FROM (SELECT DISTINCT user, item, time FROM joined_{at}
                   WHERE user IS NOT NULL AND item IS NOT NULL AND time IS NOT NULL)"""
    )
    database.run(
        f"""CREATE TABLE history_{number} AS
            WITH pages AS (SELECT page, min(user) AS user, min(time) AS time FROM shown GROUP BY page),
            moments AS (SELECT user, time, max(number) AS number FROM numbered GROUP BY ALL),
            ends AS (SELECT p.page, p.user, m.number FROM pages p ASOF JOIN moments m
                   ON p.user = m.user AND p.time > m.time),
            lists AS (SELECT user, number,
                   list(item) OVER (PARTITION BY user ORDER BY number ROWS {length - 1} PRECEDING) AS items
                   FROM numbered)
            SELECT page, items FROM ends JOIN lists USING (user, number)"""
    )
