"""Loading files into a store, in batches small enough for a running server not to notice."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl

from slaterank.config import Config, Csv
from slaterank.errors import ConfigError, DataError, nearest
from slaterank.features.columns import feature_columns
from slaterank.features.kinds import FeatureSet
from slaterank.io.cast import id_column, number_column, raw_column, time_column
from slaterank.io.columns import Column
from slaterank.io.discovery import format_of
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.notation import DAY_SECONDS
from slaterank.io.progress import track
from slaterank.io.reading import Source, column_names, describe, is_stored, whole_files
from slaterank.io.typed import TypedReader
from slaterank.logs.guess.roles import named
from slaterank.logs.guess.sample import estimated_rows
from slaterank.logs.pages import key_column
from slaterank.store.protocol import Event, Kind, Store

log = logging.getLogger(__name__)

_BATCH_CELLS = 6_000  # Redis answers nobody else during a batch


def push(
    store: Store, tables: Mapping[Kind, Source], events: Mapping[str, Source], config: Config | None
) -> dict[str, int]:
    """It can be repeated, since every write sets a value."""
    if not tables and not events:
        raise ConfigError("There is nothing to push. Give --items, --users or --event LABEL=FILE.")
    store.check()
    counts: dict[str, int] = {}
    for kind, source in tables.items():
        counts[kind] = _push_fields(store, kind, _Table(source, config))
    for label, source in events.items():
        counts[f"{label}_events"] = _push_events(store, label, _Table(source, config))
    return counts


class _Table:
    def __init__(self, source: Source, config: Config | None) -> None:
        self.source = source
        self.config = config
        self.names = column_names(source, self._is_header, every_row=True)

    def role(self, role: str) -> str | None:
        configured = getattr(self.config.columns, role) if self.config else None
        return find_name(configured or "", self.names) or next(iter(named(role, self.names)), None)

    def required(self, role: str) -> str:
        if name := self.role(role):
            return name
        raise DataError(
            f"{describe(self.source)} has no {role} column. Call it {role}_id, or name it in a --config."
            f" {nearest(f'{role}_id', self.names)}"
        )

    def batches(self, columns: list[Column], title: str) -> Iterator[pl.DataFrame]:
        """With the columns in that order."""
        rows = max(1, _BATCH_CELLS // len(columns))
        reader = TypedReader(self.source, columns, self.config.data.csv if self.config else Csv())
        frames = (pl.DataFrame([frame[column.key] for column in columns]) for frame in reader)
        total = estimated_rows([own.source for own in whole_files(self.source)]) if is_stored(self.source) else 0
        return track(
            (part for frame in frames for part in frame.iter_slices(rows)), title, total // rows + 1, total > 0
        )

    @property
    def leaves_out_nulls(self) -> bool:
        """A JSON line names only some fields, and the readers cannot tell the others from nulls."""
        return is_stored(self.source) and any(format_of(own.source) == "json" for own in whole_files(self.source))

    def _is_header(self, cells: set[str]) -> bool:
        roles = [self.config.columns.item, self.config.columns.user or ""] if self.config else []
        return bool(named("item", cells) or named("user", cells)) or not cells.isdisjoint(map(fold, roles))


def _push_fields(store: Store, kind: Kind, table: _Table) -> int:
    key = table.required("item" if kind == "items" else "user")
    columns = _field_columns(table, key)
    id_of_row = id_column(key, filled=True) if kind == "items" else key_column(key)
    leaves_out_nulls = table.leaves_out_nulls
    count = 0
    for batch in table.batches([id_of_row, *columns], f"pushing {kind}"):
        batch = batch.drop_nulls(id_of_row.key)
        fields = pl.DataFrame({column.name: _plain(batch[column.key], table, column) for column in columns}).to_dicts()
        if leaves_out_nulls:
            fields = [{name: value for name, value in own.items() if value is not None} for own in fields]
        store.write(kind, list(zip(batch.to_series(0).to_list(), fields, strict=True)))
        count += len(batch)
    return count


def _field_columns(table: _Table, key: str) -> list[Column]:
    """With a config, the model's columns are checked, and go by the config's spelling of their names."""
    known = {}
    if config := table.config:
        money = [number_column(name) for name in (*config.money.values(), config.columns.boost) if name]
        known = {fold(column.name): column for column in (*money, *feature_columns(FeatureSet(config)))}
    columns = [replace(known.get(fold(name), raw_column(name)), optional=True) for name in table.names if name != key]
    if not columns:
        raise DataError(f"{describe(table.source)} has no column besides '{key}', so there is nothing to push.")
    if unusual := [own.name for own in columns if own.name != fold(own.name) and fold(own.name) not in known]:
        log.warning(
            f"{describe(table.source)}: '{unusual[0]}' is stored as it is spelled, and the model or a rule must spell"
            " it just so. With --config, the model's columns get the config's spelling."
        )
    return columns


def _plain(series: pl.Series, table: _Table, column: Column) -> pl.Series:
    """As JSON can hold it. An empty cell clears its field."""
    inner = series.dtype.inner if isinstance(series.dtype, pl.List) else series.dtype
    if inner.is_nested():
        raise DataError(f"{describe(table.source)}, column '{column.name}': it is nested. Give its fields as columns.")
    if series.dtype.is_float():
        return pl.select(pl.when(series.is_finite()).then(series)).to_series()
    if inner.is_float():
        return series.list.eval(pl.when(pl.element().is_finite()).then(pl.element()))
    return series.replace("", None) if series.dtype == pl.String else series


def _push_events(store: Store, label: str, table: _Table) -> int:
    columns = [key_column(table.required("user")), id_column(table.required("item"), filled=True)]
    times = [name for name in table.names if fold(name).endswith(("_at", "_time", "_ts", "_timestamp"))]
    if not (time_name := table.role("time") or next(iter(times), None)):
        log.warning(f"{describe(table.source)} has no time column, so its events count as having happened now.")
    now = time.time() / DAY_SECONDS
    count = anonymous = 0
    for batch in table.batches([*columns, time_column(time_name or "", optional=True)], f"pushing {label}"):
        users, items, days = batch.drop_nulls(columns[0].key)
        moments = (days.fill_null(now) * (1000 * DAY_SECONDS)).round().cast(pl.Int64)
        rows = zip(users.to_list(), items.to_list(), moments.to_list(), strict=True)
        store.add_events([Event(label, *row) for row in rows])
        count += len(users)
        anonymous += len(batch) - len(users)
    if anonymous:
        log.info(f"{anonymous:,} {label} events have no user, and enter no history.")
    return count
