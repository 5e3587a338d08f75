"""The SQL that gives each event to a shown row, for `join` and `convert`.

The table `shown` has a row number, a position and the keys. `pages` has each page's user and time, and `events_N` the
keys of the N-th label's events.
"""

import polars as pl

from slaterank.io.database import Database

KEY_SCHEMA = {"page": pl.String, "item": pl.String, "user": pl.String, "time": pl.Float64}
OUTCOMES = ("joined", "repeated", "late", "orphan")
TOLERANCE = 1e-9  # of a day. Times are floats, and an event at the very end of its window is inside it
_SIGNS_OF_LATER_PAGES = 5  # events


def find_shared_positions(database: Database) -> None:
    """Make `shared`, with the few rows of the pages that have a position twice."""
    database.run(
        """CREATE TABLE shared AS FROM shown WHERE position IS NOT NULL AND hash(page) IN (
               SELECT page FROM (SELECT hash(page) AS page, position FROM shown WHERE position IS NOT NULL)
               GROUP BY page, position HAVING count(*) > 1)"""
    )


def replace_earlier_answers(database: Database) -> int:
    """A later answer under a page's id replaces the positions that it repeats. Gives the number of such pages.

    Items that share a position and a time stay, as in a grid's row, unless the page also has an item in two places.
    """
    database.run(
        """CREATE TABLE replaced AS
           WITH numbered AS (
               SELECT *, row_number() OVER latest AS age, item != first_value(item) OVER latest AS is_other,
                      time < first_value(time) OVER latest AS is_earlier
               FROM shared
               WINDOW latest AS (PARTITION BY page, page_number, position ORDER BY time DESC NULLS LAST, row DESC)),
           reordered AS (SELECT page FROM shared GROUP BY page, page_number, item HAVING min(position) < max(position)),
           retried AS (SELECT page FROM numbered WHERE is_other AND (is_earlier OR page IN (FROM reordered)))
           SELECT row, page FROM numbered WHERE age > 1 AND page IN (FROM retried)"""
    )
    for table in ("shown", "shared"):
        database.run(f"DELETE FROM {table} WHERE row IN (SELECT row FROM replaced)")
    return int(database.value("SELECT count(DISTINCT page) FROM replaced"))


def drop_repeated_rows(database: Database) -> int:
    """A row that was logged twice has the same page, item and position."""
    repeats = "SELECT row FROM shared QUALIFY row > min(row) OVER (PARTITION BY page, item, position)"
    return int(database.value(f"DELETE FROM shown WHERE row IN ({repeats})"))


def list_pages(database: Database) -> None:
    database.run(
        """CREATE TABLE pages AS
           SELECT page, min(user) AS user, min(time) AS time, count(position) > 0 AS has_positions
           FROM shown GROUP BY page"""
    )


def attribute(database: Database, at: int, window: float | None = None, slack: float = 0) -> dict[str, int]:
    """Make `joined_N`, with each event's row, and count what became of the events.

    An event that names its page goes to that page's row of the item, and is no earlier than the page. Any other goes
    to its user's last earlier event of another kind on the item, such as the click before an order, or else to the last
    view, within the window. It may have happened up to `slack` after its time.

    Pages may be joined a day at a time. So an event is left to another day's join if the event before it was on another
    day's page, or if it comes after these pages, follows nothing but a view, and later pages are known to exist.
    """
    touches = [
        f"SELECT if(in_time, row, NULL) AS row, user, item, time, if(in_time, shown_at, time) AS shown_at"
        f" FROM joined_{earlier} WHERE in_time OR is_elsewhere"
        for earlier in range(at)
    ]
    earlier_events = " UNION ALL ".join(touches) or "SELECT row, user, item, time, time AS shown_at FROM shown LIMIT 0"
    ((first, last),) = database.rows("SELECT min(time), max(time) FROM pages")
    later = database.value(f"SELECT count(*) FROM ({earlier_events}) WHERE row IS NULL AND time > $last", last=last)
    database.run(
        f"""CREATE TABLE joined_{at} AS
            WITH paged AS (FROM events_{at} WHERE page IS NOT NULL),
            unpaged AS (FROM events_{at} WHERE page IS NULL),
            named_rows AS (
                SELECT page, item, arg_min(row, (position IS NULL, row)) AS row, min(user) AS user, min(time) AS time
                FROM shown SEMI JOIN paged USING (page, item) GROUP BY ALL),
            by_page AS (
                SELECT e.* REPLACE (coalesce(e.user, s.user, p.user) AS user, greatest(e.time, p.time) AS time),
                       s.row, s.time AS shown_at, p.page IS NULL AS is_elsewhere, e.time AS own_time
                FROM paged e LEFT JOIN named_rows s USING (page, item) LEFT JOIN pages p ON e.page = p.page),
            touches AS (
                SELECT user, item, coalesce(time, shown_at) AS time, max(row) AS row,
                       coalesce(arg_max(shown_at, row), max(shown_at)) AS shown_at
                FROM ({earlier_events}) SEMI JOIN unpaged USING (user, item) GROUP BY 1, 2, 3),
            views AS (
                SELECT user, item, time, min(row) AS row FROM shown SEMI JOIN unpaged USING (user, item)
                WHERE position IS NOT NULL OR page NOT IN (SELECT page FROM pages WHERE has_positions) GROUP BY ALL),
            by_user AS (
                SELECT e.*, coalesce(e.time - t.shown_at <= $window, false) AS follows_touch,
                       CASE WHEN follows_touch THEN t.row WHEN e.time <= $views_until THEN v.row END AS row,
                       if(follows_touch, t.shown_at, v.time) AS shown_at,
                       e.time NOT BETWEEN $first AND $last AS is_elsewhere, e.time AS own_time
                FROM (SELECT *, time + $slack AS latest FROM unpaged) e
                ASOF LEFT JOIN touches t ON e.user = t.user AND e.item = t.item AND e.latest >= t.time
                ASOF LEFT JOIN views v ON e.user = v.user AND e.item = v.item AND e.latest >= v.time)
            SELECT * REPLACE (if(row IS NULL, time, greatest(time, shown_at)) AS time),
                   row IS NOT NULL AND coalesce(time - shown_at <= $window, true) AS in_time
            FROM (FROM by_page UNION ALL BY NAME SELECT * EXCLUDE (follows_touch, latest) FROM by_user)""",
        window=float("inf") if window is None else window + TOLERANCE,
        slack=slack + TOLERANCE,
        first=first,
        last=last,
        views_until=last if later >= _SIGNS_OF_LATER_PAGES else float("inf"),
    )
    ((events, matched, in_time, rows),) = database.rows(
        f"SELECT count(*), count(row), count(*) FILTER (in_time), count(DISTINCT row) FILTER (in_time) FROM joined_{at}"
    )
    return dict(zip(OUTCOMES, (rows, in_time - rows, matched - in_time, events - matched), strict=True))
