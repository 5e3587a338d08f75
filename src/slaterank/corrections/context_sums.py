"""Ours: how far a model's context effects hold, measured on shuffled rows.

A page is built to exploit those effects, the model's errors included, so a lift that took them on trust would be too
high. On a shuffled page the items above are random. So the slope of the outcome on the predicted effect is causal.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.corrections.resampling import BUCKETS, DRAWS, resampling
from slaterank.logs.pages import Pages
from slaterank.logs.positions import shuffled_rows

RESHUFFLES = 2  # other orders of each shuffled page, that an effect is measured against
# What is expected of the first label's slope before any shuffle. A later label's is expected to be near that one's.
_PRIOR_SLOPE = 0.7
_PRIOR_SPREAD = 0.5


class Predicted(NamedTuple):
    """[rows, labels]: the model's expected gains for the first slot."""

    pointwise: np.ndarray
    as_shown: np.ndarray  # given the items above
    reshuffled: np.ndarray  # the mean of that over other orders. Only shuffled rows differ from `as_shown`

    def times(self, weights: np.ndarray) -> "Predicted":
        return Predicted(*(predictions * weights for predictions in self))


@dataclass
class ContextSums:
    """They add up over chunks and workers."""

    sums: np.ndarray  # [buckets, 3, labels]: the effect times the surprise; its variance; and the squared rate

    @classmethod
    def empty(cls, labels: int) -> "ContextSums":
        return cls(np.zeros((BUCKETS, 3, labels)))

    def __add__(self, other: "ContextSums") -> "ContextSums":
        return ContextSums(self.sums + other.sums)

    @classmethod
    def of(
        cls, pages: Pages, config: Config, theta: np.ndarray, gains: np.ndarray, predicted: Predicted
    ) -> "ContextSums":
        """The arguments are those of `ShuffleSums.of`."""
        rows = np.flatnonzero(shuffled_rows(pages, config) & ~np.isnan(theta))
        examined = theta[rows, None]
        effect = (predicted.as_shown - predicted.reshuffled)[rows]
        usual = predicted.reshuffled[rows] + effect / (1 + RESHUFFLES)  # over all the orders, and so apart from luck
        variance = examined * effect**2 * RESHUFFLES / (1 + RESHUFFLES)
        moments = [effect * (gains[rows] - examined * usual), variance, examined * usual**2]
        context_sums = cls.empty(gains.shape[1])
        np.add.at(context_sums.sums, pages.units(config)[rows] % BUCKETS, np.stack(moments, axis=1))
        return context_sums

    @property
    def size(self) -> float:
        """The predicted effects' RMS, as a share of the first label's rate."""
        _, variance, squared_rate = self.sums[..., 0].sum(axis=0)
        return float(np.sqrt(variance / squared_rate)) if squared_rate else 0.0

    def measured(self) -> np.ndarray | None:
        """[1 + DRAWS, labels]: observed over predicted effects. None without shuffled rows."""
        totals = np.tensordot(resampling(), self.sums, 1)
        return totals[:, 0] / (totals[:, 1] + 1e-30) if self.sums[:, 2].any() else None

    def slopes(self) -> np.ndarray:
        """[1 + DRAWS, labels]: the share of the predicted effects that counts. Without shuffles, all do."""
        slopes = np.ones((1 + DRAWS, self.sums.shape[2]))
        if (measured := self.measured()) is None:
            return slopes
        expected = _PRIOR_SLOPE
        for label, draws in enumerate(measured.T):
            trust = _PRIOR_SPREAD**2 / (_PRIOR_SPREAD**2 + draws[1:].var())
            slopes[:, label] = expected + trust * (draws[0] - expected) + np.sqrt(trust) * (draws - draws[0])
            expected = slopes[0, 0]
        return slopes
