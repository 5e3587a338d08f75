"""Positions that a page has twice: from a further batch, a second list, a second answer, or a row logged twice."""

from slaterank.io.database import Database

_REUSED_AFTER_DAYS = 0.5  # no retry comes so late
_SHOWN_AGAIN_SHARE = 0.25  # of a further batch's items, at most. A feed may repeat a few


def find_shared_positions(database: Database) -> None:
    """Make `shared`, with the few rows of the pages that have a position twice."""
    database.run(
        """CREATE TABLE shared AS FROM shown WHERE position IS NOT NULL AND hash(page) IN (
               SELECT page FROM (SELECT hash(page) AS page, position FROM shown WHERE position IS NOT NULL)
               GROUP BY page, position HAVING count(*) > 1)"""
    )


def run_positions_on(database: Database) -> int:
    """A later batch that shares hardly any item with the earlier ones is no retry, but what scrolling has loaded.

    Its positions go on after theirs, by its `shift`. Gives the number of such pages.
    """
    if not database.value("SELECT count(*) FROM shared"):
        return 0
    database.run(
        f"""CREATE TABLE scrolled AS
           WITH marked AS (
               SELECT *, position <= lag(position) OVER in_order AND time > lag(time) OVER in_order AS starts_again
               FROM shared WINDOW in_order AS (PARTITION BY page, page_number, list ORDER BY time, position, row)),
           batched AS (
               SELECT *, count(*) FILTER (starts_again) OVER in_order AS batch
               FROM marked WINDOW in_order AS (PARTITION BY page, page_number, list ORDER BY time, position, row)),
           compared AS (
               SELECT *, batch > min(batch) OVER (PARTITION BY page, page_number, list, item) AS was_shown
               FROM batched),
           batches AS (
               SELECT page, page_number, list, batch, min(position) AS first, max(position) - first + 1 AS length
               FROM compared GROUP BY page, page_number, list, batch
               QUALIFY max(avg(was_shown::INT)) OVER (PARTITION BY page, page_number, list) <= {_SHOWN_AGAIN_SHARE}),
           shifts AS (
               SELECT *, first_value(first) OVER in_order + sum(length) OVER in_order - length - first AS shift
               FROM batches WINDOW in_order AS (PARTITION BY page, page_number, list ORDER BY batch))
           SELECT row, b.page, s.shift FROM batched b JOIN shifts s
           ON (b.page, b.page_number, b.list, b.batch) IS NOT DISTINCT FROM (s.page, s.page_number, s.list, s.batch)
           WHERE s.shift > 0"""
    )
    for table in ("shown", "shared"):
        database.run(
            f"""UPDATE {table} SET position = position + scrolled.shift, shift = scrolled.shift
                FROM scrolled WHERE {table}.row = scrolled.row"""
        )
    return int(database.value("SELECT count(DISTINCT page) FROM scrolled"))


def name_second_lists(database: Database) -> None:
    """`list` stays only where a page has several that each run from the top. Each is a page of its own."""
    several = f"""SELECT page FROM (
                      SELECT page, page_number, min(position) AS first, count(DISTINCT position) AS length,
                             length = max(position) - first + 1 AS has_no_gaps,
                             count(DISTINCT item) < (1 - {_SHOWN_AGAIN_SHARE}) * length AS is_reordered
                      FROM shared GROUP BY page, page_number, list)
                  GROUP BY page, page_number
                  HAVING count(*) > 1 AND bool_and(has_no_gaps AND NOT is_reordered) AND min(first) = max(first)"""
    for table in ("shown", "shared"):
        database.run(f"UPDATE {table} SET list = NULL WHERE list IS NOT NULL AND page NOT IN ({several})")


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
               WINDOW latest AS (
                   PARTITION BY page, page_number, list, position ORDER BY time DESC NULLS LAST, row DESC)),
           reordered AS (
               SELECT page FROM shared GROUP BY page, page_number, list, item HAVING min(position) < max(position)),
           retried AS (SELECT page FROM numbered WHERE is_other AND (is_earlier OR page IN (FROM reordered)))
           SELECT row, page FROM numbered WHERE age > 1 AND page IN (FROM retried)"""
    )
    for table in ("shown", "shared"):
        database.run(f"DELETE FROM {table} WHERE row IN (SELECT row FROM replaced)")
    return int(database.value("SELECT count(DISTINCT page) FROM replaced"))


def drop_repeated_rows(database: Database) -> int:
    """A row that was logged twice has the same page, item and position."""
    repeats = "SELECT row FROM shared QUALIFY row > min(row) OVER (PARTITION BY page, list, item, position)"
    return int(database.value(f"DELETE FROM shown WHERE row IN ({repeats})"))


def count_reused_ids(database: Database) -> int:
    """Ids that name other page views on other days."""
    reused = f"SELECT 1 FROM shared GROUP BY page HAVING max(time) - min(time) > {_REUSED_AFTER_DAYS}"
    return int(database.value(f"SELECT count(*) FROM ({reused})"))
