"""A model's context effects on logged pages, and on other orders of the shuffled ones."""

from functools import cached_property

import numpy as np

from slaterank.config import Config
from slaterank.corrections.context_sums import RESHUFFLES, Predicted
from slaterank.decoding.scorer import Scorer
from slaterank.features.layout import Inputs
from slaterank.logs.pages import Pages, page_of_rows, slots_of_rows
from slaterank.logs.positions import answer_lengths, shuffled_rows

_USUAL_PAGES = 400  # of each chunk, on which the model's average effect in each slot is found
_USUAL_LENGTHS = 0.9  # the share of those pages whose slots are told apart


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
        for _ in range(RESHUFFLES if len(rows) else 0):
            order = rows.copy()
            order[moving] = rows[moving][np.lexsort((self._rng.random(len(moving)), answers))]
            logits = self._scorer.shown_logits(self._inputs.take(order), pages.lengths[has_shuffle])
            reshuffled[order[moving]] += self.of(logits, pages.slots[rows])[moving] / RESHUFFLES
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
