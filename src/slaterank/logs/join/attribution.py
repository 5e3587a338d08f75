"""The SQL that gives each event to a shown row, for `join` and `convert`.

The table `shown` has a row number, a position and the keys. `pages` has each page's user and time, and `events_N` the
keys of the N-th label's events.
"""

from dataclasses import dataclass
from itertools import product

from slaterank.io.database import Database

OUTCOMES = ("joined", "repeated", "late", "orphan", "elsewhere")
TOLERANCE = 1e-9  # of a day. Times are floats, and an event at the very end of its window is inside it
_SIGNS_OF_LATER_PAGES = 5  # events


@dataclass
class Links:
    """The columns by which an event that names no page finds its row, the surest first."""

    shoppers: tuple[str, ...] = ("user",)  # and perhaps the visitor
    goods: tuple[str, ...] = ("item",)  # and perhaps the product
    has_later_pages: bool = False  # `shown` holds all the later pages that could claim an event


def list_pages(database: Database) -> None:
    database.run(
        """CREATE TABLE pages AS
           SELECT page, min(user) AS user, min(time) AS time, count(position) > 0 AS has_positions, min(row) AS row
           FROM shown GROUP BY page"""
    )


def attribute(database: Database, at: int, links: Links, window: float | None = None, slack: float = 0) -> None:
    """Make `joined_N`, with each event's row.

    An event that names its page goes to that page's row of the item, and is no earlier than the page. Any other goes
    to its shopper's last earlier event of another kind on the item, such as the click before an order; or else on its
    product; or else to the last view, within the window. It may have happened up to `slack` after its time.

    Pages may be joined a day at a time, without the next day's. So an event is left to another day's join if the event
    before it was on another day's page, or if it comes after these pages, follows nothing but a view, and later pages
    are known to exist.
    """
    keys = ", ".join(("page", *links.shoppers, *links.goods))
    earlier = [
        f"SELECT if(in_time, row, NULL) AS row, {keys}, time, if(in_time, shown_at, time) AS shown_at"
        f" FROM joined_{before} WHERE in_time OR is_elsewhere"
        for before in range(at)
    ]
    touches = " UNION ALL ".join(earlier) or f"SELECT 0 AS row, {keys}, time, time AS shown_at FROM events_0 LIMIT 0"
    ((first, last),) = database.rows("SELECT min(time), max(time) FROM pages")
    later = database.value(f"SELECT count(*) FROM ({touches}) WHERE row IS NULL AND time > $last", last=last)
    database.run(
        f"""CREATE TABLE joined_{at} AS
            WITH paged AS (FROM events_{at} WHERE page IS NOT NULL),
            unpaged AS (FROM events_{at} WHERE page IS NULL),
            touches AS NOT MATERIALIZED ({touches})
            SELECT * REPLACE (if(row IS NULL, time, greatest(time, shown_at)) AS time),
                   row IS NOT NULL AND coalesce(time - shown_at <= $window, true) AS in_time
            FROM (({_by_page(links)}) UNION ALL BY NAME ({_by_shopper(links)}))""",
        window=float("inf") if window is None else window + TOLERANCE,
        slack=slack + TOLERANCE,
        first=first,
        last=last,
        views_until=last if later >= _SIGNS_OF_LATER_PAGES and not links.has_later_pages else float("inf"),
    )


def count_outcomes(database: Database, at: int) -> dict[str, int]:
    """An event that fits no row is an orphan only if it happened on one of these pages' days."""
    ((events, matched, in_time, rows, elsewhere),) = database.rows(
        f"""SELECT count(*), count(row), count(*) FILTER (in_time), count(DISTINCT row) FILTER (in_time),
                   count(*) FILTER (row IS NULL AND (shown_at IS NOT NULL OR floor(time) NOT BETWEEN first AND last))
            FROM joined_{at}, (SELECT floor(min(time)) AS first, floor(max(time)) AS last FROM pages)"""
    )
    counts = (rows, in_time - rows, matched - in_time, events - matched - elsewhere, elsewhere)
    return dict(zip(OUTCOMES, counts, strict=True))


def _by_page(links: Links) -> str:
    shoppers = ", ".join(f"min({name}) AS {name}" for name in links.shoppers)
    filled = "".join(f", coalesce(e.{name}, s.{name}) AS {name}" for name in links.shoppers[1:])
    row = "s.row"
    variants = ""
    if "product" in links.goods:
        row = "if(list_contains(v.items, e.item), s.row, coalesce(v.row, s.row))"
        variants = """LEFT JOIN (SELECT page, product, list(item) AS items, arg_max(row, time) AS row FROM touches
                                 WHERE row IS NOT NULL GROUP BY ALL) v ON e.page = v.page AND e.product = v.product"""
    return f"""
        SELECT e.* REPLACE (coalesce(e.user, s.user, p.user) AS user, greatest(e.time, p.time) AS time{filled}),
               {row} AS row, if({row} IS NULL, NULL, coalesce(s.time, p.time)) AS shown_at,
               p.page IS NULL AS is_elsewhere, e.time AS event_time
        FROM paged e
        LEFT JOIN (SELECT page, item, arg_min(row, (position IS NULL, row)) AS row, {shoppers}, min(time) AS time
                   FROM shown SEMI JOIN paged USING (page, item) GROUP BY ALL) s ON e.page = s.page AND e.item = s.item
        LEFT JOIN pages p ON e.page = p.page {variants}"""


def _by_shopper(links: Links) -> str:
    """Each way to find a row is one as-of join. The first that finds one within the window wins."""
    joins = []
    ways = []
    for at, (good, shopper) in enumerate(product(links.goods, links.shoppers)):
        joins.append(
            f"""ASOF LEFT JOIN (
                    SELECT {shopper}, {good}, coalesce(time, shown_at) AS time, max(row) AS row,
                           coalesce(arg_max(shown_at, row), max(shown_at)) AS shown_at
                    FROM touches SEMI JOIN unpaged USING ({shopper}, {good}) GROUP BY 1, 2, 3) t{at}
                ON e.{shopper} = t{at}.{shopper} AND e.{good} = t{at}.{good} AND e.latest >= t{at}.time"""
        )
        ways.append((f"e.time - t{at}.shown_at <= $window", f"t{at}"))
    for at, shopper in enumerate(links.shoppers):
        joins.append(
            f"""ASOF LEFT JOIN (
                    SELECT {shopper}, item, time AS shown_at, min(row) AS row
                    FROM shown SEMI JOIN unpaged USING ({shopper}, item)
                    WHERE position IS NOT NULL OR page NOT IN (SELECT page FROM pages WHERE has_positions)
                    GROUP BY ALL) v{at}
                ON e.{shopper} = v{at}.{shopper} AND e.item = v{at}.item AND e.latest >= v{at}.shown_at"""
        )
        ways.append((f"e.time <= $views_until AND e.time - v{at}.shown_at <= $window", f"v{at}"))
    ways += [(f"e.time <= $views_until AND v{at}.row IS NOT NULL", f"v{at}") for at in range(len(links.shoppers))]

    def first_found(column: str) -> str:
        return f"CASE {' '.join(f'WHEN {fits} THEN {table}.{column}' for fits, table in ways)} END AS {column}"

    return f"""
        SELECT e.* EXCLUDE latest, {first_found("row")}, {first_found("shown_at")},
               e.time NOT BETWEEN $first AND $last AS is_elsewhere, e.time AS event_time
        FROM (SELECT *, time + $slack AS latest FROM unpaged) e {" ".join(joins)}"""
