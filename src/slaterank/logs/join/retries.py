"""Shown rows that were logged twice, and pages that were answered twice."""

from slaterank.io.database import Database

_REUSED_AFTER_DAYS = 0.5  # no retry comes so late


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


def count_reused_ids(database: Database) -> int:
    """Ids that name other page views on other days."""
    reused = f"SELECT 1 FROM shared GROUP BY page HAVING max(time) - min(time) > {_REUSED_AFTER_DAYS}"
    return int(database.value(f"SELECT count(*) FROM ({reused})"))
