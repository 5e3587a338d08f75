"""The item catalogue: one typed row per item."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.io.cast import read_typed
from slaterank.io.files import Source, describe
from slaterank.io.schema import Column, feature_columns, value_columns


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


def fill_from(catalogue: pl.DataFrame | None, frame: pl.DataFrame, *keys: str) -> Iterator[pl.Series]:
    """Columns of a log, with the catalogue's value wherever the log has none."""
    if catalogue is None:
        yield from map(frame.get_column, keys)
        return
    listed, wanted, known = catalogue.to_series(0), frame[catalogue.columns[0]], set(catalogue.columns[1:])
    at = listed.search_sorted(wanted).clip(0, len(listed) - 1)
    at = pl.select(pl.when(listed.gather(at) == wanted).then(at)).to_series()
    for own in map(frame.get_column, keys):
        if own.name in known and own.null_count():
            yield pl.select(pl.coalesce(own, catalogue[own.name].gather(at))).to_series()
        else:
            yield own
