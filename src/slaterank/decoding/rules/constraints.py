"""A config's or a request's rules and pins, applied to some candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slaterank.config.rules import Rule
from slaterank.decoding.rules.forms import FORMS, UNPINNED, Form, Grid, Partial
from slaterank.features.block import Ids
from slaterank.logs.roles import rule_value

PIN = "pin"  # what an answer names, where a pin placed an item


@dataclass
class Constraints:
    """Per candidate row. `rules` are in the order in which they win a conflict."""

    rules: list[Rule]
    keys: list[np.ndarray]  # per rule, [rows, n]
    excluded: np.ndarray
    pinned_slots: np.ndarray  # from 0, or UNPINNED

    @classmethod
    def none(cls, rows: int) -> "Constraints":
        return cls([], [], np.zeros(rows, bool), np.full(rows, UNPINNED))

    @classmethod
    def of(cls, rules: Sequence[Rule], values_of: Callable[[str], Ids], rows: int) -> "Constraints":
        excluded = np.zeros(rows, bool)
        for rule in (rule for rule in rules if rule.exclude):
            excluded |= _is_member(values_of(rule.column), rule.exclude or [])
        ordered = [rule for form in FORMS for rule in rules if rule.form == form]
        keys = [_keys(rule, values_of(rule.column)) for rule in ordered]
        return cls(ordered, keys, excluded, np.full(rows, UNPINNED))

    def take(self, rows: np.ndarray) -> "Constraints":
        keys = [own[rows] for own in self.keys]
        return replace(self, keys=keys, excluded=self.excluded[rows], pinned_slots=self.pinned_slots[rows])


class StackRules:
    """The constraints on one stack of pages, whose candidates are `rows` [pages, candidates]."""

    def __init__(self, constraints: Constraints, rows: np.ndarray, real: np.ndarray, sizes: np.ndarray) -> None:
        wanted_slots = np.where(real, constraints.pinned_slots[rows], UNPINNED)
        self.grid = _grid(wanted_slots, sizes)
        self._wanted_slots = wanted_slots
        self.forms: list[Form] = [
            FORMS[rule.form](rule, keys[rows], self.grid)
            for rule, keys in zip(constraints.rules, constraints.keys, strict=True)
        ]
        self.has_pins = bool(self.grid.is_pinned.any())

    def open_to(self, partial: Partial) -> np.ndarray:
        """[paths, candidates]: whom the pins leave for the next slot."""
        if not self.has_pins:
            return partial.free
        pinned_here = self.grid.pins[partial.page, partial.placed.shape[1], None]
        unpinned = partial.free & ~self.grid.is_pinned[partial.page]
        return np.where(pinned_here == UNPINNED, unpinned, np.arange(partial.free.shape[1]) == pinned_here)

    def severity(self, partial: Partial) -> np.ndarray:
        """[paths, candidates]: 0 where no rule would break. Breaking a rule is worse than breaking all later ones."""
        severity = np.zeros(partial.free.shape)
        for at, form in enumerate(self.forms):
            severity += form.violations(partial) * 0.5**at
        return severity

    def broken_forms(self, severity: np.ndarray) -> list[Form]:
        """The rules that any of these severities breaks. The n-th rule is a severity's n-th binary digit."""
        broken = []
        for at, form in enumerate(self.forms):
            is_broken = np.floor(severity * 2.0**at) % 2 == 1
            if is_broken.any():
                broken.append(form)
        return broken

    def names(self, pages: np.ndarray, severity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For finished pages [pages, slots]: the rule that gave way or placed each item, and whether one gave way."""
        names = np.full(pages.shape, None, object)
        for form in reversed(self.forms):
            names[form.places(pages)] = form.rule.name
        breaks = severity > 0
        if not self.forms and not self.has_pins:
            return names, breaks
        wanted_slots = np.take_along_axis(self._wanted_slots, pages, 1)
        names[wanted_slots != UNPINNED] = PIN
        names[breaks] = [self.broken_forms(own)[0].rule.name for own in severity[breaks]]
        pin_moved = (wanted_slots != UNPINNED) & (wanted_slots != np.arange(pages.shape[1]))
        names[pin_moved] = PIN
        return names, breaks | pin_moved


def _grid(wanted_slots: np.ndarray, sizes: np.ndarray) -> Grid:
    """A pin beyond the end of a short page takes the last open slot."""
    pins = np.full((len(sizes), sizes.max()), UNPINNED)
    is_wanted = wanted_slots != UNPINNED
    if not is_wanted.any():
        return Grid(sizes, pins, is_wanted)
    fits = is_wanted & (wanted_slots < sizes[:, None])
    pins[fits.nonzero()[0], wanted_slots[fits]] = fits.nonzero()[1]
    is_pinned = fits.copy()
    beyond = np.argwhere(wanted_slots >= sizes[:, None]).tolist()
    for page, candidate in sorted(beyond, key=lambda cell: -wanted_slots[cell[0], cell[1]]):
        if len(open_slots := np.flatnonzero(pins[page, : sizes[page]] == UNPINNED)):
            pins[page, open_slots[-1]] = candidate
            is_pinned[page, candidate] = True
    return Grid(sizes, pins, is_pinned)


def _is_member(ids: Ids, values: Sequence[object]) -> np.ndarray:
    """Whether a row has any of `values`. A null among them stands for having no value."""
    wanted = set(map(rule_value, values))
    is_wanted = np.array([False, *(text in wanted for text in ids.values)])
    return is_wanted[ids.codes].any(axis=1) | (~ids.codes.any(axis=1) & (None in wanted))


def _keys(rule: Rule, ids: Ids) -> np.ndarray:
    if rule.values:
        return _is_member(ids, rule.values)[:, None].astype(np.int32)
    if ids.codes.shape[1] == 1:
        return ids.codes
    order = ids.codes.argsort(axis=1, kind="stable")
    is_repeat = np.zeros(ids.codes.shape, bool)
    np.put_along_axis(is_repeat, order, np.diff(np.take_along_axis(ids.codes, order, 1), prepend=-1) == 0, 1)
    return np.where(is_repeat, 0, ids.codes)  # a tag given twice counts once
