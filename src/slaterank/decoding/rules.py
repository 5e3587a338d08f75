"""Page rules: at most n items per value of a column within any w slots. A missing value is exempt."""

from collections.abc import Sequence

import numpy as np

from slaterank.config import Rule

_BUDGET = 20_000  # partial pages that one page's look-ahead may try


def blocked(rules: Sequence[Rule], keys: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Which of `keys` [pages, candidates, rules] would break a rule below `above` [pages, placed, rules]."""
    result = np.zeros(keys.shape[:2], bool)
    for at, rule in enumerate(rules):
        own, recent = keys[..., at], above[:, max(0, above.shape[1] - rule.within + 1) :, at]
        result |= ((own[:, :, None] == recent[:, None]).sum(axis=2) >= rule.at_most) & (own > 0)
    return result


class LookAhead:
    """Keeps one page's search out of dead ends, by always holding a way to finish it within the rules.

    Items with the same keys are one kind. With several rules the problem is NP-hard, hence the budget.
    """

    def __init__(self, rules: Sequence[Rule], keys: np.ndarray, prefix: Sequence[int], size: int) -> None:
        self._rules, self._size, self._budget = rules, size, _BUDGET
        self._kinds, self._kind_of, self._stock = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        self._values = [np.unique(column, return_inverse=True) for column in self._kinds.T]
        self._memory = max(rule.within for rule in rules) - 1
        self._dead: set[tuple[bytes, tuple[int, ...]]] = set()
        self.plan = self._finish(self._kind_of[list(prefix)].tolist())

    def choose(self, slot: int, preferred: np.ndarray) -> int:
        """The first of the `preferred` candidates after which the page can still be finished."""
        assert self.plan
        refused = set()
        for candidate, kind in zip(preferred.tolist(), self._kind_of[preferred].tolist(), strict=True):
            if kind not in refused:
                if plan := self.plan if kind == self.plan[slot] else self._finish([*self.plan[:slot], kind]):
                    self.plan = plan
                    return candidate
                refused.add(kind)
        raise AssertionError("The plan's own next kind is always among the candidates.")

    def _finish(self, start: list[int]) -> list[int] | None:
        page, stock = list(start), self._stock - np.bincount(start, minlength=len(self._stock))
        untried: list[list[int]] = []
        while len(page) < self._size:
            if (budget := self._budget) <= 0:
                return None
            self._budget = budget - 1
            untried.append([] if self._state(page, stock) in self._dead else self._options(page, stock))
            while not untried[-1]:
                self._dead.add(self._state(page, stock))
                untried.pop()
                if not untried:
                    return None
                stock[page.pop()] += 1
            page.append(untried[-1].pop())
            stock[page[-1]] -= 1
        return page

    def _state(self, page: list[int], stock: np.ndarray) -> tuple[bytes, tuple[int, ...]]:
        return stock.tobytes(), tuple(page[max(0, len(page) - self._memory) :])

    def _options(self, page: list[int], stock: np.ndarray) -> list[int]:
        """Kinds that may come next, with the hardest to fit in last. None, if the stock cannot fill the page."""
        left, pressure = self._size - len(page), np.zeros(len(stock))
        for rule, (values, value_of) in zip(self._rules, self._values, strict=True):
            supply = np.bincount(value_of, stock)
            recent = value_of[page[::-1][: rule.within - 1]]
            used = np.vstack([np.zeros(len(values)), (recent[:, None] == np.arange(len(values))).cumsum(axis=0)])
            windows, rest = np.divmod(left + np.arange(len(used)), rule.within)
            room = ((windows * rule.at_most + np.minimum(rest, rule.at_most))[:, None] - used).min(axis=0).clip(0)
            if np.where(values > 0, np.minimum(supply, room), supply).sum() < left:
                return []
            pressure += (supply * (values > 0))[value_of] * rule.within / rule.at_most
        free = np.flatnonzero((stock > 0) & ~blocked(self._rules, self._kinds[None], self._kinds[page][None])[0])
        return free[np.argsort(pressure[free], kind="stable")].tolist()
