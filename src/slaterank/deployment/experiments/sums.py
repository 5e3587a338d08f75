"""Summing each day's arms by bucket of visitors, which is all that the read-out needs."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from slaterank import clock
from slaterank.config import Config
from slaterank.deployment.experiments.periods import cut_day, split_rows
from slaterank.deployment.experiments.rows import Reading, Rows, cap_orders, read_rows, without_crawlers
from slaterank.deployment.layout import Deployment
from slaterank.deployment.policies import PolicyNote, policy_in_force, read_record
from slaterank.deployment.state import OPEN_DAYS, ArmSums, Day, Segment, State
from slaterank.errors import DataError

log = logging.getLogger(__name__)

BUCKETS = 100
WEEK_DAYS = 7
NEW_VISITORS = "@new"  # to the period. One who has been away for `OPEN_DAYS` counts anew
WEEK_VISITORS = "@week"  # of the period, in the seven days through this one


def counts_in_tests(day: Day) -> bool:
    """Whatever else the data check says. A day on which an arm does badly is a result."""
    has_readable_money = not day.has_odd_money or day.decision == "accept"
    return bool(day.digest) and day.decision != "skip" and has_readable_money


def sum_days(deployment: Deployment, config: Config, state: State) -> None:
    """Fill in the days' segments. One day decides who is new on the later ones, so those are summed again with it."""
    stale = [name for name, day in state.days.items() if counts_in_tests(day) != bool(day.segments)]
    stale = [name for name in stale if deployment.log_file(name).is_file()]
    if not stale:
        return
    notes = read_record(deployment).notes or [PolicyNote.of(policy_in_force(deployment, state).policy, "")]
    first_read = clock.day_name(clock.day_number(min(stale)) - OPEN_DAYS)
    summer = Summer(list(config.money))
    previous = None
    for name, day in sorted(state.days.items()):
        if not counts_in_tests(day):
            day.segments = None
        elif name >= first_read and (rows := _rows_of(deployment, config, name)):
            segments = summer.add(name, rows, day.segments or cut_day(name, rows, notes, previous))
            day.segments = segments if name >= min(stale) else day.segments
        previous = day.segments[-1] if day.segments else previous


def _rows_of(deployment: Deployment, config: Config, name: str) -> Rows | None:
    """A day whose log is gone keeps the sums that it has."""
    try:
        return read_rows(deployment.log_file(name), config, Reading())
    except DataError as error:
        log.debug(error)
        return None


class Summer:
    """It takes the days in order, and remembers whom it has seen."""

    def __init__(self, amounts: Sequence[str]) -> None:
        self._recent_orders = {name: deque[np.ndarray](maxlen=WEEK_DAYS) for name in amounts}
        self._visits: dict[tuple[float, str, str], _LastVisits] = defaultdict(_LastVisits)

    def add(self, name: str, rows: Rows, segments: list[Segment]) -> list[Segment]:
        """Those segments, with their sums."""
        rows, crawlers, capped_orders = self.cleaned(rows)
        summed = self.summed(name, rows, segments)
        for segment in summed:
            segment.crawlers = crawlers if segment is summed[0] else 0
            segment.capped_orders = capped_orders if segment is summed[0] else 0
        return summed

    def cleaned(self, rows: Rows) -> tuple[Rows, int, int]:
        """With the counts of crawlers and of capped orders. The cap comes from a week, since a day may have few."""
        rows, crawlers = without_crawlers(rows)
        for name, days in self._recent_orders.items():
            days.append(np.abs(rows.values[name][rows.values[name] != 0]))
        recent_orders = {name: np.concatenate(days) for name, days in self._recent_orders.items()}
        return rows, crawlers, cap_orders(rows, recent_orders)

    def summed(self, name: str, rows: Rows, segments: list[Segment], slice_name: str = "") -> list[Segment]:
        day = clock.day_number(name)
        summed = []
        for segment, of_segment in zip(segments, split_rows(rows, [each.start for each in segments]), strict=True):
            arms = {}
            for arm in dict.fromkeys([*segment.arms, *np.unique(of_segment.arms).tolist()]):
                planned = segment.arms.get(arm, ArmSums(visitors=0))
                visits = self._visits[segment.period, arm, slice_name]
                arms[arm] = planned.model_copy(update=_arm_sums(of_segment.take(of_segment.arms == arm), visits, day))
            summed.append(segment.model_copy(update={"arms": arms}))
        return summed


class _LastVisits:
    def __init__(self) -> None:
        self._visitors = np.empty(0, np.int64)  # sorted
        self._days = np.empty(0, np.int32)

    def add(self, visitors: np.ndarray, day: int) -> np.ndarray:
        """`visitors` are sorted and distinct. Gives those that are new."""
        is_recent = self._days >= day - OPEN_DAYS
        known, days = self._visitors[is_recent], self._days[is_recent]
        places = np.searchsorted(known, visitors)
        is_known = np.append(known, -1)[places] == visitors
        days[places[is_known]] = day
        self._visitors = np.insert(known, places[~is_known], visitors[~is_known])
        self._days = np.insert(days, places[~is_known], day)
        return visitors[~is_known]

    def since(self, day: int) -> np.ndarray:
        return self._visitors[self._days >= day]


def _arm_sums(rows: Rows, visits: _LastVisits, day: int) -> dict[str, object]:
    def by_bucket(visitors: np.ndarray, values: np.ndarray | None = None) -> list[float]:
        return np.bincount(visitors % BUCKETS, values, BUCKETS).astype(float).round(4).tolist()

    visitors = np.unique(rows.visitors)
    sums = {name: by_bucket(rows.visitors, values) for name, values in rows.values.items()}
    sums[NEW_VISITORS] = by_bucket(visits.add(visitors, day))
    sums[WEEK_VISITORS] = by_bucket(visits.since(day - WEEK_DAYS + 1))
    return {"visitors": len(visitors), "sums": sums}
