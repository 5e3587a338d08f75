"""What each arm earned: GMV a page in its three factors, and the arms compared by a confidence sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slaterank.deployment.profiles import BUCKETS
from slaterank.deployment.state import Day, Profile

_ALPHA = 0.05
_TIGHTEST_AT_DAYS = 14
_FEWEST_ORDERS = 30  # in each arm, before which the sums are not yet normal


def factors(profiles: Sequence[Profile]) -> dict[str, Any]:
    """GMV a page is the product of clicks a page, conversion and order value. Clicks are the first label."""
    pages = sum(profile.pages for profile in profiles)
    clicks, orders = (sum(list(profile.positives.values())[at] for profile in profiles) for at in (0, -1))
    has_money = any(profile.gmv is not None for profile in profiles)
    gmv = sum(profile.gmv or 0 for profile in profiles)
    return {
        "pages": pages,
        "gmv_per_page": gmv / pages if has_money else None,
        "clicks_per_page": clicks / pages,
        "conversion": orders / clicks if clicks else None,
        "order_value": gmv / orders if has_money and orders else None,
    }


def compare_arms(days: Sequence[Day], arm: str, control: str) -> dict[str, Any] | None:
    """The lift in GMV a page, or without prices in the last label. Its 95% interval may be read every day.

    Each day is a stratum, so a share may change on the way. The variance is that between buckets of visitors, who come
    back on other days. The interval is the asymptotic confidence sequence of Waudby-Smith and others (2021).
    """
    days = [day for day in days if arm in day.arms and control in day.arms]
    if not days:
        return None
    sums = np.array([[day.arms[name].buckets for day in days] for name in (arm, control)])  # [arms, days, 2, buckets]
    pages, earned = sums[:, :, 0], sums[:, :, 1]
    day_pages = pages.sum(axis=2, keepdims=True)
    day_means = earned.sum(axis=2, keepdims=True) / day_pages
    weights = 1 / (1 / day_pages).sum(axis=0)
    totals = (weights * day_means).sum(axis=(1, 2))
    found: dict[str, Any] = {"arm": arm, "against": control, "days": len(days), "lift": None, "low": None, "high": None}
    if (totals <= 0).any():
        return found
    found["lift"] = float(totals[0] / totals[1] - 1)
    orders = [sum(list(day.arms[name].positives.values())[-1] for day in days) for name in (arm, control)]
    if min(orders) >= _FEWEST_ORDERS:
        influence = (weights * (earned - day_means * pages) / day_pages).sum(axis=1) / totals[:, None]
        error = np.sqrt(np.square(influence[0] - influence[1]).sum() * BUCKETS / (BUCKETS - 1))
        radius = error * _anytime_multiplier(len(days))
        found["low"], found["high"] = (totals[0] / totals[1] * np.exp([-radius, radius]) - 1).tolist()
    return found


def _anytime_multiplier(days: int) -> float:
    """In place of 1.96. It is about 3."""
    spread = days * (-2 * np.log(_ALPHA) + np.log(1 - 2 * np.log(_ALPHA))) / _TIGHTEST_AT_DAYS
    return float(np.sqrt((1 + 1 / spread) * np.log((1 + spread) / _ALPHA**2)))
