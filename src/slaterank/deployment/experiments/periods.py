"""Cutting a day where the arms changed, and finding the shares that served each part of it."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from slaterank import clock
from slaterank.config.policy import MAIN
from slaterank.deployment.experiments.rows import Rows
from slaterank.deployment.policies import PolicyNote
from slaterank.deployment.state import ArmSums, Segment

MISMATCH_ERRORS = 4  # standard errors. Every day of every test is checked, so a false alarm must be rare


def cut_day(name: str, rows: Rows, notes: list[PolicyNote], previous: Segment | None) -> list[Segment]:
    """Segments with their arms' visitors and shares, and no sums yet. `previous` is the last one before this day."""
    changes = [notes[0], *(note for before, note in pairwise(notes) if not note.splits_alike(before))]
    day_start = clock.day_number(name) * clock.DAY_SECONDS
    starts = [day_start, *sorted(note.time for note in changes[1:] if 0 < note.time - day_start < clock.DAY_SECONDS)]
    segments: list[Segment] = []
    for start, of_segment in zip(starts, split_rows(rows, starts), strict=True):
        present_arms = np.unique(of_segment.arms).tolist()
        visitors = {arm: len(np.unique(of_segment.visitors[of_segment.arms == arm])) for arm in present_arms}
        if not visitors:
            continue
        note = _note_that_served(changes, name, start, visitors)
        control = next(each for each in reversed(notes) if each.time <= start or each is notes[0]).control
        if note:
            arms = {}
            for arm in (arm for arm in {**note.shares, **visitors} if arm in visitors or note.shares[arm]):
                definition = note.definitions.get(arm, "")
                arms[arm] = ArmSums(visitors=visitors.get(arm, 0), definition=definition, share=note.shares.get(arm))
            control = control if control in arms and note.time <= start else note.control
            period = note.time
        else:
            arms = {arm: ArmSums(visitors=count) for arm, count in visitors.items()}
            control = next(arm for arm in (*rows.upstream_arms, notes[-1].control, MAIN) if arm in arms or arm == MAIN)
            period = previous.period if previous and _continues(previous, visitors) else start
        previous = Segment(start=start, period=period, arms=arms, control=control)
        segments.append(previous)
    return segments


def split_rows(rows: Rows, starts: list[float]) -> Iterator[Rows]:
    """By their time. A row without one goes to the first part."""
    if len(starts) == 1:
        yield rows
        return
    part_of_row = np.searchsorted(starts[1:], np.nan_to_num(rows.times) * clock.DAY_SECONDS, side="right")
    yield from (rows.take(part_of_row == part) for part in range(len(starts)))


def errors_from_share(count: float, total: float, share: float) -> float:
    """How far `count` of `total` is from that share, in standard errors: the root of the likelihood ratio's G."""
    sides = ((count, total * share), (total - count, total * (1 - share)))
    return math.sqrt(max(0.0, 2 * sum(seen * math.log(seen / max(due, 1e-9)) for seen, due in sides if seen)))


def _note_that_served(changes: list[PolicyNote], day: str, start: float, visitors: dict[str, int]) -> PolicyNote | None:
    """An edit that nobody watched has no known time. Then the visitors tell which policy served, if either did."""
    noted = [note for note in changes if note.time <= start]
    upcoming = changes[len(noted)] if len(noted) < len(changes) else None
    if not noted and changes[0].unsure_after is None:
        noted = changes[:1]
        upcoming = changes[1] if len(changes) > 1 else None
    if noted and (upcoming is None or upcoming.unsure_after is None or day <= upcoming.unsure_after):
        return noted[-1]
    return next((note for note in (*noted[-1:], upcoming) if note and _fits(visitors, note.shares)), None)


def _fits(visitors: dict[str, int], shares: dict[str, float]) -> bool:
    total = sum(visitors.values())
    errors = (errors_from_share(visitors.get(arm, 0), total, shares.get(arm, 0)) for arm in {*visitors, *shares})
    return max(errors) < MISMATCH_ERRORS


def _continues(previous: Segment, visitors: dict[str, int]) -> bool:
    """Whether two segments of unknown shares may have had the same."""
    before = {arm: sums.visitors for arm, sums in previous.arms.items()}
    both = {arm: before.get(arm, 0) + visitors.get(arm, 0) for arm in {*before, *visitors}}
    shares = {arm: count / sum(both.values()) for arm, count in both.items()}
    is_unknown = all(sums.share is None for sums in previous.arms.values())
    return is_unknown and _fits(before, shares) and _fits(visitors, shares)
