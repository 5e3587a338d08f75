"""Values as they stood at a page's time, for `join --items` and `convert`."""

from collections.abc import Sequence

from slaterank.io.database import Database


def make_versions(database: Database, table: str, records: str, columns: Sequence[str], are_changes: bool) -> None:
    """`records` selects a key, a time, a number that orders them, and the `columns`.

    A change names only the fields that changed, while a snapshot's empty field is empty. No time means always.
    """
    values = [f"last_value({name} IGNORE NULLS) OVER so_far AS {name}" if are_changes else name for name in columns]
    database.run(
        f"""CREATE TABLE {table} AS SELECT key, since, {", ".join(values)}
            FROM (SELECT *, coalesce(time, '-inf') AS since FROM ({records}))
            WINDOW so_far AS (PARTITION BY key ORDER BY since, number)
            QUALIFY number = max(number) OVER (PARTITION BY key, since)"""
    )


def as_of(table: str, role: str) -> str:
    """The join that gives each row of `shown s` the version of its item or user."""
    return f"ASOF LEFT JOIN {table} ON s.\"{role}\" = {table}.key AND coalesce(s.time, 'inf') >= {table}.since"
