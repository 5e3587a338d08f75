"""The greedy search for one page that ran into a dead end. A look-ahead now holds a way to finish it."""

import numpy as np

from slaterank.decoding.backend import ItemStates
from slaterank.decoding.decode import GreedySearch, Search, StackCandidates, Tried
from slaterank.decoding.rules.look_ahead import LookAhead
from slaterank.decoding.scorer import Scorer


class GuidedSearch(GreedySearch):
    def __init__(
        self, scorer: Scorer, states: ItemStates, page: StackCandidates, guide: LookAhead, search: Search
    ) -> None:
        super().__init__(scorer, states, page, guide.rules, search)
        self._guide = guide

    def _mask(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        allowed, severity = super()._mask(slot)
        return allowed | self._guide.planned(slot, self._free[0]), severity

    def _estimated_values(self, slot: int, allowed: np.ndarray, pair_logits: np.ndarray) -> np.ndarray:
        """The best candidate with which the plan goes on is always on the shortlist."""
        values = super()._estimated_values(slot, allowed, pair_logits)
        planned_values = np.where(self._guide.planned(slot, self._free[0]), values[0], -np.inf)
        values[0, planned_values.argmax()] = np.inf
        return values

    def _contenders(self, tried: Tried, values: np.ndarray) -> np.ndarray:
        """The look-ahead may refuse the favourites, so all count."""
        return np.ones(values.shape, bool)

    def _pick(
        self, slot: int, tried: np.ndarray, values: np.ndarray, severity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        preferred = np.lexsort((-values[0], severity[0]))
        preferred = preferred[values[0, preferred] > -np.inf]
        choice = self._guide.choose(slot, tried[0, preferred].tolist())
        return np.zeros(1, int), preferred[[choice]]
