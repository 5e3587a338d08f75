"""What each row's orders were paid, less their refunds."""

import logging

from slaterank.config.events import AmountPer
from slaterank.errors import DataError
from slaterank.io.database import Database
from slaterank.logs.tables.events import BASKET, EventReader
from slaterank.logs.tables.statuses import REFUND

log = logging.getLogger(__name__)

_MOST = 0.8  # of the orders that could show a pattern
_FEWEST_ORDERS = 3  # that show one, where no prices confirm it
_NEAR = 0.3  # in logarithms: an amount this near a price is that price, give or take a discount or the shipping
_NEAR_A_UNIT = 0.15  # the same, of one unit's price. Two units under a deep discount must not pass for one
_AT_ONCE = 1 / 24  # days, within which a full refund makes an order no sale
_ELSEWHERE = -1  # as the row of an order that has none among these pages


def set_refunds_apart(database: Database, at: int) -> None:
    """A refund is no order, and enters no history."""
    database.run(f"CREATE TABLE refunds_{at} AS FROM events_{at} WHERE status = '{REFUND}'")
    database.run(f"DELETE FROM events_{at} WHERE status = '{REFUND}'")


def settle_amounts(database: Database, at: int, reader: EventReader, amount_per: AmountPer | None, rows: int) -> None:
    """Make each amount its line's own. An export may give a unit's price, or the whole order's total, in its place.

    Without `amount_per`, only the prices can prove either. `rows` is the number of the rows that are written.
    """
    database.run(
        f"""CREATE TABLE lines AS
            WITH usual AS (SELECT item, median(price) AS price FROM shown SEMI JOIN joined_{at} USING (item) GROUP BY 1)
            SELECT j.rowid AS id, coalesce(order_id, j.user || ' ' || event_time, j.rowid::TEXT) AS basket, j.item,
                   amount, nullif(greatest(coalesce(j.price, s.price, usual.price), 0), 0) AS unit_price,
                   greatest(quantity, 1) AS units, floor(event_time) AS day, line = '{BASKET}' AS is_listed,
                   posted IS NULL AND in_time AND j.row BETWEEN 0 AND {rows - 1} AS may_be_refused
            FROM joined_{at} j LEFT JOIN shown s USING (row) LEFT JOIN usual ON j.item = usual.item"""
    )
    if amount_per == "unit" or (amount_per is None and _are_unit_prices(database)):
        log.info(f"'{reader.amount}' holds the price of one unit, and is multiplied by the quantity.")
        for table in (f"joined_{at}", f"refunds_{at}"):
            database.run(f"UPDATE {table} SET amount = amount * greatest(abs(quantity), 1)")
        return
    _list_baskets(database)
    is_total = {"order": "is_alike", "line": "false", None: "is_alike AND NOT fits_lines AND is_proven"}[amount_per]
    doubted = "may_be_refused AND is_alike AND NOT (fits_lines OR is_proven OR is_listed) AND is_pattern"
    if amount_per is None and (count := database.value(f"SELECT count(*) FROM baskets WHERE {doubted}")):
        label = reader.table.name
        raise DataError(
            f"{reader.table.origin}, column '{reader.amount}': {count:,} orders of several items have one amount for"
            " all their lines, so it may hold whole orders' totals. Say which with --amount-per order or"
            f" --amount-per line, or in the config with events.{label}.amount_per."
        )
    database.run(
        f"""CREATE TABLE shares AS
            SELECT id, basket, total * weight / sum(weight) OVER (PARTITION BY basket) AS amount
            FROM (SELECT id, basket, total, units * coalesce(unit_price, mean_price, 1) AS weight
                  FROM lines JOIN baskets b USING (basket) WHERE b.is_listed OR ({is_total}))"""
    )
    database.run(f"UPDATE joined_{at} SET amount = shares.amount FROM shares WHERE joined_{at}.rowid = id")
    if count := database.value("SELECT count(DISTINCT basket) FROM shares"):
        log.info(f"'{reader.amount}' holds the total of {count:,} orders, which their lines share by their prices.")
        _share_refunds(database, at)


def sum_amounts(database: Database, at: int, label: str, slack: float) -> dict[str, int]:
    """Make `money`. However late it is, a refund goes to its order: by the order's id, the page, or the user.

    If that order is another day's, the refund is too. One without an amount, or without an item, pays back in full.
    """
    database.run(
        f"""CREATE TABLE refunded AS
            WITH orders AS (SELECT *, coalesce(if(in_time, row, NULL), {_ELSEWHERE}) AS paid_row FROM joined_{at}),
            of_order AS (
                SELECT order_id, item, max(paid_row) AS paid_row, sum(amount) AS paid FROM orders GROUP BY ALL),
            of_page AS (SELECT page, item, max(paid_row) AS paid_row, avg(amount) AS paid FROM orders GROUP BY ALL),
            of_user AS (
                SELECT user, item, event_time, max(paid_row) AS paid_row, sum(amount) AS paid FROM orders GROUP BY ALL)
            SELECT coalesce(r.amount, -o.paid, -p.paid, -u.paid, 0) AS amount,
                   coalesce(o.paid_row, p.paid_row, u.paid_row) AS row, r.time
            FROM (SELECT *, coalesce(time + $slack, 'inf') AS latest FROM refunds_{at} WHERE item IS NOT NULL) r
            LEFT JOIN of_order o ON r.order_id = o.order_id AND r.item = o.item
            LEFT JOIN of_page p ON r.page = p.page AND r.item = p.item
            ASOF LEFT JOIN of_user u ON r.user = u.user AND r.item = u.item AND r.latest >= u.event_time
            UNION ALL
            SELECT coalesce(r.amount * o.paid / nullif(sum(o.paid) OVER (PARTITION BY r.rowid), 0), -o.paid, 0),
                   paid_row, r.time
            FROM refunds_{at} r LEFT JOIN of_order o USING (order_id) WHERE r.item IS NULL""",
        slack=slack,
    )
    database.run(
        f"""CREATE TABLE money AS
            SELECT row, round(sum(amount), 6) + 0 AS amount, count(*) - count(amount) AS unpriced
            FROM (SELECT row, amount FROM joined_{at} WHERE in_time UNION ALL SELECT row, amount FROM refunded)
            WHERE row >= 0 GROUP BY row"""
    )
    _undo_orders_refunded_at_once(database, at)
    ((refunds, orphans),) = database.rows("SELECT count(*) FILTER (row >= 0), count(*) - count(row) FROM refunded")
    unpriced = int(database.value("SELECT coalesce(sum(unpriced), 0) FROM money"))
    twins = database.value(
        f"""SELECT count(*) - count(DISTINCT (row, event_time, amount)) FROM joined_{at}
            WHERE in_time AND event_time IS NOT NULL AND coalesce(order_id, event_id, posted) IS NULL"""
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


def _undo_orders_refunded_at_once(database: Database, at: int) -> None:
    database.run(
        f"""UPDATE joined_{at} SET in_time = false WHERE row IN (
                SELECT row FROM money JOIN (SELECT row, max(time) AS refunded FROM refunded GROUP BY row) USING (row)
                JOIN (SELECT row, min(event_time) AS ordered FROM joined_{at} WHERE in_time GROUP BY row) USING (row)
                WHERE amount <= 0 AND unpriced = 0 AND refunded <= ordered + {_AT_ONCE})"""
    )


def _are_unit_prices(database: Database) -> bool:
    """Whether the lines of several units mostly have the amount that one unit has. A few lines must match exactly."""
    ((lines, near, exact),) = database.rows(
        f"""WITH priced AS (
                SELECT units, ln(amount / unit_price) AS paid FROM lines WHERE amount > 0 AND unit_price > 0),
            one_unit AS (SELECT coalesce(median(paid), 0) AS usual FROM priced WHERE units = 1)
            SELECT count(*), count(*) FILTER (abs(paid - usual) < {_NEAR_A_UNIT}), count(*) FILTER (abs(paid) < 0.001)
            FROM priced, one_unit WHERE units > 1"""
    )
    return bool(lines and (near if lines >= _FEWEST_ORDERS else exact) >= _MOST * lines)


def _list_baskets(database: Database) -> None:
    """The orders of several items. One export may be unlike the others, so a pattern may also be a single day's."""

    def holds(condition: str, among: str, fewest: int) -> str:
        fitting, all_ = (f"count(*) FILTER ({filtered})" for filtered in (condition, among))
        on_the_day = f"{fitting} >= greatest({_MOST} * {all_}, {fewest})"
        return f"{on_the_day} OR sum({fitting}) OVER () >= greatest({_MOST} * sum({all_}) OVER (), {fewest})"

    database.run(
        f"""CREATE TABLE baskets AS
            WITH several AS MATERIALIZED (
                SELECT basket, min(day) AS day, max(amount) AS total, avg(unit_price) AS mean_price,
                       coalesce(min(amount) = total AND total > 0, false) AS is_alike,
                       bool_or(may_be_refused) AS may_be_refused,
                       coalesce(bool_or(is_listed), false) AS is_listed, count(unit_price) = count(*) AS is_priced,
                       coalesce(bool_and(abs(ln(if(amount > 0, amount, NULL) / (units * unit_price))) < {_NEAR}), false)
                           AND abs(ln(greatest(total, 1e-9) / sum(units * unit_price))) > 0.01 AS fits_lines,
                       abs(ln(greatest(total, 1e-9) / sum(units * unit_price))) < {_NEAR} AS fits_total
                FROM lines GROUP BY basket HAVING min(item) < max(item)),
            patterns AS (
                SELECT day, {holds("is_alike AND is_priced AND fits_total", "is_priced", 1)} AS is_proven,
                       {holds("is_alike AND NOT fits_lines", "NOT (is_alike AND fits_lines)", _FEWEST_ORDERS)}
                           AS is_pattern
                FROM several GROUP BY day)
            SELECT s.* REPLACE (fits_lines AND NOT (is_proven AND is_priced AND fits_total) AS fits_lines),
                   is_proven, is_pattern
            FROM several s JOIN patterns p ON s.day IS NOT DISTINCT FROM p.day"""
    )


def _share_refunds(database: Database, at: int) -> None:
    """Where an order's lines held its total, so may its refund's. A line cannot pay back more than its share."""
    database.run(
        f"""UPDATE refunds_{at} r SET amount = greatest(r.amount, -paid.amount)
            FROM (SELECT basket, item, sum(shares.amount) AS amount
                  FROM shares JOIN lines USING (id, basket) GROUP BY ALL) paid
            WHERE r.order_id = paid.basket AND r.item = paid.item"""
    )
