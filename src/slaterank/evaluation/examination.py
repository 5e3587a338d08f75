"""Each slot's examination rate θ, as a log's shuffled rows show it, with its resampled values."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slaterank.config import Config
from slaterank.evaluation.sums import BUCKETS, DRAWS, resampling
from slaterank.logs.labels import Targets, row_weights
from slaterank.logs.pages import Pages
from slaterank.logs.positions import ShuffleCounts, answer_lengths, first_slots, shuffled_rows

_NEARLY_ALL = 0.99
_FLAT = 0.9  # on real pages, the lower half is examined far less than this
_FEWEST_CLICKS_A_SLOT = 5  # with fewer, some slots have none, and resampling cannot see their noise


@dataclass
class LiftScope:
    """Which rows the lift may move."""

    position_base: int | None
    is_covered: np.ndarray  # per slot; the last value goes on
    on_shuffled_pages: bool

    def slots(self, pages: Pages, config: Config) -> np.ndarray:
        return pages.slots + pages.spread(first_slots(pages, config, self.position_base))

    def pages(self, pages: Pages, config: Config) -> np.ndarray:
        return ~np.logical_or.reduceat(shuffled_rows(pages, config), pages.starts) | self.on_shuffled_pages

    def covers(self, slots: np.ndarray) -> np.ndarray:
        return self.is_covered.take(slots, mode="clip")


@dataclass
class Examination:
    scope: LiftScope
    rates: np.ndarray  # [1 + DRAWS, slots]: θ, and 1 where it is unknown. The last value goes on
    clicks: float | None  # on shuffled rows; None if the user gave θ

    @cached_property
    def log_deviations(self) -> np.ndarray:
        """[1 + DRAWS, slots]: how far each draw's log θ is from their mean. The first row is zero."""
        drawn = np.log(self.rates[1:])
        return np.vstack([np.zeros(drawn.shape[1]), drawn - drawn.mean(axis=0)])

    def ratios(self, new_slots: np.ndarray, old_slots: np.ndarray) -> np.ndarray:
        """[1 + DRAWS, rows]: θ(new) / θ(old), and its draws.

        Noise in θ raises the mean of a ratio, as for a log-normal variable, and that is taken out. The draws are linear
        in log θ (the delta method). Ratios of resampled counts would have long tails, and give too wide an interval.
        """
        last = self.rates.shape[1] - 1
        new_slots = new_slots.clip(0, last)
        old_slots = old_slots.clip(0, last)
        deviations = self.log_deviations[:, new_slots] - self.log_deviations[:, old_slots]
        inflation = np.exp(deviations[1:].var(axis=0) / 2)
        return self.rates[0, new_slots] / self.rates[0, old_slots] / inflation * (1 + deviations)

    def of_slots(self, slots: np.ndarray) -> np.ndarray:
        """θ, or NaN where no shuffle covers the slot."""
        return np.where(self.scope.covers(slots), self.rates[0].take(slots, mode="clip"), np.nan)

    @property
    def has_few_clicks(self) -> bool:
        return self.clicks is not None and self.clicks < _FEWEST_CLICKS_A_SLOT * self.scope.is_covered.sum()

    @property
    def is_flat(self) -> bool:
        """Whether the lower half of the covered slots is examined about as much as the upper half, beyond noise."""
        rates = self.rates[:, self.scope.covers(np.arange(self.rates.shape[1]))]
        half = -(-rates.shape[1] // 2)
        ratios = rates[:, -half:].mean(axis=1) / rates[:, :half].mean(axis=1)
        return bool(np.quantile(ratios, 0.025) > _FLAT)


def estimate_examination(log: Iterable[Pages], config: Config, position_base: int | None) -> Examination | None:
    """From the log's shuffled rows, or else from the config."""
    counts = ShuffleCounts(np.zeros((BUCKETS, 0, 0)), np.zeros((0, 0)))
    shuffled_pages = movable_pages = 0
    for pages in log if config.columns.shuffled else ():
        shuffled = shuffled_rows(pages, config)
        slots = pages.slots + pages.spread(first_slots(pages, config, position_base))
        clicks = Targets(config).logged(pages)[:, 0] * row_weights(pages, config)
        counts += ShuffleCounts.count(
            slots, answer_lengths(pages), shuffled, clicks, pages.units(config) % BUCKETS, BUCKETS
        )
        shuffled_pages += int(np.logical_or.reduceat(shuffled, pages.starts).sum())
        movable_pages += int((pages.lengths > 1).sum())
    all_shuffled = shuffled_pages >= _NEARLY_ALL * movable_pages > 0
    if counts.clicks.any() and len(covered := counts.covered_slots()):
        draws = (resampling() @ counts.clicks.reshape(BUCKETS, -1)).reshape(-1, *counts.pages.shape)
        rates = np.ones((1 + DRAWS, covered[-1] + 2))
        rates[:, covered] = ShuffleCounts(draws, counts.pages).examination()
        is_covered = np.isin(np.arange(covered[-1] + 2), covered)
        return Examination(LiftScope(position_base, is_covered, all_shuffled), rates, float(counts.clicks.sum()))
    if given := config.model.position_bias:
        rates = np.tile(np.array(given) / given[0], (1 + DRAWS, 1))
        return Examination(LiftScope(position_base, np.ones(1, bool), all_shuffled), rates, None)
    return None
