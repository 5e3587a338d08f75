"""The forms of rule that constrain an order. `exclude` and `boost` only change the candidates.

Each is built for the candidates [pages, candidates] of one stack.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from slaterank.config.rules import Rule

UNPINNED = -1


class Partial(NamedTuple):
    """Partial pages, which all have the same number of slots filled."""

    page: np.ndarray  # [paths]: whose candidates they use
    placed: np.ndarray  # [paths, slot]
    free: np.ndarray  # [paths, candidates]


@dataclass
class Grid:
    """What is fixed about a stack's pages before the search."""

    sizes: np.ndarray  # [pages]: slots to fill
    pins: np.ndarray  # [pages, slots]: the candidate that must stand there, or UNPINNED
    is_pinned: np.ndarray  # [pages, candidates]


class Form(Protocol):
    rule: Rule
    keys: np.ndarray  # [pages, candidates, n]. Candidates with equal keys are alike to this rule; 0 is none

    def violations(self, partial: Partial) -> np.ndarray:
        """[paths, candidates]: who would break the rule in the next slot."""

    def urgency(self, partial: Partial) -> np.ndarray | None:
        """For the look-ahead, on one path: how hard each candidate is to fit in later. None if the rule is lost."""

    def places(self, pages: np.ndarray) -> np.ndarray:
        """[pages, slots]: where a finished page has an item because this rule asked for it."""

    def allows_any_order(self, page: np.ndarray, slots: list[int]) -> bool:
        """Whether the items in `slots` of one finished page can be shuffled, with the rule kept as well as it is."""


class AtMost:
    """At most n items per value within any w slots. An item counts for each of its values, and is exempt with none."""

    def __init__(self, rule: Rule, keys: np.ndarray, grid: Grid) -> None:
        assert rule.at_most and rule.within
        self.rule = rule
        self._limit = rule.at_most
        self._window = rule.within
        self._grid = grid
        values, codes = np.unique(np.append(0, keys), return_inverse=True)
        self.keys = codes[1:].reshape(keys.shape)
        self._values = len(values)

    def violations(self, partial: Partial) -> np.ndarray:
        page, placed, _ = partial
        offsets = np.arange(len(page))[:, None, None] * self._values
        recent = self.keys[page[:, None], placed[:, max(0, placed.shape[1] - self._window + 1) :]]
        is_full = np.bincount((recent + offsets).ravel(), minlength=len(page) * self._values) >= self._limit
        is_full[:: self._values] = False
        return is_full[self.keys[page] + offsets].any(axis=2)

    def urgency(self, partial: Partial) -> np.ndarray | None:
        keys = self.keys[0]
        free = partial.free[0]
        placed = partial.placed[0]
        left = int(self._grid.sizes[0]) - len(placed)
        supply = np.bincount(keys[free, 0], minlength=self._values)
        whole_windows, rest = divmod(left, self._window)
        room = np.full(self._values, whole_windows * self._limit + min(rest, self._limit))
        # A window that began among the last placed items is already partly used.
        overlap = min(len(placed), -left % self._window)
        used = np.bincount(keys[placed[len(placed) - overlap :]].ravel(), minlength=self._values)
        room = np.minimum(room, -(-left // self._window) * self._limit - used).clip(0)
        if supply[0] + np.minimum(supply, room)[1:].sum() < left:
            return None
        supply[0] = 0
        return supply[keys].sum(axis=1) * self._window / self._limit

    def places(self, pages: np.ndarray) -> np.ndarray:
        return np.zeros(pages.shape, bool)

    def allows_any_order(self, page: np.ndarray, slots: list[int]) -> bool:
        keys = self.keys[0, page]
        values = np.setdiff1d(keys[slots], [0])
        holds = (keys[:, :, None] == values).any(axis=1)  # [slots of the page, values]
        moves = np.isin(np.arange(len(page)), slots)[:, None]
        most_moved_in = np.minimum(holds[slots].sum(axis=0), self._window_sums(moves))
        worst = self._window_sums(holds & ~moves) + most_moved_in
        return bool((worst <= np.maximum(self._window_sums(holds), self._limit)).all())

    def _window_sums(self, marks: np.ndarray) -> np.ndarray:
        totals = marks.cumsum(axis=0)
        return totals - np.pad(totals, ((min(self._window, len(totals)), 0), (0, 0)))[: len(totals)]


class AtLeast:
    """So many members in the first slots. They are forced only when the open slots run out, so relevance goes first."""

    def __init__(self, rule: Rule, keys: np.ndarray, grid: Grid) -> None:
        assert rule.at_least and rule.top
        self.rule = rule
        self.keys = keys
        self._wanted = rule.at_least
        self._grid = grid
        self._members = keys[..., 0] > 0
        self._tops = np.minimum(grid.sizes, rule.top)
        in_top = np.arange(grid.pins.shape[1]) < self._tops[:, None]
        may_be_member = in_top & ((grid.pins == UNPINNED) | np.take_along_axis(self._members, grid.pins, 1))
        self.openings_after = may_be_member.sum(axis=1, keepdims=True) - may_be_member.cumsum(axis=1)
        self._in_top = in_top

    def violations(self, partial: Partial) -> np.ndarray:
        page, placed, _ = partial
        slot = placed.shape[1]
        if slot >= (self.rule.top or 0):
            return np.zeros(partial.free.shape, bool)
        lacking = self._wanted - self._members[page[:, None], placed].sum(axis=1)
        is_due = (lacking > self.openings_after[page, slot]) & self._in_top[page, slot]
        ends_short = (slot == self._tops[page] - 1) & (self._wanted > self._tops[page])  # the page is too short
        return (is_due[:, None] & ~self._members[page]) | ends_short[:, None]

    def urgency(self, partial: Partial) -> np.ndarray | None:
        members = self._members[0]
        lacking = self._wanted - members[partial.placed[0, : self._tops[0]]].sum()
        if lacking > (members & partial.free[0]).sum():
            return None
        return members * float(lacking > 0) * len(members)

    def places(self, pages: np.ndarray) -> np.ndarray:
        is_member = np.take_along_axis(self._members, pages, 1)
        lacking = self._wanted - (is_member.cumsum(axis=1) - is_member)
        return is_member & self._in_top & (lacking > self.openings_after)

    def allows_any_order(self, page: np.ndarray, slots: list[int]) -> bool:
        is_member = self._members[0, page]
        top = self._tops[0]
        inside = [slot for slot in slots if slot < top]
        fewest_moved_in = max(0, len(inside) - int((~is_member[slots]).sum()))
        now = is_member[:top].sum()
        return bool(now - is_member[inside].sum() + fewest_moved_in >= min(self._wanted, now))


class Slots:
    """Members stand only in the reserved slots, and fill them while there are any."""

    def __init__(self, rule: Rule, keys: np.ndarray, grid: Grid) -> None:
        self.rule = rule
        self.keys = keys
        self._grid = grid
        self._members = keys[..., 0] > 0
        self.is_reserved = np.isin(np.arange(grid.pins.shape[1]) + 1, rule.slots or [])

    def violations(self, partial: Partial) -> np.ndarray:
        members = self._members[partial.page]
        if not self.is_reserved[partial.placed.shape[1]]:
            return members
        available = members & partial.free & ~self._grid.is_pinned[partial.page]
        return ~members & available.any(axis=1, keepdims=True)

    def urgency(self, partial: Partial) -> np.ndarray | None:
        ordinary_slots = (~self.is_reserved[partial.placed.shape[1] : self._grid.sizes[0]]).sum()
        return None if (partial.free[0] & ~self._members[0]).sum() < ordinary_slots else np.zeros(partial.free.shape[1])

    def places(self, pages: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self._members, pages, 1) & self.is_reserved

    def allows_any_order(self, page: np.ndarray, slots: list[int]) -> bool:
        return not self._members[0, page[slots]].any()


# In the order in which they win a conflict.
FORMS: dict[str, Callable[[Rule, np.ndarray, Grid], Form]] = {"slots": Slots, "at_least": AtLeast, "at_most": AtMost}
