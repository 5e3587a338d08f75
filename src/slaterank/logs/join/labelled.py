"""All that a join adds to each shown row: its labels, its histories, its money and its item's values."""

from collections.abc import Iterator

import polars as pl

from slaterank.io.database import Database
from slaterank.io.external_sort import KEY
from slaterank.logs.join.plan import JoinPlan
from slaterank.logs.join.versions import as_of

AMOUNT = "@amount"
IS_GUEST = "@guest"
LIST = "@list"  # on a page with several
SHIFT = "@shift"  # of the position, in a further batch
UNPRICED_ORDERS = "@unpriced"
_ROWS_AT_ONCE = 500_000  # whose pages' histories are in memory together
_HALF_A_DAY = 0.5


def labelled_rows(
    database: Database, plan: JoinPlan, slacks: list[float], item_columns: dict[str, str], has_amounts: bool
) -> Iterator[pl.DataFrame]:
    """In the order of their row numbers. The first frame is empty, and has the columns."""
    columns = {KEY: "s.row"}
    joins = [as_of("item_versions", "item")] if item_columns else []
    columns |= {key: f"item_versions.{alias}" for key, alias in item_columns.items()}
    for at, label in enumerate(plan.labels):
        columns[f"label:{label}"] = f"(s.row IN (SELECT row FROM joined_{at} WHERE in_time))::TINYINT"
    if has_amounts:
        columns |= {AMOUNT: "coalesce(money.amount, 0)", UNPRICED_ORDERS: "coalesce(money.unpriced, 0)"}
        joins.append("LEFT JOIN money ON s.row = money.row")
    columns |= {IS_GUEST: "s.user IS NULL", LIST: "s.list", SHIFT: "s.shift"}
    for number, (name, label) in enumerate(plan.histories.items()):
        at = plan.labels.index(label)
        _number_events(database, number, at, slacks[at])
        columns[f"history:{name}"] = "s.page"

    query = f"SELECT {', '.join(columns.values())} FROM part s {' '.join(joins)} ORDER BY s.row"
    rows = database.value("SELECT coalesce(max(row), 0) + 1 FROM shown")
    for start in range(0, rows, _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        database.run(f"CREATE OR REPLACE TABLE part AS FROM shown WHERE row >= {start} AND row < {stop}")
        histories = [_histories(database, at, plan.history_length(name)) for at, name in enumerate(plan.histories)]
        for frame in database.frames(query, starts_empty=start == 0):
            frame = pl.DataFrame(dict(zip(columns, frame, strict=True)))
            for name, of_page in zip(plan.histories, histories, strict=True):
                pages = frame[f"history:{name}"].to_frame("page")
                found = pages.join(of_page, "page", "left", maintain_order="left")["items"]
                frame = frame.with_columns(found.fill_null([]).alias(f"history:{name}"))
            yield frame


def _number_events(database: Database, number: int, at: int, slack: float) -> None:
    """Each user's distinct events in order, and per page the last that is strictly earlier than it.

    An event that has only a date is known to have happened when its day ends.
    """
    database.run(
        f"""CREATE TABLE numbered_{number} AS
            SELECT *, row_number() OVER (ORDER BY user, time, item) AS number
            FROM (SELECT DISTINCT user, item, greatest(time, event_time + $slack) AS time FROM joined_{at}
                  WHERE user IS NOT NULL AND item IS NOT NULL AND time IS NOT NULL)""",
        slack=slack if slack > _HALF_A_DAY else 0,
    )
    database.run(
        f"""CREATE TABLE ends_{number} AS
            WITH moments AS (SELECT user, time, max(number) AS last FROM numbered_{number} GROUP BY ALL),
            starts AS (SELECT user, min(number) AS first FROM numbered_{number} GROUP BY user)
            SELECT p.page, first, last
            FROM pages p ASOF JOIN moments m ON p.user = m.user AND p.time > m.time
            JOIN starts ON p.user = starts.user"""
    )


def _histories(database: Database, number: int, length: int) -> pl.DataFrame:
    """Per page of `part`, the items of its user's latest events, oldest first."""
    entries = database.frames(
        f"""WITH wanted AS (SELECT page, unnest(range(greatest(first, last - {length - 1}), last + 1)) AS number
                            FROM ends_{number} SEMI JOIN part USING (page))
            SELECT page, item FROM wanted JOIN numbered_{number} USING (number) ORDER BY page, number""",
        starts_empty=True,
    )
    return pl.concat(entries).group_by("page").agg(pl.col("item").alias("items"))
