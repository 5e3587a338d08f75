"""The one rule by which the corrections forget: what was gathered earlier halves in weight every so many days."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from slaterank.io.arrays import Arrays

HALF_LIFE_DAYS = 28
POSITION_HALF_LIFE_DAYS = 7  # a few shuffles measure it, and a new layout changes it overnight
_WEIGHT_WITHOUT_TIME = 0.7  # per warm start, where the logs have no times


def weight_after(days: float | None, half_life: float = HALF_LIFE_DAYS) -> float:
    return _WEIGHT_WITHOUT_TIME if days is None else 0.5 ** (max(days, 0) / half_life)


@dataclass
class EarlierSums:
    """Of the model that a warm start continues."""

    arrays: Arrays = field(default_factory=dict)
    weight: float = 1
    read_stored: Callable[[str], Arrays] = lambda _: {}  # what its corrections stored, by file

    def sums(self, name: str) -> np.ndarray | None:
        return self.weight * self.arrays[name] if name in self.arrays else None

    def added_to(self, name: str, new: np.ndarray) -> np.ndarray:
        """Sums of another shape, as after a new label, are dropped."""
        old = self.sums(name)
        return new + old if old is not None and old.shape == new.shape else new

    def sample(self, name: str) -> np.ndarray | None:
        """Rows, the newest first. They fade by losing their oldest."""
        rows = self.arrays.get(name)
        return None if rows is None else rows[: math.ceil(self.weight * len(rows))]
