"""What each row's orders were paid, less their refunds. A refund is an event with a negative amount."""

import logging

from slaterank.io.database import Database

log = logging.getLogger(__name__)


def set_refunds_apart(database: Database, at: int) -> None:
    """A refund is no order, and enters no history."""
    database.run(f"CREATE TABLE refunds AS FROM events_{at} WHERE amount < 0")
    database.run(f"DELETE FROM events_{at} WHERE amount < 0")


def sum_amounts(database: Database, at: int, label: str, slack: float) -> dict[str, int]:
    """Make `money`. However late it is, a refund goes to its order: by the order's id, the page, or the user.

    If that order is another day's, the refund is too.
    """
    database.run(
        f"""CREATE TABLE refunded AS
            WITH orders AS (SELECT *, coalesce(if(in_time, row, NULL), -1) AS paid_row FROM joined_{at}),
            of_order AS (SELECT order_id, item, max(paid_row) AS paid_row FROM orders GROUP BY ALL),
            of_page AS (SELECT page, item, max(paid_row) AS paid_row FROM orders GROUP BY ALL),
            of_user AS (SELECT user, item, own_time, max(paid_row) AS paid_row FROM orders GROUP BY ALL)
            SELECT r.amount, coalesce(o.paid_row, p.paid_row, u.paid_row) AS row
            FROM (SELECT *, coalesce(time + $slack, 'inf') AS latest FROM refunds) r
            LEFT JOIN of_order o ON r.order_id = o.order_id AND r.item = o.item
            LEFT JOIN of_page p ON r.page = p.page AND r.item = p.item
            ASOF LEFT JOIN of_user u ON r.user = u.user AND r.item = u.item AND r.latest >= u.own_time""",
        slack=slack,
    )
    database.run(
        f"""CREATE TABLE money AS
            SELECT row, sum(amount) AS amount, count(*) - count(amount) AS unpriced
            FROM (SELECT row, amount FROM joined_{at} WHERE in_time UNION ALL SELECT row, amount FROM refunded)
            WHERE row >= 0 GROUP BY row"""
    )
    ((refunds, orphans),) = database.rows("SELECT count(*) FILTER (row >= 0), count(*) - count(row) FROM refunded")
    unpriced = int(database.value("SELECT coalesce(sum(unpriced), 0) FROM money"))
    twins = database.value(
        f"""SELECT count(*) - count(DISTINCT (row, own_time, amount, order_id)) FROM joined_{at}
            WHERE in_time AND own_time IS NOT NULL"""
    )
    if orphans:
        log.warning(f"{label}: {orphans:,} refunds have no earlier order of their item, and are left out.")
    if unpriced:
        log.warning(f"{label}: {unpriced:,} events have no amount, and count with the price that was shown.")
    if twins:
        log.warning(
            f"{label}: {twins:,} events repeat another's row, time and amount, and each adds its amount."
            " If they were sent twice, give them an `event_id`, by which a repeat counts once."
        )
    return {"refunds": refunds, "orphan_refunds": orphans}
