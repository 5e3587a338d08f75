"""Which version the next training goes on from, which pages it learns, and which are held out for the gate."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from slaterank.deployment.state import Day, LearnedDay, State

log = logging.getLogger(__name__)

Part = Literal["all", "held out", "the rest"]


@dataclass
class TrainingPlan:
    base: str  # the version to go on from
    parts: dict[str, Part]  # of each day, that are learned
    gate_day: str | None  # whose held-out visitors the gate judges on
    days: dict[str, LearnedDay]


def base_version(state: State, damaged: Collection[str] = ()) -> str | None:
    """The live one, or the last before a day that it learned with labels that no longer hold."""
    usable = [name for name, version in state.lineage(state.live) if version.is_kept and name not in damaged]
    for name in usable:
        wrong = [day for day, learned in state.learned_days(name).items() if _no_longer_holds(state.days[day], learned)]
        if not wrong:
            return name
        if name == state.live:
            log.info(f"{', '.join(sorted(wrong))} changed after it was learned, so an earlier version is continued.")
    if usable:
        log.warning("No version from before a changed day is kept any more, so the latest is continued after all.")
    return usable[0] if usable else None


def plan_training(state: State, base: str, labels: list[str], replays: bool) -> TrainingPlan:
    """With `replays`, the network is new, and learns the latest days again. A day needs all the `labels`."""
    learned = state.learned_days(base)
    starts_after = state.versions[state.root(base)].starts_after
    parts: dict[str, Part] = {}
    for name in state.good_days:
        day = state.days[name]
        if name <= starts_after or not day.positives.keys() >= set(labels):
            continue
        if name not in learned or day.pages > learned[name].pages or (replays and name in state.open_days):
            parts[name] = "all"
        elif not learned[name].is_whole:
            parts[name] = "held out"
    unseen = [name for name in parts if name not in learned or not learned[name].is_whole]
    gate_day = max(unseen, default=None)
    if gate_day and parts.pop(gate_day) == "all":
        parts[gate_day] = "the rest"
    days = {}
    for name, part in parts.items():
        day = state.days[name]
        days[name] = LearnedDay(pages=day.pages, positives=day.positives, is_whole=part != "the rest")
    return TrainingPlan(base, dict(sorted(parts.items())), gate_day, days)


def _no_longer_holds(day: Day, learned: LearnedDay) -> bool:
    """A day that cannot be read again was still right as it was learned."""
    if day.decision == "rolled back" or not day.digest or day.refusal:
        return day.decision == "skip"
    return not day.is_good or learned.differs_much(day.positives)
