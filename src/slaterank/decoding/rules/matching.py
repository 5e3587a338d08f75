"""Which items and which pages a rule is about."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice

import numpy as np

from slaterank.config.rules import Range, Rule, RuleValues, When
from slaterank.errors import BadValue, shown
from slaterank.features.columns import Cell, Cells
from slaterank.io.notation import Notation, to_number
from slaterank.logs.roles import rule_value

Context = Mapping[str, Cell]  # of one page, in the columns that some `when` names
_OFFERED_FROM = 5_000  # values, among which the nearest is sought


class Selector:
    """A list of values or a range. A null in a list stands for having no value."""

    def __init__(self, values: RuleValues) -> None:
        self._bounds = None
        self.wanted: frozenset[str | None] = frozenset()
        if isinstance(values, Range):
            above = -math.inf if values.above is None else max(_spellings(values.above))
            below = math.inf if values.below is None else min(_spellings(values.below))
            self._bounds = above, below
        else:
            self.wanted = frozenset(map(rule_value, values))

    def holds(self, cell: Cell) -> bool:
        if not cell:
            return None in self.wanted
        return any(map(self._is_within, cell)) if self._bounds else not self.wanted.isdisjoint(cell)

    def members(self, cells: Cells) -> np.ndarray | None:
        """[rows]: who has any of the values. None if surely nobody, which spares most of a policy's rules all work."""
        if not self._bounds and None not in self.wanted and self.wanted.isdisjoint(cells.values):
            return None
        is_wanted = np.fromiter(map(self._is_within if self._bounds else self.wanted.__contains__, cells.values), bool)
        members = np.full(cells.count, None in self.wanted)
        members[cells.rows] = False
        members[cells.rows[is_wanted[cells.codes]]] = True
        return members

    def _is_within(self, text: str) -> bool:
        assert self._bounds
        number = as_number(text)
        return number is not None and self._bounds[0] < number < self._bounds[1]


class Condition:
    """A `when`. Without one, it always holds."""

    def __init__(self, when: When | None) -> None:
        self.selectors = {name: Selector(values) for name, values in (when or {}).items()}

    def holds(self, context: Context) -> bool:
        for name, selector in self.selectors.items():  # noqa: SIM110, since `all` takes three times as long
            if not selector.holds(context[name]):
                return False
        return True


class BoundRule:
    """A rule with its values spelled once, so that a request does not pay for a list of 10,000 ids."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.form = rule.form
        self.condition = Condition(rule.when)
        values = rule.exclude or rule.values
        self.selector = Selector(values) if values else None

    def mismatch(self, known: Collection[str]) -> str | None:
        """Says so if none of a column's `known` values could ever match. A flag that no item has today is usual."""
        if self.selector is None or not known:
            return None
        if not self.selector.wanted:
            has_numbers = any(as_number(text) is not None for text in known)
            return None if has_numbers else f"The rule '{self.rule.name}' has a range, but its column holds no numbers."
        wanted = sorted(text for text in self.selector.wanted if text is not None)
        if listing := next((text for text in islice(known, _OFFERED_FROM) if self._lists_a_wanted_value(text)), None):
            return (
                f"The rule '{self.rule.name}' does not match {shown(listing)}, which is one value."
                " If it is a list, separate its entries by |, or declare the column as tags."
            )
        are_flags = {*wanted, *islice(known, 3)} <= {"0", "1"}
        if None in self.selector.wanted or are_flags or not self.selector.wanted.isdisjoint(known):
            return None
        offered = {text.casefold(): text for text in islice(known, _OFFERED_FROM)}
        close = get_close_matches(wanted[0].casefold()[:200], offered, n=1, cutoff=0)
        return (
            f"No item has {shown(wanted[0])}, which the rule '{self.rule.name}' names."
            f" The nearest value is {shown(offered[close[0]])}."
        )

    def _lists_a_wanted_value(self, text: str) -> bool:
        assert self.selector
        pieces = [piece.strip() for piece in text.replace(";", ",").split(",")]
        return text not in self.selector.wanted and not self.selector.wanted.isdisjoint(pieces)


def as_number(text: str) -> float | None:
    """As a feature would read it, such as `$1,250.50`."""
    try:
        return float(text)
    except ValueError:
        with suppress(BadValue):
            return to_number(text, Notation()) if any(map(str.isdigit, text)) else None
    return None


def _spellings(bound: float) -> tuple[float, ...]:
    """A Float32 column holds 4.1 as 4.0999999, which is not below 4.1 to its owner."""
    return (bound,) if not math.isfinite(bound) or bound.is_integer() else (bound, float(np.float32(bound)))
