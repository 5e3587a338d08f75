"""Which items and which pages a rule is about."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from slaterank.config import Config
from slaterank.config.rules import Range, Rule, RuleValues, When
from slaterank.errors import BadValue
from slaterank.features.columns import Cell, Cells
from slaterank.io.notation import Notation, to_number
from slaterank.logs.roles import holds_ids, rule_value

Context = Mapping[str, Cell]  # of one page, in the columns that some `when` names


class Selector:
    """A list of values or a range. A null in a list stands for having no value."""

    def __init__(self, values: RuleValues, are_ids: bool) -> None:
        self._bounds = None
        self.wanted: frozenset[str | None] = frozenset()
        if isinstance(values, Range):
            above = -math.inf if values.above is None else values.above
            below = math.inf if values.below is None else values.below
            self._bounds = above, below
        else:
            self.wanted = frozenset(rule_value(value, are_ids) for value in values)

    @property
    def is_range(self) -> bool:
        return self._bounds is not None

    def holds(self, cell: Cell) -> bool:
        if not cell:
            return None in self.wanted
        return any(map(self._is_within, cell)) if self._bounds else not self.wanted.isdisjoint(cell)

    def members(self, cells: Cells) -> np.ndarray | None:
        """[rows]: who has any of the values. None if surely nobody, which spares most of a policy's rules all work."""
        if not self._bounds and None not in self.wanted and self.wanted.isdisjoint(cells.values):
            return None
        if self._bounds:
            numbers = np.array(list(map(as_number, cells.values)), float)
            is_wanted = (self._bounds[0] < numbers) & (numbers < self._bounds[1])
        else:
            is_wanted = np.fromiter(map(self.wanted.__contains__, cells.values), bool)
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

    def __init__(self, when: When | None, config: Config) -> None:
        self.selectors = {name: Selector(values, holds_ids(config, name)) for name, values in (when or {}).items()}

    def holds(self, context: Context) -> bool:
        return all(selector.holds(context[name]) for name, selector in self.selectors.items())


class BoundRule:
    """A rule with its values spelled once, so that a request does not pay for a list of 10,000 ids."""

    def __init__(self, rule: Rule, config: Config) -> None:
        self.rule = rule
        self.form = rule.form
        self.condition = Condition(rule.when, config)
        values = rule.exclude or rule.values
        self.selector = Selector(values, holds_ids(config, rule.column)) if values else None


class RuleIndex:
    """Finds the rules whose `when` holds, without asking each. Most of a large policy is about other pages."""

    def __init__(self, rules: Sequence[BoundRule]) -> None:
        self._rules = rules
        self._always_asked: list[int] = []
        self._by_value: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for at, rule in enumerate(rules):
            lists = [(name, selector) for name, selector in rule.condition.selectors.items() if not selector.is_range]
            for name, selector in lists[:1]:
                for text in selector.wanted:
                    self._by_value[name, text].append(at)
            self._always_asked += [] if lists else [at]

    def holding(self, context: Context) -> list[BoundRule]:
        asked = set(self._always_asked)
        for name, cell in context.items():
            for text in cell or (None,):
                asked.update(self._by_value.get((name, text), ()))
        return [self._rules[at] for at in sorted(asked) if self._rules[at].condition.holds(context)]


def as_number(text: str) -> float | None:
    """As a feature would read it, such as `$1,250.50`."""
    try:
        return float(text)
    except ValueError:
        with suppress(BadValue):
            return to_number(text, Notation()) if any(map(str.isdigit, text)) else None
    return None
