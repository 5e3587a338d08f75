"""How far a page's items take sales from each other, by the log's shuffles and by its pages with two orders.

The sums of all nights are pooled, and give one λ. `decoding/charge.py` charges the items for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from slaterank.corrections.context_sums import ContextSums
from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.order_pairs import OrderPairs
from slaterank.corrections.protocol import ChargeRule, Correction
from slaterank.corrections.resampling import DRAWS
from slaterank.corrections.scored_log import ScoredLog
from slaterank.corrections.shuffle_sums import Measured, ShuffleSums
from slaterank.features.layout import Examples
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import HASH, Pages
from slaterank.logs.positions import ShuffleCounts, add_padded, shuffled_rows

_ORDER_PAIRS = "competition/@pairs"
_OTHERS_PER_SHUFFLED = 4  # pages. Scoring more of those that were not shuffled would add little


@dataclass
class Competition(Correction):
    charge: ChargeRule = field(default_factory=ChargeRule)  # what `rank.competition: auto` charges by
    measured: dict[str, Measured] = field(default_factory=dict)  # per label, for a training's report. It is not stored
    reads_logged_pages: ClassVar[bool] = True

    @classmethod
    def gather(cls, so_far: ShuffleSums | None, pages: Pages, examples: Examples, log: ScoredLog) -> ShuffleSums | None:
        is_shuffled = np.logical_or.reduceat(shuffled_rows(pages, log.encoder.config), pages.starts)
        knows_theta = len(log.position_bias.examination) > 1 and not log.is_position_bias_assumed
        if not (knows_theta and is_shuffled.any()) or log.encoder.statistics.order_leaks:
            return so_far
        sums = _sums(log, pages, examples, is_shuffled)
        return so_far + sums if so_far else sums

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        """Too high a λ costs far more than too low a one, so items are charged by the lower end of its interval."""
        labels = log.encoder.config.labels
        last = log.encoder.layout.targets.first[-1]
        page_starts = np.flatnonzero(log.rows.places == 0)
        pairs = OrderPairs.of(log.rows.positives[:, last], log.probabilities[:, last], page_starts)
        pairs.sums = earlier.added_to(_ORDER_PAIRS, pairs.sums)
        exclusivity = pairs.exclusivity if log.encoder.config.money else 0

        total, sums = _pooled(sum(filter(None, gathered), ShuffleSums.empty(len(labels))), earlier)
        estimates = total.estimates(_theta_noise(_shuffles(log))) if total.positives.any() else [Measured()]
        measured = {label: each for label, each in zip(labels, estimates, strict=False) if each.is_measured}
        proven = estimates[-1].proven if log.encoder.config.money else 0
        return cls(ChargeRule(proven, exclusivity), measured), {_ORDER_PAIRS: pairs.sums, **sums}

    def to_arrays(self) -> dict[str, Arrays]:
        return {"competition": {"charge": np.array(self.charge, float)} if any(self.charge) else {}}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> Self:
        return cls(ChargeRule(*read("competition").get("charge", np.zeros(2)).tolist()))


def _pooled(new: ShuffleSums, earlier: EarlierSums) -> tuple[ShuffleSums, Arrays]:
    """With the earlier nights' sums, and as arrays. Never the nights' estimates: each is biased towards 1."""
    arrays = {"sums": new.sums, "positives": new.positives, "context": new.context.sums}
    arrays = {name: earlier.added_to(f"shuffles/{name}", array) for name, array in arrays.items()}
    old_slopes = earlier.sums("shuffles/slopes")
    has_same_labels = old_slopes is not None and old_slopes.shape[1:] == new.slopes.shape[1:]
    arrays["slopes"] = add_padded(new.slopes, old_slopes) if has_same_labels and old_slopes is not None else new.slopes
    total = ShuffleSums(arrays["sums"], arrays["slopes"], arrays["positives"], ContextSums(arrays["context"]))
    stored = {f"shuffles/{name}": array.astype(np.float32) for name, array in arrays.items()}
    return total, stored if total.positives.any() else {}


def _shuffles(log: ScoredLog) -> ShuffleCounts:
    statistics = log.encoder.statistics
    return ShuffleCounts.of_lists(statistics.shuffle_clicks, statistics.shuffle_pages)


def _theta_noise(shuffles: ShuffleCounts) -> np.ndarray | None:
    """[1 + DRAWS, slots]: errors of log θ. Training smooths θ, so they are mostly one error in how steeply it falls."""
    clicks = shuffles.clicks.sum(axis=1)
    if not clicks.any():
        return None
    depths = np.log1p(np.arange(len(clicks)))
    depths -= np.average(depths, weights=clicks)
    steepness = np.random.default_rng(0).normal(0, (clicks @ depths**2 + 1e-9) ** -0.5, DRAWS)
    return np.outer(np.append(0, steepness), depths)


def _sums(log: ScoredLog, pages: Pages, examples: Examples, is_shuffled: np.ndarray) -> ShuffleSums:
    layout = log.encoder.layout
    is_sampled = pages.per_page(HASH) % 1_000 < 1_000 * _OTHERS_PER_SHUFFLED * is_shuffled.mean()
    rows = np.flatnonzero(pages.spread(is_shuffled | is_sampled))
    chosen = pages.select(is_shuffled | is_sampled)
    inputs = examples.inputs.take(rows)
    weights = examples.weights[rows, None]
    predicted = log.in_context(inputs, chosen).times(weights)
    slots = examples.slots[rows]
    examined = log.position_bias.examined(slots, layout.surfaces(inputs))
    theta = np.where(np.isin(slots, _shuffles(log).covered_slots()), examined, np.nan)
    outcomes = examples.positives[rows] @ layout.targets.gains * weights
    return ShuffleSums.of(chosen, layout.config, slots, theta, outcomes, predicted, pages.spread(is_sampled)[rows])
