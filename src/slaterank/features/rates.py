"""Counts and label rates of ids, and the two ways to keep a training row's own label out of them."""

import numpy as np

from slaterank.features.vocabulary import RESERVED, Vocabulary

FOLDS = 5
_PRIOR_POSITIVES = 3.0
Entries = dict[str, np.ndarray]  # per column, the vocabulary entry of each row


def rate_inputs(tallies: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """[rows, 1 + labels]: the log count, then the log of each label's smoothed lift over its prior."""
    seen, positives = tallies[:, :1], tallies[:, 1:]
    return np.hstack([np.log1p(seen), np.log((positives + _PRIOR_POSITIVES) / (seen * priors + _PRIOR_POSITIVES))])


def _tally(table: np.ndarray, at: tuple[np.ndarray, ...], outcomes: np.ndarray) -> None:
    for column in range(outcomes.shape[1]):
        np.add.at(table[..., column], at, outcomes[:, column])
    table[..., :RESERVED, :] = 0


class EarlierDays:
    """A row sees the tallies of strictly earlier days, which fade with age."""

    def __init__(self, vocabularies: dict[str, Vocabulary], half_life: float, day: int | None) -> None:
        self._vocabularies, self._half_life, self._day = vocabularies, half_life, day
        self._today = {name: np.zeros_like(known.tallies) for name, known in vocabularies.items()}
        self._open: int | None = None

    def read_and_add(self, entries: Entries, outcomes: np.ndarray, day: int) -> dict[str, np.ndarray]:
        if day != self._open:
            self.close()
            self._open = day
        for name, today in self._today.items():
            _tally(today, (entries[name],), outcomes)
        return {name: known.tallies[entries[name]] for name, known in self._vocabularies.items()}

    def close(self) -> None:
        if self._open is None:
            return
        gap = 0 if self._day is None else self._open - self._day
        for name, known in self._vocabularies.items():
            known.tallies *= 0.5 ** (max(gap, 0) / self._half_life)
            known.tallies += self._today[name] * 0.5 ** (max(-gap, 0) / self._half_life)
            self._today[name][:] = 0
        self._day, self._open = self._open - min(gap, 0), None


class OtherFolds:
    """A row sees the tallies of the other folds. Leaving out its page alone would let the rate reveal its label."""

    def __init__(self, vocabularies: dict[str, Vocabulary]) -> None:
        self._vocabularies = vocabularies
        self._folds = {
            name: np.zeros((FOLDS, *known.tallies.shape), np.float32) for name, known in vocabularies.items()
        }

    def add(self, entries: Entries, outcomes: np.ndarray, folds: np.ndarray) -> None:
        for name, table in self._folds.items():
            _tally(table, (folds, entries[name]), outcomes)

    def read(self, entries: Entries, folds: np.ndarray) -> dict[str, np.ndarray]:
        others = (np.arange(FOLDS)[:, None] != folds)[..., None]
        return {
            name: known.tallies[entries[name]] + (self._folds[name][:, entries[name]] * others).sum(axis=0)
            for name, known in self._vocabularies.items()
        }

    def close(self) -> None:
        """Scoring uses every fold, shrunk to the size that training saw."""
        for name, known in self._vocabularies.items():
            known.tallies += self._folds[name].sum(axis=0) * (1 - 1 / FOLDS)
