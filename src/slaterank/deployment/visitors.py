"""Who drew a page's arm, and the pages that would let one visitor weigh much in a day."""

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.io.cast import id_column, number_column
from slaterank.io.columns import Column
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import key_column, stable_hash

_KEPT_PAGES = 20  # of a visitor's day, at least
_TIMES_THE_USUAL = 4  # pages, where the usual is the 90th percentile of the day's visitors
_KEPT_CLICKS = 3  # pages on which a visitor clicks one item. Of those with its order, one is kept


def unit_columns(config: Config) -> list[Column]:
    """The first of these that has a value drew a page's arm."""
    roles = config.columns
    return [key_column(name, optional=True) for name in (roles.visitor, roles.user, roles.page) if name]


def units_of(typed: pl.DataFrame, columns: list[Column]) -> pl.Series:
    return pl.select(pl.coalesce(typed[column.key] for column in columns)).to_series()


def unit_hashes(typed: pl.DataFrame, config: Config) -> np.ndarray:
    return stable_hash(units_of(typed, unit_columns(config)))


def excess_pages(log_file: Place, config: Config) -> pl.Series:
    """The ids of a visitor's pages beyond a day's limits. They are neither checked nor learned."""
    page, item = id_column(config.columns.page), id_column(config.columns.item)
    first, last = (number_column(config.labels[at], optional=True) for at in (0, -1))
    pages = []
    positives = []
    for typed in TypedReader(log_file, [page, item, first, last, *unit_columns(config)], config.data.csv):
        rows = pl.DataFrame({"page": typed[page.key], "item": typed[item.key], "unit": unit_hashes(typed, config)})
        is_order = (typed[last.key] > 0) & (len(config.labels) > 1)
        rows = rows.with_columns(is_click=typed[first.key] > 0, is_order=is_order)
        pages.append(rows.select("unit", "page").unique(maintain_order=True))
        positives.append(rows.filter(pl.col("is_click") | pl.col("is_order")))

    of_units = pl.concat(pages).unique(maintain_order=True).with_columns(place=pl.int_range(pl.len()).over("unit"))
    usual = of_units["unit"].unique_counts().quantile(0.9, "lower") or 0
    beyond_the_limit = of_units.filter(pl.col("place") >= max(_KEPT_PAGES, _TIMES_THE_USUAL * usual))
    clicks, orders = (pl.col(name).fill_null(False).cum_sum().over("unit", "item") for name in ("is_click", "is_order"))
    repeats = pl.concat(positives).filter((clicks > _KEPT_CLICKS) | (pl.col("is_order") & (orders > 1)))
    return pl.concat([beyond_the_limit["page"], repeats["page"]]).unique()
