"""A config's or a request's rules and pins, applied to some candidates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from slaterank.config.rules import Rule
from slaterank.decoding.rules.forms import FORMS, UNPINNED, Form, Grid, Partial
from slaterank.decoding.rules.matching import BoundRule
from slaterank.features.columns import Cells

PIN = "pin"  # what an answer names, where a pin placed an item
_MANY_TAGS = 64


@dataclass
class Constraints:
    """Per candidate row. `rules` are those that constrain the order, in the order in which they win a conflict."""

    rules: list[Rule]
    keys: list[np.ndarray]  # per rule, [rows, n]
    applies: np.ndarray  # [rows, rules]: whether the rule's `when` holds on the row's page
    excluded: np.ndarray
    boosts: np.ndarray
    pinned_slots: np.ndarray  # from 0, or UNPINNED
    earlier_slots: int = 0  # that earlier pages have filled. Their items are pinned, and break no rule

    @classmethod
    def none(cls, rows: int) -> "Constraints":
        return cls([], [], np.ones((rows, 0), bool), np.zeros(rows, bool), np.ones(rows), np.full(rows, UNPINNED))

    @classmethod
    def of(
        cls, rules: Mapping[BoundRule, np.ndarray | bool], cells_of: Callable[[str], Cells], rows: int
    ) -> "Constraints":
        """Each rule comes with the rows that it applies to."""
        constraints = cls.none(rows)
        ordering = []
        for bound, applies in rules.items():
            cells = cells_of(bound.rule.column)
            members = bound.selector.members(cells) if bound.selector else None
            if bound.selector is None:
                ordering.append((bound, _shared_values(cells), applies))
            elif members is None:
                if bound.form == "at_least":  # the only form that an item can be missing from
                    ordering.append((bound, np.zeros((rows, 1), np.int32), applies))
            elif bound.form == "exclude":
                constraints.excluded |= members & applies
            elif bound.form == "boost":
                constraints.boosts[members & applies] *= bound.rule.boost
            else:
                ordering.append((bound, members[:, None].astype(np.int32), applies))

        ordering.sort(key=lambda entry: list(FORMS).index(entry[0].form))
        constraints.applies = np.empty((rows, len(ordering)), bool)
        for at, (bound, keys, applies) in enumerate(ordering):
            constraints.rules.append(bound.rule)
            constraints.keys.append(keys)
            constraints.applies[:, at] = applies
        return constraints

    def take(self, rows: np.ndarray) -> "Constraints":
        per_row = {name: getattr(self, name)[rows] for name in ("applies", "excluded", "boosts", "pinned_slots")}
        return replace(self, keys=[key[rows] for key in self.keys], **per_row)


class StackRules:
    """The constraints on a stack of pages with the same rules, whose candidates are `rows` [pages, candidates]."""

    def __init__(self, constraints: Constraints, rows: np.ndarray, real: np.ndarray, sizes: np.ndarray) -> None:
        wanted_slots = np.where(real, constraints.pinned_slots[rows], UNPINNED)
        self.grid = _grid(wanted_slots, sizes)
        self._wanted_slots = wanted_slots
        rules = zip(constraints.rules, constraints.keys, constraints.applies[rows[0, 0]], strict=True)
        self.forms: list[Form] = [
            FORMS[rule.form](rule, keys[rows], self.grid) for rule, keys, applies in rules if applies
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
        names[breaks] = [self.broken_forms(row_severity)[0].rule.name for row_severity in severity[breaks]]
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


def _shared_values(cells: Cells) -> np.ndarray:
    """[rows, n]: each row's values as numbers from 1. A tag given twice counts once.

    Tags that just the same items hold are alike to a rule. Where an item has very many, only one of those is kept,
    so that it does not widen every row.
    """
    rows, codes = cells.rows, cells.codes
    if (rows[1:] == rows[:-1]).any():
        alphabetical = np.argsort(np.array(cells.values, object)).argsort()  # so that other pages cannot reorder them
        rows, codes = np.divmod(np.unique(rows * len(cells.values) + alphabetical[codes]), len(cells.values))
    if np.bincount(rows).max(initial=0) > _MANY_TAGS:
        holders = np.zeros(len(cells.values), np.int64)
        np.add.at(holders, codes, np.random.default_rng(0).integers(2**62, size=cells.count)[rows])
        is_kept = np.isin(codes, np.unique(holders, return_index=True)[1])
        rows, codes = rows[is_kept], codes[is_kept]
    places = np.arange(len(rows)) - rows.searchsorted(rows)
    keys = np.zeros((cells.count, places.max(initial=0) + 1), np.int32)
    keys[rows, places] = codes + 1
    return keys
