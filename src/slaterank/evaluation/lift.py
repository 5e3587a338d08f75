"""The lift: the relative change in each label and in GMV, had the model ordered the shown items.

It is doubly robust under the position-based model. With θ a slot's examination rate, and r the model's prediction for
the first slot, each item earns

    θ(new) · r(on the new page) + θ(new) / θ(logged) · (outcome − θ(logged) · r(as shown))

which is θ(new) · (r(new) − r(shown)) + θ(new) / θ(logged) · outcome. θ is resampled together with the pages.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.evaluation.scorecard import LIFT, Draws, Outcomes
from slaterank.evaluation.sums import BUCKETS, DRAWS, resampling
from slaterank.logs.labels import Targets, row_weights
from slaterank.logs.pages import Pages
from slaterank.logs.positions import ShuffleCounts, add_padded, first_slots, shuffled_rows

NOT_PLACED = -1
_NEARLY_ALL = 0.99
_FLAT = 0.9  # on real pages, the lower half is examined far less than this
_FEWEST_CLICKS_A_SLOT = 5  # with fewer, some slots have none, and resampling cannot see their noise
_Z_SUM = 1.96 + 0.84  # for a two-sided test at 5%, with 80% power
_SKETCH = 4_096  # the smallest hashes of users, from which their number is estimated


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
    def _log_deviations(self) -> np.ndarray:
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
        deviations = self._log_deviations[:, new_slots] - self._log_deviations[:, old_slots]
        inflation = np.exp(deviations[1:].var(axis=0) / 2)
        return self.rates[0, new_slots] / self.rates[0, old_slots] / inflation * (1 + deviations)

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


class Reordering(NamedTuple):
    """Per row of a chunk, for one ranker."""

    slots: np.ndarray  # on its page, or NOT_PLACED
    changes: dict[str, np.ndarray]  # per label and for gmv: r on the new page, less r as shown


def estimate_examination(log: Iterable[Pages], config: Config, position_base: int | None) -> Examination | None:
    """From the log's shuffled rows, or else from the config."""
    counts = ShuffleCounts(np.zeros((BUCKETS, 0, 0)), np.zeros((0, 0)))
    shuffled_pages = movable_pages = 0
    for pages in log if config.columns.shuffled else ():
        shuffled = shuffled_rows(pages, config)
        slots = pages.slots + pages.spread(first_slots(pages, config, position_base))
        clicks = Targets(config).logged(pages)[:, 0] * row_weights(pages, config)
        counts += ShuffleCounts.count(slots, pages.lengths, shuffled, clicks, pages.units(config) % BUCKETS, BUCKETS)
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


class LiftSums:
    def __init__(self, examination: Examination) -> None:
        self._examination = examination
        self._logged: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(BUCKETS))
        self._context: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((BUCKETS, 1)))  # by new slot
        self._moved: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1 + DRAWS))  # per draw
        self._unit_sketch = np.zeros(0, np.int64)
        self.rows = self.fixed_rows = 0

    def add(self, pages: Pages, config: Config, outcomes: Outcomes, reordering: Reordering) -> None:
        scope = self._examination.scope
        rates = self._examination.rates
        counted = pages.spread(scope.pages(pages, config))
        logged_slots = scope.slots(pages, config)
        new_slots = logged_slots - pages.slots + reordering.slots
        is_removed = counted & (reordering.slots == NOT_PLACED)
        is_moved = counted & ~is_removed & scope.covers(logged_slots) & scope.covers(new_slots)
        buckets = outcomes.rows.bucket
        last = rates.shape[1] - 1
        for name, changes in reordering.changes.items():
            earned = outcomes.gains[name] * outcomes.weights * counted
            self._logged[name] += np.bincount(buckets, earned, BUCKETS)
            rows = np.flatnonzero((earned > 0) & (is_moved | is_removed))
            ratios = self._examination.ratios(new_slots[rows], logged_slots[rows]) * is_moved[rows]
            gained = (ratios - 1) * earned[rows]
            self._moved[name] += (gained * resampling()[:, buckets[rows]]).sum(axis=1)
            context = np.zeros((BUCKETS, last + 1))
            np.add.at(
                context, (buckets[is_moved], new_slots[is_moved].clip(0, last)), (changes * outcomes.weights)[is_moved]
            )
            self._context[name] = add_padded(self._context[name], context)
        self.rows += int(counted.sum())
        self.fixed_rows += int((counted & ~scope.covers(logged_slots)).sum())
        self._unit_sketch = np.union1d(self._unit_sketch, pages.units(config)[counted])[:_SKETCH]

    def draws(self) -> Draws:
        examination = self._examination
        found = {}
        slots = np.arange(examination.rates.shape[1])
        rates = examination.ratios(slots, np.full_like(slots, examination.scope.is_covered.argmax()))
        for name, logged in self._logged.items():
            gained = self._moved[name] + ((resampling() @ self._context[name]) * rates).sum(axis=1)
            totals = resampling() @ logged
            found[name, LIFT, "all"] = gained / np.where(totals > 0, totals, np.nan)
        return found

    def units_needed(self, name: str, lift: float) -> float | None:
        """Per arm, for an A/B test as long as this log to show `lift`. Units are users, or else pages."""
        sums = self._logged[name]
        sketch = self._unit_sketch
        if abs(lift) < 1e-6 or not sums.any():
            return None
        units = len(sketch) if len(sketch) < _SKETCH else (_SKETCH - 1) * 2**62 / float(sketch[-1])
        sum_of_squares = sums.var() * BUCKETS  # of the units' own totals, since they fall into buckets at random
        squared_variation = max(units * sum_of_squares / sums.sum() ** 2 - 1, 0.0)
        return float(2 * _Z_SUM**2 * squared_variation / lift**2)
