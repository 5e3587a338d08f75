"""A joined day's rows as training gets them."""

from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from slaterank.clock import day_number
from slaterank.config import Config
from slaterank.deployment.layout import Deployment
from slaterank.deployment.profiles import MISDATED_DAYS
from slaterank.deployment.state import Day
from slaterank.deployment.training_plan import Part
from slaterank.deployment.visitors import excess_pages, unit_columns, unit_hashes
from slaterank.features.hashing import combine
from slaterank.io.cast import id_column, raw_column, time_column
from slaterank.io.formats.raw import find_name
from slaterank.io.output import write_table
from slaterank.io.reading import column_names
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import stable_hash

LEVEL_WEIGHT = "level_weight"  # the column that takes an unusual day's level out of what is learned
_HELD_OUT_SHARE = 0.2  # of the newest day's visitors
_HELD_OUT_PAGES = 20_000
_FEWEST_VISITORS = 5  # with fewer, pages are held out in their place


def write_part(
    deployment: Deployment, config: Config, name: str, day: Day, part: Part, needed: Collection[str], out: Place
) -> bool:
    """A copy of that part of the day's log, with each of the `needed` columns. False if it has no rows."""
    share = min(_HELD_OUT_SHARE, _HELD_OUT_PAGES / day.pages)
    rows = 0

    def chosen() -> Iterator[pl.DataFrame]:
        nonlocal rows
        for frame, units in log_frames(deployment, config, name, needed):
            is_held_out = combine(units | 1, np.array(day_number(name))) % 10_000 < 10_000 * share
            frame = frame if part == "all" else frame.filter(is_held_out == (part == "held out"))
            rows += len(frame)
            weights = _level_weights(frame, config, day)
            if config.columns.weight and (own := find_name(config.columns.weight, frame.columns)):
                weights *= frame[own].cast(pl.Float64).to_numpy()
            yield frame.with_columns(pl.Series(LEVEL_WEIGHT, weights))

    write_table(chosen(), out)
    if not rows:
        out.unlink()
    return rows > 0


def log_frames(
    deployment: Deployment, config: Config, day: str, needed: Collection[str]
) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    """The shown rows, and the hash of each one's visitor. A column that the day lacks is missing in it.

    A visitor's excess pages are left out. So are pages from the future, which would fade all the model's counts.
    """
    roles = config.columns
    file = deployment.log_file(day)
    names = column_names(file, lambda _: True)
    position = find_name(roles.position or "", names)
    absent = [name for name in needed if not find_name(name, names) and name != roles.upstream_rank]
    page = id_column(roles.page)
    time = time_column(roles.time or "time", optional=True)
    excess = excess_pages(file, config).implode()
    for typed in TypedReader(file, [page, time, *unit_columns(config), *map(raw_column, names)], config.data.csv):
        is_from_the_future = (typed[time.key] > day_number(day) + 1 + MISDATED_DAYS).fill_null(False)
        typed = typed.filter(~typed[page.key].is_in(excess) & ~is_from_the_future)
        if position and typed[f"raw:{position}"].null_count() < len(typed):
            typed = typed.filter(typed[f"raw:{position}"].is_not_null())
        frame = pl.DataFrame({name: typed[f"raw:{name}"] for name in names})
        frame = frame.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
        if roles.position and not position:  # the rows are in the order in which they were shown
            order = typed[page.key].to_frame("page").select(pl.col("page").cum_count().over("page"))
            frame = frame.with_columns(order.to_series().alias(roles.position))
        units = unit_hashes(typed, config)
        yield frame, units if len(np.unique(units)) >= _FEWEST_VISITORS else stable_hash(typed[page.key])


def _level_weights(frame: pl.DataFrame, config: Config, day: Day) -> np.ndarray:
    """Under these, each label has its usual rate. So a sale's ranking is learned, and its level is not.

    A row is weighted by how far down the funnel it got: by the usual share of such rows, over this day's.
    """
    if not day.levels:
        return np.ones(len(frame))
    rows = sum(arm.rows for arm in day.arms.values())
    todays = np.array([rows, *(day.positives[label] for label in config.labels), 0])
    usual = todays / [1, *(day.levels.get(label, 1) for label in config.labels), 1]
    stopping_today, stopping_usually = (np.maximum(-np.diff(counts), 0) + 1 for counts in (todays, usual))
    stages = np.zeros(len(frame), int)
    for stage, label in enumerate(config.labels, 1):
        stages[(frame[label] > 0).to_numpy()] = stage
    return (stopping_usually / stopping_today)[stages]
