"""A day's log as the experiments count it: by visitor, with orders capped and crawlers left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.config.policy import MAIN, UPSTREAM
from slaterank.deployment.visitors import unit_columns, units_of
from slaterank.evaluation.slices import MISSING_SLICE
from slaterank.evaluation.sums import order_cap
from slaterank.io.cast import id_column, number_column, time_column
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import key_column, stable_hash
from slaterank.logs.roles import ARM

PAGE_VIEWS = "page_views"
_CRAWLER_PAGES = 100  # in a day, at least
_CRAWLER_FACTOR = 20  # times the pages of the day's 90th percentile of visitors


@dataclass
class Rows:
    """Each page's first row, and every row with a value. All the arrays have one entry a row."""

    visitors: np.ndarray  # hashes
    arms: np.ndarray
    times: np.ndarray  # days since 1970, or NaN
    values: dict[str, np.ndarray]  # per metric
    slices: np.ndarray | None = None
    upstream_arms: Sequence[str] = ()

    def take(self, chosen: np.ndarray) -> "Rows":
        values = {name: column[chosen] for name, column in self.values.items()}
        slices = None if self.slices is None else self.slices[chosen]
        return Rows(self.visitors[chosen], self.arms[chosen], self.times[chosen], values, slices, self.upstream_arms)


@dataclass
class Reading:
    """What `abtest` may ask for in place of the deployment's own."""

    unit: str = ""
    arm: str = ARM
    by: str | None = None
    columns: Sequence[str] = field(default_factory=list)  # to sum, besides the usual metrics


def money_columns(config: Config) -> dict[str, str]:
    """Per metric, the log's column with what an ordered row earned."""
    return {name: name if name == "gmv" else f"earned_{name}" for name in config.money}


def usual_metrics(config: Config) -> list[str]:
    """The first is the headline: GMV or, without prices, the last label."""
    return [*money_columns(config), *reversed(config.labels), PAGE_VIEWS]


def read_rows(log_file: Place, config: Config, reading: Reading) -> Rows:
    units = [key_column(reading.unit)] if reading.unit else unit_columns(config)
    usual = money_columns(config) | {label: label for label in config.labels}
    metrics = {name: number_column(column, optional=True) for name, column in usual.items()}
    metrics |= {name: number_column(name) for name in reading.columns}
    keys = {
        "@page": id_column(config.columns.page),
        "@arm": id_column(reading.arm, optional=reading.arm == ARM),
        "@model": id_column("model", optional=True),
        "@slice": id_column(reading.by or "@none", optional=not reading.by),
        "@time": time_column(config.columns.time or "time", optional=True),
    }
    is_first_row = pl.struct("@page", "@slice").is_first_distinct()
    has_value = pl.any_horizontal(pl.col(name) != 0 for name in metrics)
    frames = []
    for typed in TypedReader(log_file, [*keys.values(), *metrics.values(), *units], config.data.csv):
        columns = {name: typed[column.key] for name, column in keys.items()}
        columns |= {name: typed[column.key].fill_nan(None).fill_null(0) for name, column in metrics.items()}
        frame = pl.DataFrame(columns | {"@unit": units_of(typed, units)})
        frames.append(frame.drop_nulls("@unit").filter(is_first_row | has_value))
    frame = pl.concat(frames).with_columns(pl.col("@arm").fill_null(MAIN))

    values = {name: frame[name].to_numpy().astype(float) for name in metrics}
    values |= {label: (values[label] > 0).astype(float) for label in config.labels}
    values[PAGE_VIEWS] = frame.select(is_first_row).to_series().to_numpy().astype(float)
    return Rows(
        visitors=stable_hash(frame["@unit"]),
        arms=frame["@arm"].to_numpy().astype(str),
        times=frame["@time"].to_numpy().astype(float),
        values=values,
        slices=frame["@slice"].fill_null(MISSING_SLICE).to_numpy().astype(str) if reading.by else None,
        upstream_arms=frame.filter(pl.col("@model") == UPSTREAM)["@arm"].unique().sort().to_list(),
    )


def without_crawlers(rows: Rows) -> tuple[Rows, int]:
    """And how many visitors that leaves out."""
    if not len(rows.visitors):
        return rows, 0
    _, visitor_of_row = np.unique(rows.visitors, return_inverse=True)
    pages = np.bincount(visitor_of_row, rows.values[PAGE_VIEWS])
    is_crawler = pages > max(_CRAWLER_PAGES, _CRAWLER_FACTOR * np.quantile(pages, 0.9, method="lower"))
    return rows.take(~is_crawler[visitor_of_row]), int(is_crawler.sum())


def cap_orders(rows: Rows, recent_orders: dict[str, np.ndarray]) -> int:
    """In place. `recent_orders` has each amount's sizes, of this day too. Gives how many orders were capped."""
    is_capped = np.zeros(len(rows.visitors), bool)
    for name, sizes in recent_orders.items():
        cap = order_cap(sizes)
        is_capped |= np.abs(rows.values[name]) > cap
        rows.values[name] = rows.values[name].clip(-cap, cap)
    return int(is_capped.sum())
