"""Beam search: keeping several partial pages, by their summed value."""

import numpy as np

from slaterank.decoding.backend import STACK_ROWS, ItemStates, KVCache
from slaterank.decoding.decode import Filled, GreedySearch, Search, StackCandidates, Tried, best
from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.scorer import Scorer


class BeamSearch(GreedySearch):
    """A page's paths stand together. Its first is always the greedy one, so a beam never does worse than greedy."""

    def __init__(
        self, scorer: Scorer, states: ItemStates, candidates: StackCandidates, rules: StackRules, search: Search
    ) -> None:
        super().__init__(scorer, states, candidates, rules, search)
        self._pages = len(candidates.real)
        self._totals = np.zeros(self._pages)
        # In the sum over a path, a broken rule outweighs any value.
        largest_values = np.abs(candidates.value_weights).sum(axis=2).max(axis=1)
        self._penalties = 1 + 4 * self._size * largest_values

    def run(self) -> Filled:
        filled = super().run()
        totals = self._totals.reshape(self._pages, -1)
        return filled.take(np.arange(self._pages) * totals.shape[1] + totals.argmax(axis=1))

    def _step(self, slot: int, rows: np.ndarray) -> tuple[np.ndarray, KVCache | None]:
        """A wide beam is scored in parts, and its cache entries are dropped, which bounds the memory."""
        paths_at_once = max(1, 2 * STACK_ROWS // rows.shape[1])
        if len(rows) <= paths_at_once:
            return super()._step(slot, rows)
        logits = []
        for start in range(0, len(rows), paths_at_once):
            part = np.s_[start : start + paths_at_once]
            logits.append(self._scorer.backend.step(self._states, rows[part], self._cache.take(part, np.s_[:slot]))[0])
        return np.concatenate(logits), None

    def _contenders(self, tried: Tried, values: np.ndarray) -> np.ndarray:
        """A candidate that cannot win this slot may still begin the best page."""
        counts = np.ones(values.shape, bool)
        greedy_paths = np.s_[:: len(values) // self._pages]
        counts[greedy_paths] = super()._contenders(tried, values)[greedy_paths]
        return counts

    def _pick(
        self, slot: int, tried: np.ndarray, values: np.ndarray, severity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if slot >= self._search.depth:
            return super()._pick(slot, tried, values, severity)
        values = values - self._penalties[self._page, None] * (severity > 0)
        is_full = self._rules.grid.sizes[self._page] <= slot
        values[is_full] = -np.inf
        values[is_full, 0] = 0  # a full page waits, with its total unchanged
        parents, picks = self._extend(values)
        self._follow(parents, slot)
        return parents, picks

    def _extend(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each path's values [paths, n] for the next slot: the new paths' parents, and their picks."""
        totals = self._totals[:, None] + values
        paths_per_page = len(totals) // self._pages
        ranked = totals.reshape(self._pages, -1).copy()
        ranked[np.arange(self._pages), best(values[::paths_per_page])] = np.inf
        kept = np.argsort(-ranked, axis=1, kind="stable")[:, : self._search.beam]
        parents, picks = np.divmod(kept, values.shape[1])
        parents = (parents + np.arange(self._pages)[:, None] * paths_per_page).ravel()
        self._totals = totals[parents, picks.ravel()]
        return parents, picks.ravel()

    def _follow(self, parents: np.ndarray, slot: int) -> None:
        self._page = self._page[parents]
        self._free = self._free[parents]
        self._filled = self._filled.take(parents)
        self._estimates = self._estimates.take(parents)
        earlier = self._cache
        self._cache = KVCache.allocate(len(parents), slot + 1, self._scorer.backend.cache_widths)
        for new, old in zip(self._cache, earlier, strict=True):
            new[:, :slot] = old[parents, :slot]
