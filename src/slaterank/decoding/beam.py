"""Beam search: keeping several partial pages, by their summed value."""

import numpy as np

from slaterank.decoding import greedy


class Beam:
    """A page's paths stand together. Its first is always the greedy one, so a beam never does worse than greedy."""

    def __init__(self, pages: int, width: int) -> None:
        self._pages = pages
        self._width = width
        self._totals = np.zeros(pages)

    def extend(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each path's values [paths, n] for the next slot: the new paths' parents, and their picks."""
        totals = self._totals[:, None] + values
        paths_per_page = len(totals) // self._pages
        ranked = totals.reshape(self._pages, -1).copy()
        ranked[np.arange(self._pages), greedy.best(values[::paths_per_page])] = np.inf
        kept = np.argsort(-ranked, axis=1, kind="stable")[:, : self._width]
        parents, picks = np.divmod(kept, values.shape[1])
        parents = (parents + np.arange(self._pages)[:, None] * paths_per_page).ravel()
        self._totals = totals[parents, picks.ravel()]
        return parents, picks.ravel()

    def winners(self) -> np.ndarray:
        """[pages]: each page's best path."""
        totals = self._totals.reshape(self._pages, -1)
        return np.arange(self._pages) * totals.shape[1] + totals.argmax(axis=1)
