"""How a candidate matches a history, on raw ids and on what the catalogue says of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slaterank.config import Kind
from slaterank.features.coding import KEY


@dataclass
class History:
    """A history column with its repeats removed: the rows of a page mostly share one."""

    keys: np.ndarray  # [distinct, length], newest first; 0 is padding
    listed: np.ndarray  # [distinct, length]: catalogue rows, the last of which is all missing
    of_row: np.ndarray  # [rows], ascending

    @cached_property
    def lengths(self) -> np.ndarray:
        return (self.keys > 0).sum(axis=1)[self.of_row]

    def own(self, item_keys: np.ndarray) -> list[np.ndarray]:
        same = self.keys[self.of_row] == item_keys[:, None]
        whether = same.any(axis=1)
        return [np.log1p(self.lengths), whether, np.log1p(same.sum(axis=1)), whether / np.sqrt(1 + same.argmax(axis=1))]

    def match(self, kind: Kind, candidates: np.ndarray, catalogue: np.ndarray) -> list[np.ndarray]:
        """The columns that `layout.MATCHES` names, for any kind but a number."""
        if kind == "vector":
            return self._similarity(candidates, catalogue)
        return self._overlap(candidates[..., KEY], catalogue[self.listed, :, KEY])

    def gaps(self, numbers: np.ndarray, catalogue: np.ndarray) -> np.ndarray:
        """[n, rows] and [n, items] -> [n, rows]: how far each number is above the mean of the history's items."""
        past = catalogue.take(self.listed, axis=1)
        known = ~np.isnan(past)
        mean = np.where(known, past, 0).sum(axis=2) / np.where(known.any(axis=2), known.sum(axis=2), np.nan)
        gap = numbers - mean[:, self.of_row]
        return np.where(np.isnan(gap), 0, gap)

    def _overlap(self, keys: np.ndarray, past: np.ndarray) -> list[np.ndarray]:
        pool = np.sort((np.arange(len(past))[:, None, None] << 32 | past)[past > 0])
        given = keys > 0
        wanted = (self.of_row[:, None] << 32 | keys)[given]
        counts = np.zeros(keys.shape, np.float32)
        counts[given] = pool.searchsorted(wanted, "right") - pool.searchsorted(wanted)
        size = np.maximum(given.sum(axis=1), 1)
        return [(counts > 0).sum(axis=1) / size, np.sqrt(counts.sum(axis=1) / size / np.maximum(self.lengths, 1))]

    def _similarity(self, vectors: np.ndarray, catalogue: np.ndarray) -> list[np.ndarray]:
        cosines = np.zeros((len(vectors), self.listed.shape[1]), np.float32)
        known = catalogue[self.listed, -1] == 0
        bounds = np.searchsorted(self.of_row, np.arange(len(self.listed) + 1)).tolist()
        norms = np.ones(self.listed.shape, np.float32)
        for at in np.flatnonzero(known.any(axis=1)).tolist():
            rows, past = slice(bounds[at], bounds[at + 1]), catalogue[self.listed[at]]
            cosines[rows], norms[at] = vectors[rows] @ past.T, np.einsum("ij,ij->i", past, past)
        known = known[self.of_row] & (vectors[:, -1:] == 0)
        cosines *= known / np.sqrt(norms[self.of_row] * np.einsum("ij,ij->i", vectors, vectors)[:, None] + 1e-6)
        best = np.where(known, cosines, -1).max(axis=1) * known.any(axis=1)
        return [cosines.sum(axis=1) / np.maximum(known.sum(axis=1), 1), best, cosines[:, 0]]
