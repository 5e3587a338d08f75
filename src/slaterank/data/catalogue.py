"""The item catalogue: one typed row per item."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from slaterank.config import Config
from slaterank.data.cast import read_typed
from slaterank.data.files import Source, describe
from slaterank.data.schema import Column, feature_columns, value_columns
from slaterank.errors import DataError


def item_columns(config: Config, widths: dict[str, int]) -> list[Column]:
    """The columns that a catalogue may supply."""
    price = [Column("number", config.columns.price)] if config.columns.price else []
    columns = [*feature_columns(config, widths), *value_columns(config), *price]
    return [column for column in columns if column.type != "history" and column.name != config.columns.item]


def read_catalogue(source: Source, config: Config, widths: dict[str, int], needed: Sequence[str] = ()) -> pl.DataFrame:
    """The item id, then whichever `item_columns` the source has. `needed` lists keys that it must have."""
    item = Column("id", config.columns.item, filled=True)
    columns = [replace(column, optional=column.key not in needed) for column in item_columns(config, widths)]
    present: set[str] = set()
    frame = pl.concat(read_typed(source, [item, *columns], config.data.csv, present))
    frame = pl.DataFrame([series for series in frame if series.name in present])
    ids = frame[item.key]
    if (repeated := ids.is_duplicated()).any():
        distinct = frame.filter(repeated).unique(maintain_order=True)[item.key]
        if len(clash := distinct.filter(distinct.is_duplicated())):
            raise DataError(
                f"{describe(source)}: item '{clash[0]}' is in the catalogue twice with different values. Keep one row."
            )
    return frame.filter(ids.is_first_distinct()).sort(item.key)


def optional_where_listed(columns: Sequence[Column], catalogue: pl.DataFrame | None) -> list[Column]:
    """A log may lack the columns that the catalogue has."""
    listed = catalogue.columns[1:] if catalogue is not None else []
    return [replace(column, optional=column.key in listed) for column in columns]


def fill_from(catalogue: pl.DataFrame | None, frame: pl.DataFrame, key: str) -> pl.Series:
    """One column of a log, with the catalogue's value wherever the log has none."""
    own = frame[key]
    if catalogue is None or key not in catalogue.columns[1:] or not own.null_count():
        return own
    listed, wanted = catalogue.to_series(0), frame[catalogue.columns[0]]
    at = listed.search_sorted(wanted).clip(0, len(listed) - 1)
    known = pl.when(listed.gather(at) == wanted).then(catalogue[key].gather(at))
    return pl.select(pl.coalesce(own, known)).to_series().alias(key)
