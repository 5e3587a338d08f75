"""Keeping one page's search out of dead ends, by always holding a way to finish it within the rules.

With several rules the problem is NP-hard, so the backtracking has a budget. It counts work and not time, so that the
same request always gives the same page.
"""

from collections.abc import Sequence

import numpy as np

from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.rules.forms import UNPINNED, AtMost, Form, Partial

# In checks of one rule at one slot: for a page that meets all rules, for the subsets if there is none, and for
# improving on the plan while the page is built.
_ALL_RULES_BUDGET = 12_000
_SUBSETS_BUDGET = 4_000
_REPLANNING_BUDGET = 8_000
_RESTART_PAGES = 3  # an attempt gets so many times the checks of one whole page
_NOISE = 0.6  # of the urgencies, after a restart
_KEYS_PER_CHECK = 1_500  # a check of so many values costs as much as the call itself


class LookAhead:
    """For a stack of one page. Candidates that are alike to every rule are one kind, and a plan is a list of kinds."""

    def __init__(self, rules: StackRules) -> None:
        self.rules = rules
        self._size = int(rules.grid.sizes[0])
        is_pinned = rules.grid.is_pinned[0]
        signatures = np.column_stack([*(form.keys[0] for form in rules.forms), is_pinned.cumsum() * is_pinned])
        _, first_members, kinds = np.unique(signatures, axis=0, return_index=True, return_inverse=True)
        self._kind_of = first_members.argsort().argsort()[kinds]  # numbered by this page alone, whatever its company
        self._members = [np.flatnonzero(self._kind_of == kind).tolist() for kind in range(self._kind_of.max() + 1)]
        self._memory = max((form.rule.within or 1 for form in rules.forms if isinstance(form, AtMost)), default=1) - 1
        pins = rules.grid.pins[0, : self._size].tolist()
        # What the leading pins break among themselves cannot be helped, and must not switch a rule off below them.
        self._start = self._kind_of[pins[: [*pins, UNPINNED].index(UNPINNED)]].tolist()
        self.kept: list[Form] = list(rules.forms)
        self.gave_up = False  # the budget ran out, so a rule that was dropped might have been met after all
        self._budget = 0
        self._rng: np.random.Generator | None = None
        self._rule_weights: dict[Form, float] = {}
        self._dead_ends = set[tuple[bytes, tuple[int, ...]]]()
        self._plan = self._plan_for_all()
        if not self._plan:
            self.gave_up = self._budget <= 0
            self._plan = self._plan_for_subset()
        self._budget = _REPLANNING_BUDGET

    def planned(self, slot: int, free: np.ndarray) -> np.ndarray:
        """[candidates]: those with which the plan goes on."""
        planned = np.zeros(len(free), bool)
        if slot < self._size:
            planned[self._members[self._plan[slot]]] = True
        return planned & free

    def choose(self, slot: int, preferred: Sequence[int]) -> int:
        """The index of the first `preferred` candidate after which the page can still be finished."""
        refused = set()
        for at, kind in enumerate(self._kind_of[list(preferred)].tolist()):
            if kind not in refused:
                if plan := self._plan if kind == self._plan[slot] else self._finish([*self._plan[:slot], kind], slot):
                    self._plan = plan
                    return at
                refused.add(kind)
        raise AssertionError("The plan's own next kind is always among the candidates.")

    def _plan_for_all(self) -> list[int]:
        """Backtracking seldom undoes a bad early choice. So it restarts, each time with other weights on the rules."""
        attempt_budget = _RESTART_PAGES * self._size * sum(map(_check_cost, self.kept))
        rng = np.random.default_rng(0)
        attempts = max(1, _ALL_RULES_BUDGET // max(attempt_budget, 1))
        for _ in range(attempts):
            self._budget = _ALL_RULES_BUDGET // attempts
            plan = self._finish(self._start)
            if plan or self._budget > 0:
                break
            self._rng = rng
            self._rule_weights = dict(zip(self.kept, rng.exponential(size=len(self.kept)) ** 2, strict=True))
        self._rng = None
        self._rule_weights = {}
        return plan or []

    def _plan_for_subset(self) -> list[int]:
        """Each rule in turn is kept if it can be met together with those kept before it."""
        forms = self.rules.forms
        kept = list[Form]()
        plan = []
        for form in forms if len(forms) > 1 else ():
            self.kept = [*kept, form]
            self._budget = _SUBSETS_BUDGET // len(forms)
            self._dead_ends = set()
            if len(self.kept) < len(forms) and (found := self._finish(self._start)):
                kept = self.kept
                plan = found
        self.kept = kept
        self._dead_ends = set()
        return plan

    def _finish(self, start: list[int], unchecked: int | None = None) -> list[int] | None:
        """Depth-first search for a whole page that begins with `start`, whose last kind may be `unchecked`."""
        page = _PartialPage(self._members, len(self._kind_of), start[:unchecked])
        untried: list[list[int]] = []
        while len(page.kinds) < self._size:
            if self._budget <= 0:
                return None
            options = [] if self._state(page) in self._dead_ends else self._options(page)
            is_forced = len(page.kinds) == unchecked
            untried.append([kind for kind in options if not is_forced or kind == start[-1]])
            while not untried[-1]:
                untried.pop()
                if not untried:
                    return None
                self._dead_ends.add(self._state(page))
                page.pop()
            page.push(untried[-1].pop())
        return page.kinds

    def _state(self, page: "_PartialPage") -> tuple[bytes, tuple[int, ...]]:
        return page.free.tobytes(), tuple(page.kinds[max(0, len(page.kinds) - self._memory) :])

    def _options(self, page: "_PartialPage") -> list[int]:
        """The kinds that may come next, with the most urgent last."""
        partial = page.partial()
        allowed = self.rules.open_to(partial)[0].copy()
        urgency = np.zeros(len(self._kind_of))
        for form in self.kept:
            self._budget -= _check_cost(form)
            if (form_urgency := form.urgency(partial)) is None:
                return []
            allowed &= ~form.violations(partial)[0]
            urgency += form_urgency * self._rule_weights.get(form, 1)
        if self._rng:
            urgency *= self._rng.lognormal(0, _NOISE, len(urgency))
        candidates = np.flatnonzero(allowed)
        return list(dict.fromkeys(self._kind_of[candidates[urgency[candidates].argsort(kind="stable")]].tolist()))


def _check_cost(form: Form) -> int:
    return 1 + form.keys.size // _KEYS_PER_CHECK


class _PartialPage:
    """Each kind's candidates are used in one fixed order, so that equal lists of kinds give equal states."""

    def __init__(self, members: list[list[int]], candidates: int, kinds: list[int]) -> None:
        self._members = members
        self._used = [0] * len(members)
        self.free = np.ones(candidates, bool)
        self.kinds = list[int]()
        self._placed = np.zeros(candidates, int)
        for kind in kinds:
            self.push(kind)

    def push(self, kind: int) -> None:
        candidate = self._members[kind][self._used[kind]]
        self._used[kind] += 1
        self._placed[len(self.kinds)] = candidate
        self.free[candidate] = False
        self.kinds.append(kind)

    def pop(self) -> None:
        self._used[self.kinds.pop()] -= 1
        self.free[self._placed[len(self.kinds)]] = True

    def partial(self) -> Partial:
        return Partial(np.zeros(1, int), self._placed[None, : len(self.kinds)], self.free[None])
