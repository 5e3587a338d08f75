"""A deployment's one catalogue, apart from its versions. Nothing that was logged ever enters it."""

import hashlib
import logging
from contextlib import suppress

import polars as pl

from slaterank import clock
from slaterank.config import Config
from slaterank.deployment.catalogue_check import catalogue_problem
from slaterank.deployment.configs import text_digest
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import State
from slaterank.errors import DataError, SlaterankError
from slaterank.features.catalogue import Catalogue
from slaterank.features.columns import open_catalogue
from slaterank.features.kinds import FeatureSet
from slaterank.io.arrays import table_of, table_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.io.formats.raw import find_name
from slaterank.io.reading import Source
from slaterank.io.storage import Place
from slaterank.model.ranker import Ranker
from slaterank.model.storing import read_newer_catalogue, use_catalogue
from slaterank.preparation.parse import input_files

log = logging.getLogger(__name__)

Snapshots = list[tuple[float, str]]  # from when on each served, in seconds since 1970; and its name


def current_items(deployment: Deployment, state: State, config: Config) -> pl.DataFrame | None:
    """Its raw values. Where its file is not there, `data.items` is read anew, or else the live version's stands in."""
    name = state.catalogues.current
    if name and (table := _read(deployment, name)) is not None:
        return table
    if not (name or state.catalogues.is_unread):
        return None
    live = deployment.open_version(state.live)
    own = as_table(live.encoder.catalogue) if live.encoder.catalogue else None
    with suppress(DataError):
        if config.data.items:
            listed = read_items(config.data.items, config)
            was_accepted = not state.catalogues.problem and _fingerprint(config) == state.catalogues.source
            if was_accepted or not catalogue_problem(own, listed, live):
                return merged(own, listed) if name else listed
    return own


def use_current_items(ranker: Ranker, deployment: Deployment, state: State, config: Config) -> None:
    """Give a version the deployment's catalogue, unless it was saved with that very one."""
    table = None if is_saved_with_current(state, ranker.version) else current_items(deployment, state, config)
    if table is not None:
        use_catalogue(ranker, read_newer_catalogue(ranker, items_for(ranker, table)))


def is_saved_with_current(state: State, version: str) -> bool:
    return state.catalogues.current is not None and state.versions[version].catalogue == state.catalogues.current


def items_for(ranker: Ranker, table: pl.DataFrame) -> pl.DataFrame:
    """With any of the model's features that only its own catalogue has, as a challenger's may."""
    own = ranker.encoder.catalogue
    needed = {*ranker.config.features, *ranker.config.money.values(), ranker.config.columns.boost}
    listed = [key.partition(":")[2] for key in own.keys] if own else []
    lacking = [name for name in listed if name in needed and not find_name(name, table.columns)]
    if not own or not lacking:
        return table
    own_table = as_table(own)
    return merged(pl.DataFrame([own_table[name] for name in (own_table.columns[0], *lacking)]), table)


def refresh(deployment: Deployment, state: State, config: Config, live: Ranker, accepts: bool = False) -> bool:
    """Take `data.items` up if its files have changed, unless it is far off. True if this has set it aside."""
    catalogues = state.catalogues
    current = _read(deployment, catalogues.current) if catalogues.current else None
    if current is None and (catalogues.current or catalogues.is_unread):
        current = current_items(deployment, state, config)
        make_current(deployment, state, current)
    if not config.data.items:
        catalogues.problem = None
        return False
    fingerprint = _fingerprint(config)
    if fingerprint is None or (fingerprint == catalogues.source and not (accepts and catalogues.problem)):
        return False
    catalogues.source = fingerprint
    try:
        listed = read_items(config.data.items, config)
        table = merged(current, listed)
        read_newer_catalogue(live, items_for(live, table))
        problem = None if accepts else catalogue_problem(current, listed, live)
        catalogues.problem = problem and f"{config.data.items}: {problem} Repair it, or run `daily --accept catalogue`."
    except SlaterankError as error:
        catalogues.problem = str(error)
    if not catalogues.problem:
        make_current(deployment, state, table)
    return bool(catalogues.problem)


def make_current(deployment: Deployment, state: State, table: pl.DataFrame | None) -> None:
    catalogues = state.catalogues
    if table is not None:
        data = table_to_bytes(table.rechunk().to_arrow())
        name = _name_of(data)
        write_bytes(file_of(deployment, name), data)
        if name != catalogues.current:
            catalogues.history.append((clock.now(), name))
    catalogues.is_unread = False


def items_of_day(deployment: Deployment, state: State, config: Config, day: str) -> pl.DataFrame | None:
    """The catalogues that served it, each with its `valid_from`. The current one stands in for one that is gone.

    Vectors are large and hold no outcome, so they are left out, and training reads the latest.
    """
    used = [config.columns.item, config.columns.product or "", *config.money.values()]
    used += [name for name, feature in config.features.items() if feature.kind != "vector"]
    frames = []
    for since, name in snapshots_of_day(state, day):
        table = _read(deployment, name)
        table = current_items(deployment, state, config) if table is None else table
        columns = [] if table is None else [column for column in table if find_name(column.name, used)]
        if len(columns) > 1:
            frames.append(pl.DataFrame(columns).with_columns(valid_from=float(since)))
    return pl.concat(frames, how="diagonal_relaxed") if frames else None


def snapshots_of_day(state: State, day: str) -> Snapshots:
    """The first also holds for the days before it was deployed."""
    start = clock.day_number(day) * clock.DAY_SECONDS
    found: Snapshots = []
    for at, (time, name) in enumerate(state.catalogues.history):
        if not at or time <= start:
            found = [(0, name)]
        elif time < start + clock.DAY_SECONDS:
            found.append((time, name))
    return found


def file_of(deployment: Deployment, name: str) -> Place:
    return deployment.catalogues / f"{name}.parquet"


def read_items(source: Source, config: Config) -> pl.DataFrame:
    return as_table(open_catalogue(source, config, FeatureSet(config)))


def as_table(catalogue: Catalogue) -> pl.DataFrame:
    """Under the columns' own names, with the id first."""
    columns = {series.name.partition(":")[2]: series for series in pl.DataFrame(table_of(catalogue.to_bytes()))}
    return pl.DataFrame(columns)


def merged(table: pl.DataFrame | None, newer: pl.DataFrame) -> pl.DataFrame:
    """An empty cell clears a value. No item and no column is dropped, so a recall outlasts a partial feed."""
    if table is None:
        return newer
    key = table.columns[0]
    newer = newer.rename({name: find_name(name, table.columns) or name for name in newer.columns})
    for name in [name for name in newer.columns if name in table and table[name].dtype != newer[name].dtype]:
        if common := _common_type(table[name].dtype, newer[name].dtype):
            table, newer = (frame.with_columns(frame[name].cast(common)) for frame in (table, newer))
        else:
            table = table.drop(name)
    added = [name for name in newer.columns if name not in table]
    table = table.with_columns(pl.lit(None, newer[name].dtype).alias(name) for name in added)
    return table.update(newer, on=key, how="full", include_nulls=True) if newer.width > 1 else table


def _common_type(one: pl.DataType, other: pl.DataType) -> pl.DataType | None:
    if one == pl.List and other == pl.List:
        return pl.List(pl.String)
    if one.is_nested() or other.is_nested():
        return None
    return pl.Float64() if one.is_numeric() and other.is_numeric() else pl.String()


def _read(deployment: Deployment, name: str) -> pl.DataFrame | None:
    """None if its file is gone or damaged. A name is the checksum of its file."""
    with suppress(FileNotFoundError):
        data = file_of(deployment, name).read_bytes()
        return pl.DataFrame(table_of(data)) if _name_of(data) == name else None
    return None


def _name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _fingerprint(config: Config) -> str | None:
    """Of the files of `data.items`. None if they cannot be seen from here."""
    try:
        return text_digest(str(input_files(config.data.items)))
    except DataError as error:
        log.warning(f"The catalogue is not refreshed from data.items: {error}")
        return None
