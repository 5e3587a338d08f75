"""The pages that a model was trained on, so that a warm start skips them and `evaluate` can say so."""

from dataclasses import dataclass, field

import numpy as np

from slaterank.features.kernels import find

REMEMBERED_PAGES = 5_000_000
UNKNOWN = -1


@dataclass
class SeenPages:
    """The latest pages are known one by one, and older ones by their time."""

    fingerprints: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # sorted
    times: np.ndarray = field(default_factory=lambda: np.zeros(0))  # in days; NaN without a time column
    until: np.ndarray = field(default_factory=lambda: np.array([-np.inf]))  # pages up to then are not listed
    positives: np.ndarray | None = None  # [pages, 2]: of the first and the last label, or UNKNOWN

    def __post_init__(self) -> None:
        if self.positives is None:
            self.positives = np.full((len(self.times), 2), UNKNOWN, np.int16)

    def positives_of(self, fingerprints: np.ndarray) -> np.ndarray:
        assert self.positives is not None
        return np.vstack([self.positives, [UNKNOWN, UNKNOWN]])[find(self.fingerprints, fingerprints)]

    def holds(self, fingerprints: np.ndarray) -> np.ndarray:
        return find(self.fingerprints, fingerprints) >= 0

    def covers(self, fingerprints: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.holds(fingerprints) | (times <= self.until)

    def plus(self, fingerprints: np.ndarray, times: np.ndarray, positives: np.ndarray) -> "SeenPages":
        assert self.positives is not None
        positives = np.vstack([self.positives, positives]).astype(np.int16)
        fingerprints = np.append(self.fingerprints, fingerprints)
        times = np.append(self.times, times)
        dropped, kept = np.split(np.argsort(times, kind="stable"), [max(0, len(times) - REMEMBERED_PAGES)])
        kept = kept[np.argsort(fingerprints[kept])]
        until = np.nanmax(np.append(times[dropped], self.until), keepdims=True)
        return SeenPages(fingerprints[kept], times[kept], until, positives[kept])
