"""Ours: measuring how far a page's items compete, from its shuffles, which are a randomised experiment.

Where the position-based model says that an order multiplies a label's total by s, the real total Y grows by s^(1−λ).
Let Z be the same outcomes, reweighted to an order in which every slot is examined alike, and less the context effects
that the model rightly predicts. Under the position-based model no order changes Z, and Y / Z is s. With competition,
Z falls by s^(−λ). So for any instrument that is independent of the shopper and the items,

    λ = − (its relative effect on Z) / (its relative effect on Y − its relative effect on Z)

There are two instruments: whether a page was shuffled at all, and how much its shuffle raised the model's own score.
The model's errors only weaken the second, and do not bias it.

That ratio has a weak denominator, and its estimate is biased towards 1. So each λ is tested instead (Anderson and
Rubin, 1949), and the interval is the set of those that pass.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.corrections.context_sums import ContextSums, Predicted
from slaterank.corrections.resampling import BUCKETS, DRAWS, resampling
from slaterank.logs.pages import Pages, page_of_rows
from slaterank.logs.positions import add_padded, answer_lengths, shuffled_rows
from slaterank.logs.roles import ARM, SHUFFLE_CHANCE, SHUFFLE_SET

UNMEASURED = np.arange(1 + DRAWS) % 2.0  # such a λ is taken as 0, with draws that span all that it could be
_TESTED = np.linspace(0, 1, 201)
_CRITICAL = 6.0  # χ² with two degrees of freedom, at 5%
_NIGHTLY_CRITICAL = 13.8  # and at 0.1%, since a deployment asks every night
_FEWEST_POSITIVES = 30  # on shuffled pages; with fewer, resampling cannot judge the noise
_CONTRASTS = 2
_SUMS = 5
_Y, _Z, _CONTEXT, _Y_LEVEL, _Z_LEVEL = range(_SUMS)  # totals times the instrument, and times the instrument's size


class Measured(NamedTuple):
    """One label's λ."""

    draws: np.ndarray = UNMEASURED  # the estimate, and its resampled values
    low: float = 0  # of its 95% interval
    high: float = 1
    proven: float = 0  # a lower end that still holds when it is asked for every night

    @property
    def is_measured(self) -> bool:
        return (self.low, self.high) != (0, 1)

    @property
    def estimate(self) -> tuple[float, float]:
        """With the standard error that its interval implies."""
        return float(self.draws[0]), (self.high - self.low) / (2 * 1.96)


def draws_for_lift(competition: dict[str, Measured], independence: float) -> dict[str, np.ndarray]:
    """Each label's λ. The same shuffles measure the first label's far better than the last one's.

    So the last is shrunk towards the first, as far as pairs of orders are as common as `independence` predicts.
    """
    draws = {label: measured.draws for label, measured in competition.items() if measured.is_measured}
    labels = list(competition)
    if labels and labels[0] in draws:
        last_draws = draws.get(labels[-1], UNMEASURED)
        draws[labels[-1]] = independence * draws[labels[0]] + (1 - independence) * last_draws
    return draws


@dataclass
class ShuffleSums:
    """They add up over chunks, workers and nights."""

    sums: np.ndarray  # [buckets, contrasts, sums, labels]
    slopes: np.ndarray  # [slots, contrasts, sums, labels]: how the sums change with each slot's log θ
    positives: np.ndarray  # [labels], on shuffled pages
    context: ContextSums

    @classmethod
    def empty(cls, labels: int) -> "ShuffleSums":
        shape = _CONTRASTS, _SUMS, labels
        return cls(np.zeros((BUCKETS, *shape)), np.zeros((1, *shape)), np.zeros(labels), ContextSums.empty(labels))

    def __add__(self, other: "ShuffleSums") -> "ShuffleSums":
        return ShuffleSums(
            self.sums + other.sums,
            add_padded(self.slopes, other.slopes),
            self.positives + other.positives,
            self.context + other.context,
        )

    @classmethod
    def of(
        cls,
        pages: Pages,
        config: Config,
        slots: np.ndarray,
        theta: np.ndarray,
        gains: np.ndarray,
        predicted: Predicted,
        is_sampled: np.ndarray | bool = True,
    ) -> "ShuffleSums":
        """Per row: `theta` is NaN where it is unknown, and `gains` [rows, labels] and `predicted` are weighted.

        The unit is one answer. Of those that were not shuffled, only the rows that `is_sampled` count.
        """
        lengths = answer_lengths(pages)
        starts = lengths.cumsum() - lengths
        answer = page_of_rows(lengths)
        is_known = ~np.isnan(theta)
        shuffled = shuffled_rows(pages, config) & is_known

        def mean_theta(rows: np.ndarray) -> np.ndarray:
            sums = np.add.reduceat(np.where(rows, theta, 0), starts)
            return (sums / np.maximum(np.add.reduceat(rows, starts, dtype=int), 1))[answer]

        even_theta = mean_theta(is_known)
        reweighted = gains * np.where(is_known, even_theta / theta, 1)[:, None]
        context = (predicted.as_shown - predicted.pointwise) * (even_theta * is_known)[:, None]
        totals, even_totals, contexts = (np.add.reduceat(by_row, starts) for by_row in (gains, reweighted, context))

        is_shuffled = np.logical_or.reduceat(shuffled, starts)
        counts = is_shuffled | np.broadcast_to(is_sampled, len(answer))[starts]
        theta_deviations = np.where(shuffled, theta - mean_theta(shuffled), 0)
        gained = np.add.reduceat(predicted.pointwise * theta_deviations[:, None], starts)
        examination_gain = gained / (np.add.reduceat(predicted.pointwise * even_theta[:, None], starts) + 1e-30)
        strata = np.where(counts, 1 + _strata(pages, config, starts), 0)
        instruments = [
            _centred(np.broadcast_to((is_shuffled & counts)[:, None], examination_gain.shape), strata),
            _centred(examination_gain * is_shuffled[:, None], is_shuffled.astype(int)),
        ]

        shuffle_sums = cls.empty(gains.shape[1])
        shuffle_sums.slopes = np.zeros((slots[is_known].max(initial=0) + 1, *shuffle_sums.slopes.shape[1:]))
        shuffle_sums.context = ContextSums.of(pages, config, theta, gains, predicted)
        shuffle_sums.positives = ((totals > 0) & is_shuffled[:, None]).sum(axis=0).astype(float)
        buckets = pages.units(config)[starts] % BUCKETS
        rows = np.flatnonzero(is_known & gains.any(axis=1))
        groupings = (strata, is_shuffled.astype(int))
        for contrast, (instrument, groups) in enumerate(zip(instruments, groupings, strict=True)):
            size = np.abs(instrument)
            moments = [instrument * _centred(total, groups) for total in (totals, even_totals, contexts)]
            page_sums = np.stack([*moments, size * totals, size * even_totals], axis=1)
            np.add.at(shuffle_sums.sums[:, contrast], buckets, page_sums)
            for at, weights in ((_Z, instrument), (_Z_LEVEL, size)):
                np.add.at(shuffle_sums.slopes[:, contrast, at], slots[rows], -weights[answer[rows]] * reweighted[rows])
        return shuffle_sums

    def estimates(self, log_theta_draws: np.ndarray | None = None) -> list[Measured]:
        """Per label. `log_theta_draws` [1 + DRAWS, slots] are the deviations of log θ in the same resamplings."""
        totals = np.tensordot(resampling(), self.sums, 1)
        totals[:, :, _Z] -= self.context.slopes()[:, None] * totals[:, :, _CONTEXT]
        if log_theta_draws is not None:
            draws_by_slot = log_theta_draws.take(np.arange(len(self.slopes)), axis=1, mode="clip")
            totals += np.tensordot(draws_by_slot, self.slopes, 1)
        return [
            _inverted_test(totals[..., label]) if positives >= _FEWEST_POSITIVES else Measured()
            for label, positives in enumerate(self.positives)
        ]


def _inverted_test(totals: np.ndarray) -> Measured:
    """From [1 + DRAWS, contrasts, sums]. Each λ's residuals are judged by their own covariance."""
    totals = totals[:, (totals[:, :, [_Y_LEVEL, _Z_LEVEL]] > 0).all(axis=(0, 2))]
    if not totals.shape[1]:
        return Measured()
    competition_loss = -totals[..., _Z] / totals[..., _Z_LEVEL]
    independent_gain = totals[..., _Y] / totals[..., _Y_LEVEL] + competition_loss
    residuals = competition_loss - _TESTED[:, None, None] * independent_gain  # [tested, 1 + DRAWS, contrasts]
    deviations = residuals[:, 1:] - residuals[:, 1:].mean(axis=1, keepdims=True)
    covariances = deviations.transpose(0, 2, 1) @ deviations / DRAWS + 1e-12 * np.eye(totals.shape[1])
    precisions = np.linalg.inv(covariances)
    statistics = np.einsum("tc,tcd,td->t", residuals[:, 0], precisions, residuals[:, 0])
    best = statistics.argmin()
    statistics -= max(0, statistics[best] - _CRITICAL / 2)  # the two instruments disagree, or λ lies beyond its range
    passing = _TESTED[statistics <= _CRITICAL]
    if len(passing) == len(_TESTED):
        return Measured()

    # The draws follow the test's likelihood, in the order in which resampling the users moves the estimate.
    cumulative = np.cumsum(np.exp(-statistics / 2))
    shifts = deviations[best] @ precisions[best] @ independent_gain[0]
    draws = _TESTED[np.searchsorted(cumulative, cumulative[-1] * (shifts.argsort().argsort() + 0.5) / DRAWS)]
    proven = _TESTED[statistics <= _NIGHTLY_CRITICAL][0]
    return Measured(np.append(_TESTED[best], draws), float(passing[0]), float(passing[-1]), float(proven))


def _strata(pages: Pages, config: Config, rows: np.ndarray) -> np.ndarray:
    """Numbers that are equal for answers with the same chance of a shuffle, of one day, arm and surface."""
    keys = [f"number:{SHUFFLE_CHANCE}", f"number:{SHUFFLE_SET}", f"id:{ARM}", f"id:{config.columns.surface}"]
    present_keys = [key for key in keys if key in pages.frame.columns]
    known = pages.frame.select(*present_keys, pl.zeros(pl.len()).alias("day"))[rows]
    if (times := pages.frame.get_column(f"time:{config.columns.time}", default=None)) is not None:
        known = known.with_columns(day=times.gather(rows).floor())
    return known.select(pl.struct(pl.all()).rank("dense")).to_series().to_numpy().astype(int)


def _centred(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[answers, labels] less their group's mean. The group 0 does not count, and gives zeros."""
    sums = np.zeros((groups.max() + 1, values.shape[1]))
    np.add.at(sums, groups, values)
    means = sums / np.maximum(np.bincount(groups), 1)[:, None]
    return (values - means[groups]) * (groups > 0)[:, None]
