"""Position bias: given by the user, measured on shuffled rows, learned, assumed, or left out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from slaterank.config import Config
from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.protocol import Correction
from slaterank.corrections.scored_log import ScoredLog
from slaterank.features.encoder import Encoder
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.category import Category
from slaterank.features.statistics import Statistics
from slaterank.features.vocabulary import RESERVED
from slaterank.io.arrays import Arrays
from slaterank.logs.positions import ShuffleCounts

_FEWEST_CLICKS = 100  # on shuffled rows; with fewer, the measured rates would be mostly noise
_CLICKS_FOR_A_BEND = 1_000  # with fewer, the smooth curve is a plain power of the slot
_LOWEST_RATE = 1e-3
# A fall in clicks as gentle as slot ** -0.5 all counts as relevance. It was chosen on tuning requests.
_RELEVANCE_EXPONENT = 0.5
_LARGEST_BIAS_SHARE = 0.5  # of the fall, on a log scale; see `_assumed_examination`
_SURFACE_PRIOR_CLICKS = 25  # that the common curve counts for, beside a surface's own


@dataclass
class PositionBias(Correction):
    """Past the last slot of each array, its last value goes on."""

    logits: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # [slots, targets]: learned, and added
    examination: np.ndarray = field(default_factory=lambda: np.ones(1))  # [slots]: θ, a factor on the probabilities
    by_surface: np.ndarray = field(default_factory=lambda: np.ones((0, 0)))  # [embedding rows, slots], in its place

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        """The loss needs θ, so it is planned before the training, from the counts that `prepare` has made."""
        return cls(**vars(log.position_bias)), {}

    def to_arrays(self) -> dict[str, Arrays]:
        return {"position-bias": {name: array for name, array in vars(self).items() if array.size}}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> Self:
        return cls(**read("position-bias"))

    def examined(self, slots: np.ndarray | int, surfaces: np.ndarray | None = None) -> np.ndarray:
        if surfaces is None or not self.by_surface.size:
            return self.examination.take(slots, mode="clip")
        return self.by_surface[surfaces, np.minimum(slots, self.by_surface.shape[1] - 1)]

    def on_surface(self, surface: int) -> "PositionBias":
        return PositionBias(self.logits, self.by_surface[surface])


class PositionPlan(NamedTuple):
    examination: np.ndarray  # θ per slot, at most 1; the last value goes on
    is_learned: np.ndarray  # [logged slots]: where the network's own position term applies
    note: str
    is_assumed: bool = False  # which is worth a warning
    by_surface: np.ndarray = np.ones((0, 0))  # as in `PositionBias`


def plan_with_surfaces(encoder: Encoder) -> PositionPlan:
    """Where shuffles measure θ, each surface gets a curve of its own, shrunk towards the common one."""
    statistics = encoder.statistics
    plan = plan_position_bias(encoder.config, statistics)
    feature = encoder.features.declared.get(encoder.config.columns.surface or "")
    is_measured = len(plan.examination) > 1 and not (plan.is_assumed or encoder.config.model.position_bias)
    if not (is_measured and isinstance(feature, Category) and statistics.surface_shuffles):
        return plan
    slots = max(len(plan.examination), *(len(clicks) for clicks, _ in statistics.surface_shuffles.values()))
    common = plan.examination.take(np.arange(slots), mode="clip")
    by_surface = np.tile(common, (encoder.layout.tables[feature.name][0], 1))
    rows = feature.vocabulary.rows_of(hash_ids(list(statistics.surface_shuffles)))
    notes = []
    for (name, counts), row in zip(statistics.surface_shuffles.items(), rows.tolist(), strict=True):
        if row >= RESERVED:
            by_surface[row] = _surface_curve(ShuffleCounts.of_lists(*counts), common)
            notes.append(f" On '{name}': {_first_rates(by_surface[row])}.")
    return plan._replace(by_surface=by_surface, note=plan.note + "".join(notes))


def _surface_curve(shuffles: ShuffleCounts, common: np.ndarray) -> np.ndarray:
    """In slots that its own shuffles do not cover, it runs beside the common curve."""
    covered = shuffles.covered_slots()
    if len(covered) < 2:
        return common
    clicks = shuffles.clicks.sum(axis=1)[covered]
    own = _smoothed(shuffles.examination(), covered, clicks)
    departures = np.interp(np.arange(len(common)), covered, np.log(own[covered] / common[covered]))
    curve = common * np.exp(departures * clicks.sum() / (clicks.sum() + _SURFACE_PRIOR_CLICKS))
    return (curve / curve.max()).clip(_LOWEST_RATE)


def _first_rates(examination: np.ndarray) -> str:
    return ", ".join(f"{rate:.2f}" for rate in examination[:10])


def plan_position_bias(config: Config, statistics: Statistics) -> PositionPlan:
    slots = np.arange(len(statistics.slot_rates))
    if given := config.model.position_bias:
        relative_rates = np.array(given) / max(given)
        return PositionPlan(relative_rates, slots < 0, "Position bias is as model.position_bias gives it.")
    shuffles = ShuffleCounts.of_lists(statistics.shuffle_clicks, statistics.shuffle_pages)
    clicks = shuffles.clicks.sum(axis=1)
    if clicks.sum() >= _FEWEST_CLICKS and len(covered := shuffles.covered_slots()):
        examination = _smoothed(shuffles.examination(), covered, clicks[covered])
        note = (
            f"Position bias is measured from {clicks.sum():,.0f} clicks on shuffled rows: {_first_rates(examination)}."
        )
        return PositionPlan(examination, (slots > covered[-1]) & (not statistics.in_upstream_order), note)
    remedy = (
        "To settle it, shuffle a few pages (`explore: 0.05` in the policy, then columns.shuffled), or set"
        " model.position_bias."
    )
    if clicks.sum():
        remedy = (
            f"The {clicks.sum():.0f} clicks on shuffled rows are too few to settle it; {_FEWEST_CLICKS} are needed."
        )
    if statistics.assumed_examination:
        note = "Position bias is still the one that was assumed on the log in the upstream order."
        return PositionPlan(np.array(statistics.assumed_examination), slots < 0, f"{note} {remedy}", is_assumed=True)
    if statistics.in_upstream_order:
        note = "The log is in its upstream order, so position bias cannot be told from the items' relevance."
        examination = _assumed_examination(config, statistics)
        choice = "It all counts as relevance, which keeps close to the live order."
        if examination[-1] < 1:
            choice = (
                "Clicks fall steeply down the page, so up to half of that fall is taken as bias"
                f" (θ = {examination[-1]:.2f} in slot {len(examination)}), and the rest as relevance."
            )
        return PositionPlan(examination, slots < 0, f"{note} {choice} {remedy}", is_assumed=True)
    note = "Unless the log's order was random, position bias cannot be told from the items' relevance."
    if not config.columns.upstream_rank:
        note += " Without columns.upstream_rank, what that ranker knows beyond the features is lost."
    return PositionPlan(np.ones(1), slots >= 0, f"{note} {remedy}" if config.columns.position else "")


def _assumed_examination(config: Config, statistics: Statistics) -> np.ndarray:
    """A cautious θ for a log that cannot show it.

    GMV weighs probabilities against prices. If a steep fall in clicks all counts as relevance, no price can make up
    for a few upstream ranks, and the page stays the live one. Taking half the fall as bias is safe even if none of it
    was: the page then overshoots the best one by no more than the live order falls short of it.
    Nothing is assumed for a value without prices, or without `RankExtrapolation` to hold back the unshown candidates.
    """
    click_rates = np.array(statistics.slot_rates)[:, 0]
    extrapolates = config.model.residual and config.columns.upstream_rank in config.features
    if "gmv" not in config.value or not extrapolates or len(click_rates) < 2:
        return np.ones(1)
    slots = np.arange(len(click_rates))
    clicks = click_rates * (statistics.slot_rows or _CLICKS_FOR_A_BEND)
    curve = _log_curve(click_rates, slots, clicks)
    fall = np.maximum.accumulate(curve[0] - curve)
    bias = np.clip(fall - _RELEVANCE_EXPONENT * np.log1p(slots), 0, _LARGEST_BIAS_SHARE * fall)
    return np.exp(-np.maximum.accumulate(bias)).clip(_LOWEST_RATE) if bias.any() else np.ones(1)


def _log_curve(rates: np.ndarray, covered: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A smooth curve through the logs of the covered slots' rates, for every slot up to the last of them."""
    slots = np.arange(covered[-1] + 1)
    may_bend = len(covered) >= 5 and weights.sum() >= _CLICKS_FOR_A_BEND
    basis = np.column_stack([np.ones(len(slots)), np.log1p(slots), slots])[:, : 3 if may_bend else 2]
    root = np.sqrt(weights)
    return basis @ np.linalg.lstsq(basis[covered] * root[:, None], np.log(rates) * root)[0]


def _smoothed(rates: np.ndarray, covered: np.ndarray, clicks: np.ndarray) -> np.ndarray:
    """A smooth curve, plus as much of each slot's departure from it as is more than noise (empirical Bayes).

    Noise in θ would be learned, with the opposite sign, as the effect of the upstream rank.
    """
    weights = clicks + 0.5
    curve = _log_curve(rates, covered, weights)
    departures = np.log(rates) - curve[covered]
    true_variance = max(0.0, float(np.average(departures**2 - 1 / weights, weights=weights)))
    curve[covered] += departures * true_variance / (true_variance + 1 / weights)
    return np.exp(curve - curve.max()).clip(_LOWEST_RATE)
