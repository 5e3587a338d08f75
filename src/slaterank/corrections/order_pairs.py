"""Ours: how often a page holds two orders, against how often it would if its items were independent."""

from dataclasses import dataclass, field

import numpy as np

_CLEAR_EVIDENCE = 3  # standard errors
_SMALLEST_SHORTFALL = 0.2  # a smaller one may be the model's own error


@dataclass
class OrderPairs:
    """They add up over chunks, workers and warm starts."""

    sums: np.ndarray = field(default_factory=lambda: np.zeros((2, 2)))  # [seen | expected, orders | pairs]

    @classmethod
    def of(cls, is_order: np.ndarray, probabilities: np.ndarray, starts: np.ndarray) -> "OrderPairs":
        per_row = np.stack([is_order, probabilities]).astype(np.float64)
        per_page = np.add.reduceat(per_row, starts, axis=1)
        pairs = (np.square(per_page).sum(axis=1) - np.square(per_row).sum(axis=1)) / 2
        return cls(np.column_stack([per_page.sum(axis=1), pairs]))

    def __add__(self, other: "OrderPairs") -> "OrderPairs":
        return OrderPairs(self.sums + other.sums)

    @property
    def exclusivity(self) -> float:
        """1 where no page has two orders, and 0 without clear evidence that pairs are rare."""
        seen, expected = self._pairs
        is_clear = expected - seen > max(_CLEAR_EVIDENCE * np.sqrt(expected), _SMALLEST_SHORTFALL * expected)
        return 1 - seen / expected if is_clear else 0.0

    @property
    def independence(self) -> float:
        """How far pairs are as common as independence predicts. Too few orders give no evidence for it either."""
        seen, expected = self._pairs
        if expected < _CLEAR_EVIDENCE**2:
            return min(seen / expected, 1) if expected else 0.0
        return 1 - self.exclusivity

    @property
    def _pairs(self) -> tuple[float, float]:
        """Seen, and expected of a model with the right number of orders."""
        (orders, pairs), (expected_orders, expected_pairs) = self.sums.tolist()
        return pairs, max(expected_pairs, 0) * (orders / expected_orders) ** 2 if expected_orders else 0.0
