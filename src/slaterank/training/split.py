"""Which pages of a log are trained on, which are held out, and which a model has seen before."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from slaterank.config import Config
from slaterank.logs.outcomes import marks
from slaterank.logs.pages import HASH, TIME, Log, Pages
from slaterank.model.parts import Seen

_HELD_OUT_SHARE, _HELD_OUT_PAGES = 0.1, 20_000


@dataclass
class Selection:
    """Some of a log's pages. The arrays cover all of them, in the log's order."""

    log: Log
    hashes: np.ndarray
    marks: np.ndarray
    lengths: np.ndarray
    times: np.ndarray  # in days; NaN without a time column
    chosen: np.ndarray

    @classmethod
    def all_of(cls, log: Log, config: Config) -> "Selection":
        parts = [
            (p.per_page(HASH), marks(p, config), p.lengths, p.per_page(TIME) if TIME in p.frame else p.lengths * np.nan)
            for p in log
        ]
        hashes, known_by, lengths, times = map(np.concatenate, zip(*parts, strict=True))
        return cls(log, hashes, known_by, lengths, times, np.ones(len(hashes), bool))

    def __iter__(self) -> Iterator[Pages]:
        at = 0
        for pages in self.log if self.chosen.any() else ():
            chosen, at = self.chosen[at : at + len(pages)], at + len(pages)
            if chosen.any():
                yield pages.select(chosen)

    def __len__(self) -> int:
        return int(self.chosen.sum())

    def only(self, chosen: np.ndarray) -> "Selection":
        return replace(self, chosen=self.chosen & chosen)

    @property
    def rows(self) -> int:
        return int(self.lengths[self.chosen].sum())

    @property
    def days(self) -> np.ndarray:
        """Of each chosen page; all 0 without a time."""
        return np.floor(np.nan_to_num(self.times[self.chosen])).astype(int)

    def held_out(self) -> np.ndarray:
        """A tenth of the chosen pages: the latest where there is a time."""
        order = np.lexsort((self.hashes, np.nan_to_num(self.times), self.chosen))
        held = np.zeros(len(order), bool)
        held[order[len(order) - min(int(len(self) * _HELD_OUT_SHARE), _HELD_OUT_PAGES) :]] = True
        return held

    def among(self, seen: Seen) -> np.ndarray:
        return seen.holds(self.marks) | (self.times <= seen.until)
