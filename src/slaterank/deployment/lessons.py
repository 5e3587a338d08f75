"""Which version the next training goes on from, which pages it learns, and which are held out for the gate."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from slaterank.clock import day_number
from slaterank.config import Config
from slaterank.deployment.layout import Deployment
from slaterank.deployment.profiles import unit_columns, unit_hashes
from slaterank.deployment.state import Day, Lesson, State
from slaterank.features.hashing import combine
from slaterank.io.cast import id_column, raw_column
from slaterank.io.formats.raw import find_name
from slaterank.io.output import write_table
from slaterank.io.reading import column_names
from slaterank.io.storage import Place
from slaterank.io.typed import TypedReader

log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.2  # of the newest day's visitors
_HELD_OUT_PAGES = 20_000

Part = Literal["all", "held out", "the rest"]


@dataclass
class Syllabus:
    base: str  # the version to go on from
    parts: dict[str, Part]  # of each day, that are learned
    gate_day: str | None  # whose held-out visitors the gate judges on
    lessons: dict[str, Lesson]


def base_version(state: State) -> str:
    """The live one, or the last before a day that it learned with labels that no longer hold."""
    for name, version in state.lineage(state.live):
        wrong = [day for day, lesson in state.lessons(name).items() if _no_longer_holds(state.days[day], lesson)]
        if version.is_kept and not wrong:
            return name
        if name == state.live:
            log.info(f"{', '.join(sorted(wrong))} changed after it was learned, so an earlier version is continued.")
    log.warning("No version from before that is kept any more, so the live one is continued after all.")
    return state.live


def plan_lessons(state: State, base: str, replays: bool) -> Syllabus:
    """With `replays`, the network is new, and learns the latest days again."""
    learned = state.lessons(base)
    starts_after = state.versions[state.root(base)].starts_after
    parts: dict[str, Part] = {}
    for name in (name for name in state.good_days if name > starts_after):
        lesson = learned.get(name)
        if lesson is None or state.days[name].pages > lesson.pages or (replays and name in state.open_days):
            parts[name] = "all"
        elif not lesson.is_whole:
            parts[name] = "held out"
    unseen = [name for name in parts if name not in learned or not learned[name].is_whole]
    gate_day = max(unseen, default=None)
    if gate_day and parts.pop(gate_day) == "all":
        parts[gate_day] = "the rest"
    lessons = {
        name: Lesson(pages=state.days[name].pages, positives=state.days[name].positives, is_whole=part != "the rest")
        for name, part in parts.items()
    }
    return Syllabus(base, dict(sorted(parts.items())), gate_day, lessons)


def write_part(
    deployment: Deployment, state: State, config: Config, day: str, part: Part, needed: Collection[str], out: Place
) -> bool:
    """A copy of that part of the day's log, with each of the `needed` columns. False if it has no rows."""
    share = min(_HELD_OUT_SHARE, _HELD_OUT_PAGES / state.days[day].pages)
    rows = 0

    def chosen() -> Iterator[pl.DataFrame]:
        nonlocal rows
        for frame, units in log_frames(deployment, config, day, needed):
            is_held_out = combine(units | 1, np.array(day_number(day))) % 10_000 < 10_000 * share
            frame = frame if part == "all" else frame.filter(is_held_out == (part == "held out"))
            rows += len(frame)
            yield frame

    write_table(chosen(), out)
    if not rows:
        out.unlink()
    return rows > 0


def log_frames(
    deployment: Deployment, config: Config, day: str, needed: Collection[str]
) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
    """The shown rows, and the hash of each one's visitor. A column that the day lacks is missing in it."""
    roles = config.columns
    file = deployment.log_file(day)
    names = column_names(file, lambda _: True)
    position = find_name(roles.position or "", names)
    absent = [name for name in needed if not find_name(name, names) and name != roles.upstream_rank]
    columns = [id_column(roles.page), *unit_columns(config), *(raw_column(name) for name in names)]
    for typed in TypedReader(file, columns, config.data.csv):
        if position and typed[f"raw:{position}"].null_count() < len(typed):
            typed = typed.filter(typed[f"raw:{position}"].is_not_null())
        frame = pl.DataFrame({name: typed[f"raw:{name}"] for name in names})
        frame = frame.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
        if roles.position and not position:  # the rows are in the order in which they were shown
            order = typed[id_column(roles.page).key].to_frame("page").select(pl.col("page").cum_count().over("page"))
            frame = frame.with_columns(order.to_series().alias(roles.position))
        yield frame, unit_hashes(typed, config)


def _no_longer_holds(day: Day, lesson: Lesson) -> bool:
    """A day that cannot be joined again was still right as it was learned."""
    if day.decision == "rolled back" or not day.digest:
        return day.decision == "skip"
    return not day.is_good or lesson.differs_much(day.positives)
