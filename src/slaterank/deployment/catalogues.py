"""A deployment's catalogue: the snapshots that days are joined with, and the next version's."""

import hashlib
import logging
from dataclasses import replace

import polars as pl

from slaterank.clock import DAY_SECONDS, day_number
from slaterank.config import Config
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import State
from slaterank.errors import DataError
from slaterank.features.catalogue import Catalogue
from slaterank.features.columns import open_catalogue
from slaterank.features.kinds import FeatureSet
from slaterank.io.arrays import table_of, table_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.io.cast import cell_column
from slaterank.io.reading import fetched
from slaterank.io.typed import TypedReader
from slaterank.logs.roles import item_column
from slaterank.model.ranker import Ranker
from slaterank.preparation.parse import input_files

log = logging.getLogger(__name__)

Snapshots = list[tuple[float, str]]  # from when on each served, in seconds since 1970; and its name


def write_snapshot(deployment: Deployment, ranker: Ranker) -> str | None:
    """Of the columns that a log gets. Vectors are large and hold no outcome, so training reads the latest."""
    if ranker.encoder.catalogue is None:
        return None
    config = ranker.config
    table = as_table(ranker.encoder.catalogue)
    used = {config.columns.item, config.columns.product, *config.money.values()}
    used |= {name for name, feature in config.features.items() if feature.kind != "vector"}
    names = [name for name in table.columns if name in used]
    if len(names) < 2:
        return None
    data = table_to_bytes(pl.DataFrame([table[name] for name in names]).to_arrow())
    name = hashlib.sha256(data).hexdigest()[:12]
    write_bytes(deployment.catalogues / f"{name}.parquet", data)
    return name


def snapshots_of_day(state: State, day: str) -> Snapshots:
    """The first version's also holds for the days before it was deployed."""
    start = day_number(day) * DAY_SECONDS
    found: Snapshots = []
    for at, (time, version) in enumerate(state.promotions):
        name = state.versions[version].catalogue
        if not at or time <= start:
            found = [(0, name)] if name else []
        elif name and time < start + DAY_SECONDS and (not found or found[-1][1] != name):
            found.append((time, name))
    return found


def snapshots_table(deployment: Deployment, snapshots: Snapshots) -> pl.DataFrame | None:
    files = [(since, deployment.catalogues / f"{name}.parquet") for since, name in snapshots]
    frames = [
        pl.DataFrame(table_of(file.read_bytes())).with_columns(valid_from=float(since))
        for since, file in files
        if file.exists()  # it does not for a day that turns up after a month
    ]
    return pl.concat(frames, how="diagonal_relaxed") if frames else None


def items_fingerprint(config: Config) -> str | None:
    """Of the files of `data.items`. None if they cannot be seen from here."""
    try:
        return hashlib.sha256(str(input_files(config.data.items)).encode()).hexdigest()[:16]
    except DataError as error:
        log.warning(f"The catalogue is not refreshed from data.items: {error}")
        return None


def next_catalogue(
    deployment: Deployment, state: State, config: Config, live: Ranker, days: list[str], reads_items: bool
) -> pl.DataFrame | None:
    """The live one, with the item values that `days` served, and then with `data.items`. No item is ever dropped."""
    catalogue = live.encoder.catalogue
    table = as_table(catalogue) if catalogue else None
    for day in days:
        if catalogue and table is not None:
            table = _updated(table, _served_changes(deployment, state, live, catalogue, day))
    if reads_items:
        listed = as_table(open_catalogue(config.data.items, config, FeatureSet(config)))
        table = listed if table is None else _updated(table, listed, nulls_clear=True)
    return table


def as_table(catalogue: Catalogue) -> pl.DataFrame:
    """Under the columns' own names, with the id first."""
    columns = {series.name.partition(":")[2]: series for series in pl.DataFrame(table_of(catalogue.to_bytes()))}
    return pl.DataFrame(columns)


def _served_changes(deployment: Deployment, state: State, live: Ranker, catalogue: Catalogue, day: str) -> pl.DataFrame:
    """Each item's last logged value in each of the catalogue's columns, which a request or the store brought."""
    config = live.config
    item = item_column(config)
    typed = {parser.column.key: replace(parser.column, optional=True) for parser in live.encoder.parsers}
    columns = {
        column.name: column
        for column in (typed.get(key) or cell_column(key.partition(":")[2]) for key in catalogue.keys)
    }

    def last_values(frame: pl.DataFrame) -> pl.DataFrame:
        return frame.group_by(item.key, maintain_order=True).agg(pl.all().drop_nulls().last())

    latest = None
    with fetched(deployment.served / day) as pages:
        for frame in TypedReader(
            pages, [replace(item, optional=True, filled=False), *columns.values()], config.data.csv
        ):
            latest = last_values(frame if latest is None else pl.concat([latest, frame], how="vertical_relaxed"))
    assert latest is not None
    changes = pl.DataFrame(
        {item.name: latest[item.key], **{name: latest[column.key] for name, column in columns.items()}}
    )
    served = snapshots_table(deployment, snapshots_of_day(state, day))
    for name in config.money.values():  # the server also logs the catalogue's own money, which is no change
        if served is not None and name in served and name in changes:
            is_listed = changes[[item.name, name]].to_struct().is_in(served[[item.name, name]].to_struct().implode())
            changes = changes.with_columns(changes[name].set(is_listed, None))
    return changes.drop_nulls(item.name)


def _updated(table: pl.DataFrame, newer: pl.DataFrame, nulls_clear: bool = False) -> pl.DataFrame:
    key = table.columns[0]
    names = [
        column.name for column in newer if column.name != key and (nulls_clear or column.null_count() < len(column))
    ]
    if not names:
        return table
    newer = pl.DataFrame([newer[name] for name in (key, *names)])
    for name in (name for name in names if name in table and table[name].dtype != newer[name].dtype):
        is_list = table[name].dtype == pl.List and newer[name].dtype == pl.List
        if is_list or not (table[name].dtype.is_nested() or newer[name].dtype.is_nested()):
            are_numbers = table[name].dtype.is_numeric() and newer[name].dtype.is_numeric()
            common = pl.List(pl.String) if is_list else pl.Float64 if are_numbers else pl.String
            table, newer = (frame.with_columns(frame[name].cast(common)) for frame in (table, newer))
        else:
            table, newer = (table.drop(name), newer) if nulls_clear else (table, newer.drop(name))
    table = table.with_columns(
        pl.lit(None, newer[name].dtype).alias(name) for name in newer.columns if name not in table
    )
    return table.update(newer, on=key, how="full", include_nulls=nulls_clear)
