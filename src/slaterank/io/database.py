"""A temporary DuckDB database, for joins and sums beyond memory. It is handed Arrow data, and never a user's path."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from slaterank.errors import SlaterankError
from slaterank.io.scratch import scratch_folder

MEMORY_LIMIT = "1GB"  # of DuckDB's own buffers; beyond it, work spills to the temporary folder
_THREADS = 4  # at most, since each needs a share of that memory
_LOADED_BYTES = 16 << 20  # at a time. Each statement costs some 10 ms, however few its rows
_BATCH_ROWS = 65_536


class Database:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def load(self, table: str, frames: Iterable[pl.DataFrame]) -> None:
        """Append frames that have one schema, creating the table at the first."""
        for frame in _gathered(frames):
            self._connection.register("incoming", frame.to_arrow())
            self._connection.execute(f"CREATE TABLE IF NOT EXISTS {table} AS SELECT * FROM incoming LIMIT 0")
            self._connection.execute(f"INSERT INTO {table} SELECT * FROM incoming")
            self._connection.unregister("incoming")

    def run(self, sql: str, **parameters: Any) -> None:
        self._connection.execute(sql, parameters)

    def rows(self, sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        return list(self._connection.execute(sql, parameters).fetchall())

    def value(self, sql: str, **parameters: Any) -> Any:
        return self.rows(sql, **parameters)[0][0]

    def frames(self, sql: str, starts_empty: bool = False) -> Iterator[pl.DataFrame]:
        """With `starts_empty`, the first frame has the columns and no rows."""
        reader = self._connection.sql(sql).to_arrow_reader(_BATCH_ROWS)
        if starts_empty:
            yield pl.DataFrame(reader.schema.empty_table())
        for batch in reader:
            yield pl.DataFrame(batch)


def _gathered(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting = []
    size = 0.0
    for frame in frames:
        waiting.append(frame)
        size += frame.estimated_size()
        if size > _LOADED_BYTES:
            yield pl.concat(waiting, how="vertical_relaxed", rechunk=True)
            waiting = []
            size = 0
    if waiting:
        yield pl.concat(waiting, how="vertical_relaxed", rechunk=True)


@contextmanager
def open_database() -> Iterator[Database]:
    import duckdb

    with scratch_folder() as folder:
        settings: dict[str, Any] = {"memory_limit": MEMORY_LIMIT, "threads": min(_THREADS, pl.thread_pool_size())}
        settings |= {"temp_directory": str(folder), "preserve_insertion_order": False}
        # Otherwise it would download its extensions.
        settings |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        with duckdb.connect(":memory:", config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            try:
                yield Database(connection)
            except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                raise SlaterankError(f"There is not enough memory, or room in TMPDIR: {error}") from None
