"""Loading files into a store, in batches small enough for a running server not to notice."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl

from slaterank.clock import DAY_SECONDS
from slaterank.config import Config
from slaterank.config.events import Event as EventSettings
from slaterank.errors import ConfigError, DataError
from slaterank.features.columns import feature_columns
from slaterank.features.kinds import FeatureSet
from slaterank.io.cast import number_column
from slaterank.io.columns import Column
from slaterank.io.database import open_database
from slaterank.io.formats.raw import fold
from slaterank.io.progress import track
from slaterank.io.reading import Source, is_stored, whole_files
from slaterank.logs.guess.sample import estimated_rows
from slaterank.logs.tables.events import SCHEMA, EventReader
from slaterank.logs.tables.fields import FieldReader
from slaterank.logs.tables.guests import shared_guest_id
from slaterank.logs.tables.repeats import settle_events
from slaterank.logs.tables.roles import Naming, Table, check_given_columns
from slaterank.logs.tables.statuses import REFUND
from slaterank.store.protocol import Event, Kind, Store

log = logging.getLogger(__name__)

_BATCH_ROWS = 2_000
_BATCH_BYTES = 1 << 20


def push(store: Store, fields: Mapping[Kind, Source], events: Mapping[str, Source], naming: Naming) -> dict[str, int]:
    """It can be repeated, since every write sets a value."""
    if not fields and not events:
        raise ConfigError("There is nothing to push. Give --items, --users or --event LABEL=FILE.")
    of_fields = {kind: Table(kind, source, naming) for kind, source in fields.items()}
    of_events = [Table(label, source, naming) for label, source in events.items()]
    tables = [*of_fields.values(), *of_events]
    check_given_columns(naming, tables)
    store.check()
    for table in (table for table in tables if not table.names):
        log.warning(f"{table.origin} has no rows, so nothing is pushed from it.")
    counts: dict[str, int] = {
        kind: _push_fields(store, kind, table) if table.names else 0 for kind, table in of_fields.items()
    }
    if counts.get("items"):
        store.mark_filled()
    return counts | {f"{table.name}_events": _push_events(store, table) if table.names else 0 for table in of_events}


def _push_fields(store: Store, kind: Kind, table: Table) -> int:
    known = _model_columns(table.naming.config) if table.naming.config else []
    reader = FieldReader(table, known)
    if not reader.columns:
        raise DataError(f"{table.origin} has no column besides the id, so there is nothing to push.")
    spellings = {column.name for column in reader.columns}
    other_spellings = dict.fromkeys(set(map(fold, spellings)) - spellings)
    table.report()
    are_changes = reader.are_changes
    total = estimated_rows([file.source for file in whole_files(table.source)]) if is_stored(table.source) else 0
    count = 0
    for batch in track(_batches(reader), f"pushing {kind}", total // _BATCH_ROWS + 1, total > 0):
        as_json = {column.name: _as_json(batch[column.key], table, column) for column in reader.columns}
        fields = pl.DataFrame(as_json).to_dicts()
        if are_changes:
            fields = [{name: value for name, value in row.items() if value is not None} for row in fields]
        elif other_spellings:  # a value that was posted under one of those is older, and would hide this one
            fields = [other_spellings | row for row in fields]
        store.write(kind, list(zip(batch.to_series(0).to_list(), fields, strict=True)))
        count += len(batch)
    return count


def _model_columns(config: Config) -> list[Column]:
    """They are checked, and go by the config's spelling of their names."""
    money = [number_column(name) for name in (*config.money.values(), config.columns.boost) if name]
    by_name = {column.name: column for column in (*money, *feature_columns(FeatureSet(config)))}
    return [replace(column, optional=True) for column in by_name.values()]


def _batches(reader: FieldReader) -> Iterator[pl.DataFrame]:
    for frame in reader:
        fitting = int(_BATCH_BYTES * len(frame) / max(frame.estimated_size(), 1))
        yield from frame.iter_slices(max(1, min(_BATCH_ROWS, fitting)))


def _as_json(series: pl.Series, table: Table, column: Column) -> pl.Series:
    """As JSON can hold it. An empty cell clears its field."""
    inner = series.dtype.inner if isinstance(series.dtype, pl.List) else series.dtype
    if inner.is_nested():
        raise DataError(f"{table.origin}, column '{column.name}': it is nested. Give its fields as columns.")
    if series.dtype.is_float():
        return pl.select(pl.when(series.is_finite()).then(series)).to_series()
    if inner.is_float():
        return series.list.eval(pl.when(pl.element().is_finite()).then(pl.element()))
    return series.replace("", None) if series.dtype == pl.String else series


def _push_events(store: Store, table: Table) -> int:
    """The events that `join` would put in a history. Without their times, a second push would double them."""
    for role in ("item", "user", "time"):
        table.require(role)
    config = table.naming.config
    reader = EventReader(table, config.events.get(table.name, EventSettings()) if config else EventSettings())
    table.report()
    count = 0
    with open_database() as database:
        database.load("events", (frame.select(*SCHEMA) for frame in reader))
        if doubt := reader.statuses.doubt():
            raise DataError(f"{table.origin}, {doubt}")
        settle_events(database, "events")
        guest = shared_guest_id(database, "FROM events", table.origin)
        database.run(f"DELETE FROM events WHERE status = '{REFUND}'")
        lacking = "user IS NULL OR user = $guest OR item IS NULL OR time IS NULL"
        if left_out := database.value(f"DELETE FROM events WHERE {lacking}", guest=guest):
            log.info(f"{left_out:,} {table.name} events have no user, item or time, and enter no history.")
        for frame in database.frames(f"SELECT user, item, round(time * {1000 * DAY_SECONDS})::BIGINT FROM events"):
            for batch in frame.iter_slices(_BATCH_ROWS):
                store.add_events([Event(table.name, *row) for row in batch.iter_rows()])
            count += len(frame)
    return count
