"""Ours: how far a model's context effects hold, measured on shuffled rows.

A page is built to exploit those effects, the model's errors included, so a lift that took them on trust would be too
high. On a shuffled page the items above are random. So the slope of the outcome on the predicted effect is causal.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.decoding.scorer import Scorer
from slaterank.evaluation.sums import BUCKETS, DRAWS, resampling
from slaterank.features.layout import Inputs
from slaterank.logs.pages import Pages, page_of_rows, slots_of_rows
from slaterank.logs.positions import answer_lengths, shuffled_rows

_RESHUFFLES = 2  # other orders of each shuffled page, that an effect is measured against
_USUAL_PAGES = 400  # of each chunk, on which the model's average effect in each slot is found
_USUAL_LENGTHS = 0.9  # the share of those pages whose slots are told apart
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


class InContext:
    """A model's probabilities for some pages' items, less what the items above do in each slot on average.

    Shuffles measure that average as part of θ, so it must not count again.
    """

    def __init__(self, scorer: Scorer, inputs: Inputs, pages: Pages, logits: np.ndarray, pointwise: np.ndarray) -> None:
        self._scorer = scorer
        self._inputs = inputs
        self._pages = pages
        self._alone = scorer.probabilities(pointwise, 0)
        self._rng = np.random.default_rng(0)
        self.as_shown = self.of(logits, pages.slots)

    def of(self, logits: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return self._scorer.probabilities(logits, 0) / self._usual_factors.take(slots, axis=0, mode="clip")

    def predicted(self, config: Config) -> Predicted:
        pages = self._pages
        is_shuffled = shuffled_rows(pages, config)
        has_shuffle = np.logical_or.reduceat(is_shuffled, pages.starts)
        rows = np.flatnonzero(pages.spread(has_shuffle))
        moving = np.flatnonzero(is_shuffled[rows])
        answers = page_of_rows(answer_lengths(pages))[rows[moving]]
        reshuffled = self.as_shown * ~is_shuffled[:, None]
        for _ in range(_RESHUFFLES if len(rows) else 0):
            order = rows.copy()
            order[moving] = rows[moving][np.lexsort((self._rng.random(len(moving)), answers))]
            logits = self._scorer.shown_logits(self._inputs.take(order), pages.lengths[has_shuffle])
            reshuffled[order[moving]] += self.of(logits, pages.slots[rows])[moving] / _RESHUFFLES
        gains = self._scorer.layout.targets.gains
        return Predicted(self._alone @ gains, self.as_shown @ gains, reshuffled @ gains)

    @cached_property
    def _usual_factors(self) -> np.ndarray:
        """[slots, targets], from pages in a random order."""
        lengths = self._pages.lengths[:_USUAL_PAGES]
        slots = slots_of_rows(lengths)
        rows = np.lexsort((self._rng.random(len(slots)), page_of_rows(lengths)))
        in_context = self._scorer.probabilities(self._scorer.shown_logits(self._inputs.take(rows), lengths), 0)
        alone = self._alone[rows]
        usual_length = int(np.quantile(lengths, _USUAL_LENGTHS))
        sums = np.zeros((2, usual_length, alone.shape[1]))
        for total, of_rows in zip(sums, (in_context, alone), strict=True):
            np.add.at(total, slots.clip(max=usual_length - 1), of_rows)
        return sums[0] / sums[1] / (in_context.sum(axis=0) / alone.sum(axis=0))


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
        usual = predicted.reshuffled[rows] + effect / (1 + _RESHUFFLES)  # over all the orders, and so apart from luck
        variance = examined * effect**2 * _RESHUFFLES / (1 + _RESHUFFLES)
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
