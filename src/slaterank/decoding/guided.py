"""The greedy search for pages that ran into a dead end. Each now has a look-ahead, which holds a way to finish it."""

import numpy as np

from slaterank.decoding.backend import ItemStates
from slaterank.decoding.decode import GreedySearch, Search, StackCandidates, Tried
from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.rules.look_ahead import LookAhead
from slaterank.decoding.scorer import Scorer


class GuidedSearch(GreedySearch):
    def __init__(
        self,
        scorer: Scorer,
        states: ItemStates,
        candidates: StackCandidates,
        rules: StackRules,
        search: Search,
        guides: list[LookAhead],
    ) -> None:
        super().__init__(scorer, states, candidates, rules, search)
        self._guides = guides

    def _planned(self, slot: int) -> np.ndarray:
        return np.array([guide.planned(slot, free) for guide, free in zip(self._guides, self._free, strict=True)])

    def _mask(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        allowed, severity = super()._mask(slot)
        return allowed | self._planned(slot), severity

    def _estimated_values(self, slot: int, allowed: np.ndarray, pair_logits: np.ndarray) -> np.ndarray:
        """The best candidate with which the plan goes on is always on the shortlist."""
        values = super()._estimated_values(slot, allowed, pair_logits)
        values[self._page, np.where(self._planned(slot), values, -np.inf).argmax(axis=1)] = np.inf
        return values

    def _contenders(self, tried: Tried, values: np.ndarray) -> np.ndarray:
        """The look-ahead may refuse the favourites, so all count."""
        return np.ones(values.shape, bool)

    def _pick(
        self, slot: int, tried: np.ndarray, values: np.ndarray, severity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        picks = np.zeros(len(values), int)
        for page in np.flatnonzero(slot < self._rules.grid.sizes):
            preferred = np.lexsort((-values[page], severity[page]))
            preferred = preferred[values[page, preferred] > -np.inf]
            picks[page] = preferred[self._guides[page].choose(slot, tried[page, preferred].tolist())]
        return self._page, picks
