"""One arm's lift over another, with a 95% interval that may be read every day.

The unit is the visitor. Each period of steady shares is a stratum, so a visitor whom a ramp moves counts in each period
for the arm that served them then. The variance is that between buckets of visitors, which are the same in all periods.
The interval is the asymptotic confidence sequence of Waudby-Smith and others (2021).

Axes: the two arms (the control first), periods, buckets.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slaterank.deployment.experiments.sums import BUCKETS, NEW_VISITORS, WEEK_VISITORS
from slaterank.deployment.state import Segment

_ALPHA = 0.05
_TIGHTEST_AT_DAYS = 14
_FEWEST_POSITIVES = 30  # in each arm, before which the sums are not yet normal


class Metric(NamedTuple):
    numerator: str
    denominator: str | None = None  # by default, the visitors
    positives: str | None = None  # the label that an amount comes with
    covariate: str | None = None  # its value from before the test


class Lift(NamedTuple):
    control: float | None = None
    treatment: float | None = None
    lift: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None  # valid whenever it is read, as the interval is


class Comparison:
    """Of some arms with some others, over segments that are in order."""

    def __init__(
        self,
        segments: Sequence[Segment],
        control: Sequence[str],
        treatment: Sequence[str],
        days: int,
        week_shares: Mapping[float, float] | None = None,
    ) -> None:
        """With `week_shares`, the visitors are those of each period's last seven days, times that period's share."""
        self._segments = segments
        self._sides = (control, treatment)
        self._days = days
        self._periods = {period: at for at, period in enumerate(dict.fromkeys(segment.period for segment in segments))}
        if week_shares:
            last_of_periods = list({segment.period: segment for segment in segments}.values())
            shares = np.array([week_shares[period] for period in self._periods])
            visitors = self._stacked(WEEK_VISITORS, last_of_periods) * shares[:, None]
        else:
            visitors = self._stacked(NEW_VISITORS, segments)
        self._has_both = (visitors.sum(axis=2) > 0).all(axis=0)
        self._visitors = visitors[:, self._has_both]
        self._counts = self._visitors.sum(axis=2, keepdims=True)
        precisions = 1 / (1 / self._counts).sum(axis=0)
        self._weights = precisions / max(precisions.sum(), 1e-9)  # [periods, 1]

    @property
    def visitors(self) -> np.ndarray:
        """[arms]"""
        return self._counts.sum(axis=(1, 2))

    def totals(self, name: str) -> np.ndarray:
        """[arms]"""
        return self._sums(name).sum(axis=(1, 2))

    def lift(self, metric: Metric) -> Lift:
        if not self._has_both.any():
            return Lift()
        levels, influence = self._mean(metric.numerator)
        if metric.denominator:
            denominators, of_denominator = self._mean(metric.denominator)
            if not denominators.all():
                return Lift()
            levels = levels / denominators
            influence = (influence - levels[:, None] * of_denominator) / denominators[:, None]
        if metric.covariate:
            levels, influence = self._adjusted(levels, influence, metric.covariate)
        control, treatment = levels.tolist()
        if not control:
            return Lift(control, treatment)
        found = Lift(control, treatment, (treatment - control) / abs(control))

        variances = np.square(influence).sum(axis=1) * BUCKETS / (BUCKETS - 1)
        positives = np.abs(self.totals(metric.positives or metric.numerator))
        positives_due = (positives / self.visitors).max() * self.visitors
        if positives.min() >= _FEWEST_POSITIVES and levels.min() > 0:
            error = math.sqrt(self._at_least_pooled(variances / levels**2).sum())
            return self._with_interval(found, math.log(treatment / control), error, is_log=True)
        if positives_due.min() >= _FEWEST_POSITIVES:  # a margin may be negative, and a broken arm may sell nothing
            of_control, of_treatment = self._at_least_pooled(variances)
            error = math.sqrt(of_treatment + of_control * max(1, (treatment / control) ** 2)) / abs(control)
            return self._with_interval(found, (treatment - control) / abs(control), error, is_log=False)
        return found

    def _stacked(self, name: str, segments: Sequence[Segment]) -> np.ndarray:
        stacked = np.zeros((2, len(self._periods), BUCKETS))
        for segment in segments:
            for side, arms in enumerate(self._sides):
                for sums in (segment.arms[arm].sums for arm in arms if arm in segment.arms):
                    stacked[side, self._periods[segment.period]] += sums.get(name, 0)
        return stacked

    def _sums(self, name: str) -> np.ndarray:
        return self._stacked(name, self._segments)[:, self._has_both]

    def _mean(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Per visitor [arms], and each bucket's influence on that [arms, buckets]."""
        sums = self._sums(name)
        means = sums.sum(axis=2, keepdims=True) / self._counts
        influence = self._weights * (sums - means * self._visitors) / self._counts
        return (self._weights * means).sum(axis=(1, 2)), influence.sum(axis=1)

    def _adjusted(self, levels: np.ndarray, influence: np.ndarray, covariate: str) -> tuple[np.ndarray, np.ndarray]:
        """CUPED (Deng and others, 2013), with the slope fitted between the buckets."""
        before, of_before = self._mean(covariate)
        slope = (influence * of_before).sum() / max(np.square(of_before).sum(), 1e-300)
        overall = np.average(before, weights=self.visitors)
        return levels - slope * (before - overall), influence - slope * of_before

    def _at_least_pooled(self, variances: np.ndarray) -> np.ndarray:
        """A small arm that has had none of the rare large orders looks both worse and surer than it is."""
        per_unit_variance = (self._weights**2 / self._counts).sum(axis=(1, 2))
        pooled = np.average(variances / per_unit_variance, weights=self.visitors)
        return np.maximum(variances, pooled * per_unit_variance)

    def _with_interval(self, found: Lift, effect: float, error: float, is_log: bool) -> Lift:
        """The radius is about 3 standard errors, where a single look would have 1.96."""
        if not error:
            return found
        spread = self._days * (-2 * math.log(_ALPHA) + math.log(1 - 2 * math.log(_ALPHA))) / _TIGHTEST_AT_DAYS
        radius = error * math.sqrt((1 + 1 / spread) * math.log((1 + spread) / _ALPHA**2))
        low, high = (math.expm1(bound) if is_log else bound for bound in (effect - radius, effect + radius))
        p = math.sqrt(1 + spread) * math.exp(-((effect / error) ** 2) / (2 + 2 / spread))
        return found._replace(low=low, high=high, p=min(1.0, p))
