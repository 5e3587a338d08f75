"""The lift: the relative change in each label and in money, had the model ordered the shown items.

It is inverse propensity weighting under the position-based model, plus the model's own context term. With θ a slot's
examination rate, and r the model's prediction for the first slot, each item earns

    θ(new) / θ(logged) · outcome + β · θ(new) · (r(on the new page) − r(as shown))

where β is how far the model's context effects held on the shuffled rows. So θ must be right: the estimate is not
doubly robust. Each total is then divided by s^λ, where s is the growth of its label, or for money of the last one, and
λ is that label's competition. θ, β and λ are resampled together with the pages.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.corrections.resampling import BUCKETS, DRAWS, resampling
from slaterank.corrections.shuffle_sums import UNMEASURED
from slaterank.evaluation.examination import Examination
from slaterank.evaluation.scorecard import Outcomes
from slaterank.logs.pages import Pages

NOT_PLACED = -1
_Z_SUM = 1.96 + 0.84  # for a two-sided test at 5%, with 80% power
_SKETCH = 4_096  # the smallest hashes of users, from which their number is estimated
_LEAST_GROWTH = 1e-3


class Reordering(NamedTuple):
    """Per row of a chunk, for one ranker."""

    slots: np.ndarray  # on its page, or NOT_PLACED
    changes: dict[str, np.ndarray]  # per label and kind of money: r on the new page, less r as shown


class LiftSums:
    """Of one ranker, on the whole log or on one slice of it."""

    def __init__(self, examination: Examination, config: Config) -> None:
        self._examination = examination
        self._config = config
        self._logged: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(BUCKETS))
        self._gained: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1 + DRAWS))
        self._context: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1 + DRAWS))
        self._unit_sketch = np.zeros(0, np.int64)
        self.rows = 0
        self.fixed_rows = 0
        slots = np.arange(examination.rates.shape[1])
        self._rates = examination.ratios(slots, examination.scope.first_covered_slots())

    def add(self, pages: Pages, outcomes: Outcomes, reordering: Reordering, in_slice: np.ndarray | bool = True) -> None:
        scope = self._examination.scope
        counted = pages.spread(scope.pages(pages, self._config)) & in_slice
        logged_slots = scope.slots(pages, self._config)
        new_slots = scope.slots(pages, self._config, reordering.slots)
        is_removed = counted & (reordering.slots == NOT_PLACED)
        is_moved = counted & ~is_removed & scope.covers(logged_slots) & scope.covers(new_slots)
        buckets = outcomes.rows.bucket
        used_buckets, bucket_of_moved = np.unique(buckets[is_moved], return_inverse=True)
        for name, changes in reordering.changes.items():
            earned = outcomes.gains[name] * outcomes.weights * counted
            self._logged[name] += np.bincount(buckets, earned, BUCKETS)

            rows = np.flatnonzero((earned != 0) & (is_moved | is_removed))
            ratios = self._examination.ratios(new_slots[rows], logged_slots[rows]) * is_moved[rows]
            self._gained[name] += ((ratios - 1) * resampling()[:, buckets[rows]]) @ earned[rows]

            context = np.zeros((len(used_buckets), self._rates.shape[1]))
            cells = bucket_of_moved, new_slots[is_moved].clip(0, context.shape[1] - 1)
            np.add.at(context, cells, (changes * outcomes.weights)[is_moved])
            self._context[name] += ((resampling()[:, used_buckets] @ context) * self._rates).sum(axis=1)
        self.rows += int(counted.sum())
        self.fixed_rows += int((counted & ~scope.covers(logged_slots)).sum())
        self._unit_sketch = np.union1d(self._unit_sketch, pages.units(self._config)[counted])[:_SKETCH]

    def add_context(self, slopes: np.ndarray) -> None:
        """Once, when all the pages are added. `slopes` [1 + DRAWS, labels] are β."""
        labels = self._config.labels
        for name, context_gain in self._context.items():
            self._gained[name] += context_gain * slopes[:, labels.index(name) if name in labels else -1]

    def lifts(self, competition: Mapping[str, np.ndarray], pages: "LiftSums | None" = None) -> dict[str, np.ndarray]:
        """Draws per label and kind of money. Competition acts on whole `pages`, if this slice holds only parts."""
        found = {}
        for name in self._logged:
            label = name if name in self._config.labels else self._config.labels[-1]
            competed = competition.get(label, UNMEASURED)
            totals = self.totals(name)
            corrected = (totals + self._gained[name]) / (pages or self).growth(label) ** competed
            found[name] = (corrected - totals) / np.abs(totals)  # a smaller loss is a gain
        return found

    def totals(self, name: str) -> np.ndarray:
        totals = resampling() @ self._logged[name]
        return np.where(totals != 0, totals, np.nan)

    def growth(self, label: str) -> np.ndarray:
        """s, the factor on a label's total under the position-based model. A baseline may lack the label."""
        if label not in self._logged:
            return np.ones(1)
        return np.fmax(1 + self._gained[label] / self.totals(label), _LEAST_GROWTH)

    def units_needed(self, name: str, lift: float) -> float | None:
        """Per arm, for an A/B test as long as this log to show `lift`. Units are users, or else pages."""
        sums = self._logged[name]
        sketch = self._unit_sketch
        if abs(lift) < 1e-6 or not sums.sum():
            return None
        units = len(sketch) if len(sketch) < _SKETCH else (_SKETCH - 1) * 2**62 / float(sketch[-1])
        sum_of_squares = sums.var() * BUCKETS  # of the units' own totals, since they fall into buckets at random
        squared_variation = max(units * sum_of_squares / sums.sum() ** 2 - 1, 0.0)
        return float(2 * _Z_SUM**2 * squared_variation / lift**2)
