"""What the data check holds a day against, and when a count is far off it.

A figure is compared with the nearer quartile of the reference's days, so one sale among them does no harm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank.deployment.state import Day, Profile

STANDARD_ERRORS = 3


class Count(NamedTuple):
    """Beside what the reference's lower quartile, median and upper quartile would give."""

    observed: float
    low: float
    usual: float
    high: float

    @classmethod
    def of(cls, observed: float, exposure: float, rates: Sequence[float]) -> "Count":
        low, high = quartiles(rates)
        return cls(observed, exposure * low, exposure * float(np.median(rates)), exposure * high)

    def has_fallen(self, factor: float, errors: float = STANDARD_ERRORS) -> bool:
        return self.observed < factor * self.low and _errors_between(self.observed, self.low) > errors

    def has_risen(self, factor: float) -> bool:
        return self.observed > factor * self.high and _errors_between(self.high + 1, self.observed) > STANDARD_ERRORS


@dataclass
class Reference:
    days: list[Day]
    training_log: list[Profile]  # one or none

    def of_arm(self, arm: str) -> list[Profile]:
        """A new arm is compared with all the others."""
        arm_profiles = [day.arms[arm] for day in self.days if arm in day.arms]
        return [*self.training_log, *(arm_profiles or [profile for day in self.days for profile in day.arms.values()])]


def quartiles(values: Sequence[float]) -> tuple[float, float]:
    return float(np.quantile(values, 0.25, method="lower")), float(np.quantile(values, 0.75, method="higher"))


def in_arm(arm: str | None, day: Day) -> str:
    return f", in the arm '{arm}'" if arm and len(day.arms) > 1 else ""


def _errors_between(smaller: float, larger: float) -> float:
    """The root of a Poisson count has a standard error of one half."""
    return float(2 * (np.sqrt(larger) - np.sqrt(smaller + 3 / 8)))
