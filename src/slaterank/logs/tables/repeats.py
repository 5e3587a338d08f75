"""Counting each event once, and voiding what was cancelled. This needs a whole table, so DuckDB does it."""

from slaterank.io.database import Database
from slaterank.logs.tables.statuses import CANCELLED, NO_SALE, REFUND, RETURNED, SALE, UNKNOWN

_RETRY_DAYS = 1 / 24  # within which an event without an id is a retry, and no second purchase
_MOST = 0.8
_FEWEST_CHANGES = 2  # one may be a shopper's second order
_LINE = "order_id, item, line"


def settle_events(database: Database, table: str) -> None:
    """Afterwards each row of `table` is one sale or other event, or a refund whose amount is negative or unknown."""
    ((ids, orders, posted, statuses),) = database.rows(
        f"SELECT count(event_id), count(order_id), count(posted), count(*) FILTER (status != '{SALE}') FROM {table}"
    )
    if ids:  # a retry may have got a later time
        _keep_first(database, table, "event_id IS NOT NULL", "event_id, item, line, amount, status", "(time, rowid)")
    if posted:
        database.run(
            f"""DELETE FROM {table} WHERE rowid IN (
                    SELECT rowid FROM {table} WHERE posted IS NOT NULL AND event_id IS NULL
                    QUALIFY time - lag(time) OVER (PARTITION BY posted, item ORDER BY time, rowid) <= {_RETRY_DAYS})"""
        )
    if statuses:
        orders += _link_changes_without_ids(database, table)
        _apply_statuses(database, table)
    if orders:
        _drop_repeated_lines(database, table)


def _keep_first(database: Database, table: str, among: str, alike: str, order: str) -> None:
    database.run(
        f"""DELETE FROM {table} WHERE rowid IN (
                SELECT rowid FROM {table} WHERE {among}
                QUALIFY rank() OVER (PARTITION BY {alike} ORDER BY {order}) > 1)"""
    )


def _link_changes_without_ids(database: Database, table: str) -> int:
    """Where cancelled and returned rows mostly repeat an earlier sale, they are changes of it. Such rows get one id."""
    is_change = f"e.order_id IS NULL AND e.status IN ('{CANCELLED}', '{RETURNED}')"
    database.run(
        f"""CREATE OR REPLACE TABLE changes AS
            SELECT e.rowid AS change, s.id AS sale FROM {table} e
            ASOF LEFT JOIN (SELECT rowid AS id, * FROM {table} WHERE order_id IS NULL AND status = '{SALE}') s
                ON e.user = s.user AND e.item = s.item AND coalesce(e.amount, 0) = coalesce(s.amount, 0)
                AND e.time >= s.time
            WHERE {is_change}"""
    )
    ((changes, linked),) = database.rows("SELECT count(*), count(sale) FROM changes")
    if linked < max(_FEWEST_CHANGES, _MOST * changes):
        return 0
    return int(
        database.value(
            f"""UPDATE {table} SET order_id = 'sale ' || sale
                FROM (SELECT DISTINCT unnest([change, sale]) AS id, sale FROM changes WHERE sale IS NOT NULL)
                WHERE {table}.rowid = id"""
        )
    )


def _apply_statuses(database: Database, table: str) -> None:
    """An export may hold each order's last state, or a row for every change of it."""
    sold = f"SELECT 1 FROM {table} s WHERE s.order_id = e.order_id AND s.item = e.item AND s.status = '{SALE}'"
    database.run(
        f"""DELETE FROM {table} e WHERE status IN ('{CANCELLED}', '{NO_SALE}') OR EXISTS (
                SELECT 1 FROM {table} c WHERE c.status = '{CANCELLED}' AND c.order_id = e.order_id
                AND (c.item IS NULL OR c.item = e.item AND c.line IS NOT DISTINCT FROM e.line)
                AND coalesce(c.time > e.time OR (c.time = e.time AND c.file > e.file), true))"""
    )
    database.run(
        f"""INSERT INTO {table} SELECT * REPLACE ('{SALE}' AS status) FROM {table} e
            WHERE status = '{RETURNED}' AND coalesce(amount >= 0, true) AND NOT EXISTS ({sold})"""
    )
    database.run(
        f"UPDATE {table} SET status = '{REFUND}', amount = -abs(amount) WHERE status IN ('{REFUND}', '{RETURNED}')"
    )


def _drop_repeated_lines(database: Database, table: str) -> None:
    """A line that comes again later, in another export or with another status counts once.

    Two that are alike in all that, such as two sizes, both count.
    One unit may come back today and another next week, so a refund is a repeat only within the same day.
    """
    first_sent = "(time, if(posted IS NULL, file, 0), state)"
    is_sale = f"order_id IS NOT NULL AND status IN ('{SALE}', '{UNKNOWN}')"
    _keep_first(database, table, is_sale, f"{_LINE}, amount", first_sent)
    is_refund = f"order_id IS NOT NULL AND status = '{REFUND}'"
    _keep_first(database, table, is_refund, f"{_LINE}, amount, floor(time)", first_sent)
    # Some shops add an empty child line for an item's variant.
    _keep_first(database, table, is_sale, "order_id, item", "amount IS NULL")
