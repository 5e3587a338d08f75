"""Which pages of a log are trained on, which are held out, and which a model has seen before."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from slaterank.data.pages import HASH, TIME, Log, Pages
from slaterank.features.layout import Statistics

_HELD_OUT_SHARE, _HELD_OUT_PAGES = 0.1, 20_000


@dataclass
class Selection:
    """Some of a log's pages. The arrays cover all of them, in the log's order."""

    log: Log
    hashes: np.ndarray
    lengths: np.ndarray
    times: np.ndarray | None
    chosen: np.ndarray

    @classmethod
    def all_of(cls, log: Log) -> "Selection":
        parts = [(p.per_page(HASH), p.lengths, *([p.per_page(TIME)] if TIME in p.frame else [])) for p in log]
        hashes, lengths, *times = map(np.concatenate, zip(*parts, strict=True))
        return cls(log, hashes, lengths, times[0] if times else None, np.ones(len(hashes), bool))

    def __iter__(self) -> Iterator[Pages]:
        at = 0
        for pages in self.log:
            chosen, at = self.chosen[at : at + len(pages)], at + len(pages)
            if chosen.any():
                yield pages.select(chosen)

    def __len__(self) -> int:
        return int(self.chosen.sum())

    def only(self, chosen: np.ndarray) -> "Selection":
        return Selection(self.log, self.hashes, self.lengths, self.times, self.chosen & chosen)

    @property
    def rows(self) -> int:
        return int(self.lengths[self.chosen].sum())

    @property
    def days(self) -> np.ndarray:
        """Of each chosen page; all 0 without a time."""
        return np.zeros(len(self), int) if self.times is None else np.floor(self.times[self.chosen]).astype(int)

    def held_out(self) -> np.ndarray:
        """A tenth of the chosen pages: the latest where there is a time."""
        order = np.lexsort((self.hashes, np.zeros(len(self.hashes)) if self.times is None else self.times, self.chosen))
        held = np.zeros(len(order), bool)
        held[order[len(order) - min(int(len(self) * _HELD_OUT_SHARE), _HELD_OUT_PAGES) :]] = True
        return held

    def seen_by(self, statistics: Statistics) -> np.ndarray:
        """By time where there is one. Without, only a whole log that comes again is recognised."""
        if self.times is None or self.log.fingerprint in statistics.logs:
            return np.full(len(self.hashes), self.log.fingerprint in statistics.logs)
        days, of_page = np.unique(np.floor(self.times).astype(int), return_inverse=True)
        return self.times <= np.array([statistics.days.get(day, -np.inf) for day in days.tolist()])[of_page]

    def mark_seen(self, statistics: Statistics) -> None:
        if self.times is None:
            statistics.logs = sorted({*statistics.logs, self.log.fingerprint})
            return
        days, times = self.days, self.times[self.chosen]
        for day in np.unique(days).tolist():
            statistics.days[day] = max(float(times[days == day].max()), statistics.days.get(day, -np.inf))
