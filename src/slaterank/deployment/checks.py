"""The data check: whether a day is far off the good days before it, beyond its own noise.

A figure is compared with the nearer quartile of the reference's days, so one sale among them does no harm.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.deployment.profiles import PRICE_LEVELS
from slaterank.deployment.state import Day, Profile, State

_REFERENCE_DAYS = 28
_DAYS_WITH_THE_TRAINING_LOG = 7  # good days, after which it is no longer part of the reference
_STANDARD_ERRORS = 3
# A figure is far off beyond these multiples of the reference's. They are round numbers between a sale and a fault.
_LABEL_FALL = 0.55
_FIRST_LABEL_RISE = 1.5
_LATER_LABEL_RISE = 6
_PAGE_LENGTH_FALL = 0.4
_PRESENCE_FALL = 0.7
_MONEY_FACTOR = 4
_ORPHAN_RISE = 0.3  # of the day's events
_SALE_EXPONENT = 0.65  # in a sale, orders rise by at least this power of the clicks' rise. Bots order nothing
_FEWEST_ORDERS = 5  # for their median revenue to count


class _Count(NamedTuple):
    """Beside what the reference's lower quartile, median and upper quartile would give."""

    observed: float
    low: float
    usual: float
    high: float

    @classmethod
    def of(cls, observed: float, exposure: float, rates: Sequence[float]) -> "_Count":
        low, high = np.quantile(rates, 0.25, method="lower"), np.quantile(rates, 0.75, method="higher")
        return cls(observed, exposure * float(low), exposure * float(np.median(rates)), exposure * float(high))

    def has_fallen(self, factor: float) -> bool:
        return self.observed < factor * self.low and _errors_between(self.observed, self.low) > _STANDARD_ERRORS

    def has_risen(self, factor: float) -> bool:
        return self.observed > factor * self.high and _errors_between(self.high + 1, self.observed) > _STANDARD_ERRORS


@dataclass
class _Reference:
    days: list[Day]
    training_log: list[Profile]  # one or none

    def of_arm(self, arm: str) -> list[Profile]:
        """A new arm is compared with all the others."""
        arm_profiles = [day.arms[arm] for day in self.days if arm in day.arms]
        return [*self.training_log, *(arm_profiles or [profile for day in self.days for profile in day.arms.values()])]


def check_day(state: State, name: str, config: Config) -> str | None:
    """What is wrong with the day, if anything. An accepted day starts a new reference, once another confirms it."""
    before = [state.days[good_day] for good_day in state.good_days if good_day < name]
    start = max((at for at, day in enumerate(before) if day.decision == "accept" and day.problem), default=None)
    spans = [before] if start is None else [before[start:], *([before[:start]] if start == len(before) - 1 else [])]
    problems = []
    for days in spans:
        is_first = days == before[: len(days)] and not (days and days[0].problem)
        training_log = [state.baseline] if is_first and len(days) < _DAYS_WITH_THE_TRAINING_LOG else []
        reference = _Reference(days[-_REFERENCE_DAYS:], training_log)
        problems.append(" ".join(list(_findings(state.days[name], reference, config))[:3]))
    return problems[0] if all(problems) else None


def _findings(day: Day, reference: _Reference, config: Config) -> Iterator[str]:
    """Of each kind, the first arm's that has one."""
    yield from _label_findings(day, reference, config)
    for check in (_money_findings, _presence_findings, _length_findings):
        found = [
            (arm, text) for arm, profile in day.arms.items() for text in check(profile, reference.of_arm(arm), config)
        ]
        yield from (f"{text}{_where(arm, day)}." for arm, text in found if arm == found[0][0])
    yield from _orphan_findings(day, reference)


def _label_findings(day: Day, reference: _Reference, config: Config) -> Iterator[str]:
    """Of all the arms together, which shows a smaller fault, and then of each."""
    counts: dict[str, dict[str | None, _Count]] = {}
    for label in config.labels:
        by_arm: dict[str | None, _Count] = {}
        for arm, arm_profile in day.arms.items():
            rates = [p.positives[label] / p.expected[label] for p in reference.of_arm(arm) if p.expected.get(label)]
            by_arm |= (
                {arm: _Count.of(arm_profile.positives[label], arm_profile.expected[label], rates)} if rates else {}
            )
        if by_arm:
            counts[label] = {None: _Count(*np.sum(list(by_arm.values()), axis=0)), **by_arm}
    for label, by_arm in counts.items():
        for name, count in by_arm.items():
            is_first = label == config.labels[0]
            rise = _FIRST_LABEL_RISE if is_first else _LATER_LABEL_RISE
            is_sale = is_first and len(config.labels) > 1 and _is_sale(count, counts.get(config.labels[-1]))
            if count.has_fallen(_LABEL_FALL) or (count.has_risen(rise) and not is_sale):
                rows = day.arms[name].rows if name else sum(profile.rows for profile in day.arms.values())
                figures = f"{count.observed / rows:.3%} of the rows, against {count.usual / rows:.3%} on good days"
                yield f"'{label}' is on {figures}{_where(name, day)}."
                break


def _is_sale(clicks: _Count, orders_by_arm: dict[str | None, _Count] | None) -> bool:
    if not orders_by_arm:
        return False
    orders = orders_by_arm[None]
    return bool(orders.observed >= orders.usual * (clicks.observed / max(clicks.usual, 1)) ** _SALE_EXPONENT)


def _money_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    usual_prices = np.array([profile.prices for profile in reference if len(profile.prices) and profile.prices[0] > 0])
    if checked.prices and len(usual_prices):
        spread = np.log(np.median(usual_prices[:, -1]) / np.median(usual_prices[:, 0]))
        allowed = np.log(_MONEY_FACTOR) + _STANDARD_ERRORS * spread / np.sqrt(checked.pages)
        for at in (1, 0, 2):
            usual = np.median(usual_prices[:, at])
            if abs(np.log(checked.prices[at] / usual)) > allowed:
                figures = f"{checked.prices[at]:,.6g}, against {usual:,.6g} on good days"
                yield f"The {PRICE_LEVELS[at]:.0%} quantile of '{config.columns.price}' is {figures}"
                return
    if checked.paid_share and checked.positives[config.labels[-1]] >= _FEWEST_ORDERS:
        usual = np.median([profile.paid_share or 1.0 for profile in reference] or [checked.paid_share])
        if abs(np.log(checked.paid_share / usual)) > np.log(2 * _MONEY_FACTOR):
            figures = f"{checked.paid_share:,.3g} times its price, against {usual:,.3g} on good days"
            yield f"An order's '{config.events[config.labels[-1]].amount}' is {figures}"


def _presence_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    """A page's rows mostly lack a value together, so the noise is that of pages."""
    for name, share in checked.present.items():
        shares = [profile.present[name] for profile in reference if name in profile.present]
        if shares and (count := _Count.of(share * checked.pages, checked.pages, shares)).has_fallen(_PRESENCE_FALL):
            usual = 1 - count.usual / checked.pages
            yield f"'{name}' is missing in {1 - share:.0%} of the rows, against {usual:.0%} on good days"


def _length_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    """Less traffic does no harm, but pages that have lost rows do. The training log's may have had another length."""
    lengths = [profile.rows / profile.pages for profile in reference if profile.buckets]
    if lengths and (count := _Count.of(checked.rows, checked.pages, lengths)).has_fallen(_PAGE_LENGTH_FALL):
        length = checked.rows / checked.pages
        yield f"A page has {length:.1f} rows, against {count.usual / checked.pages:.1f} on good days"


def _orphan_findings(day: Day, reference: _Reference) -> Iterator[str]:
    for label, (events, orphans) in day.events.items():
        shares = [
            event_counts[1] / event_counts[0]
            for earlier in reference.days
            if (event_counts := earlier.events.get(label)) and event_counts[0]
        ]
        count = _Count.of(orphans, events, shares) if shares else None
        if count and count.has_risen(1) and orphans > count.high + _ORPHAN_RISE * events:
            figures = f"{orphans / events:.0%} of the '{label}' events fit no shown row"
            yield f"{figures}, against {count.usual / events:.0%} on good days."


def _where(arm: str | None, day: Day) -> str:
    return f", in the arm '{arm}'" if arm and len(day.arms) > 1 else ""


def _errors_between(smaller: float, larger: float) -> float:
    """The root of a Poisson count has a standard error of one half."""
    return float(2 * (np.sqrt(larger) - np.sqrt(smaller + 3 / 8)))
