"""The data check of the labels: their rates over the day, in each arm, in each hour, and in each slice of the pages."""

from collections.abc import Iterator

import numpy as np

from slaterank.deployment.profiles import HOUR
from slaterank.deployment.reference import Count, Reference, in_arm
from slaterank.deployment.state import Day

# A rate is far off beyond these multiples of the reference's. They are round numbers between a sale and a fault.
_FALL = 0.55
_FIRST_LABEL_RISE = 1.5
_LATER_LABEL_RISE = 6
_PART_FALL = 0.2  # of one arm, slice or run of hours. Less than that may be how a model or an app performs
_PART_ERRORS = 4.5  # standard errors, since a day has a hundred such parts
_SMALLEST_PART = 0.05  # of the day's pages
_HOUR_RUNS = (2, 3, 4, 6, 9)
_STEADY_ARM = 0.8  # an arm at so much of its usual rate shows that the events still arrive
_STEADY_POSITIVES = 20
_SALE_EXPONENT = 0.65  # in a sale, orders rise by at least this power of the clicks' rise. Bots order nothing
_UNUSUAL_LEVEL = 1.4


def rate_findings(day: Day, reference: Reference, labels: list[str]) -> Iterator[str]:
    """Of all the arms together. What only one arm shows is that arm's result, and no fault of the day."""
    totals = _totals(day, reference)
    rows = sum(profile.rows for profile in day.arms.values())
    for label, count in totals.items():
        is_first = label == labels[0]
        is_sale = is_first and len(labels) > 1 and _is_sale(count, totals.get(labels[-1]))
        has_risen = count.has_risen(_FIRST_LABEL_RISE if is_first else _LATER_LABEL_RISE) and not is_sale
        if (count.has_fallen(_FALL) or has_risen) and not any(map(_is_steady, _by_arm(day, reference, label).values())):
            figures = f"{count.observed / rows:.3%} of the rows, against {count.usual / rows:.3%} on good days"
            yield f"'{label}' is on {figures}."


def part_findings(day: Day, reference: Reference) -> Iterator[str]:
    """An arm, an app or some hours that have lost nearly all their events, while the rest of the day has them."""
    for label in day.positives:
        by_arm = _by_arm(day, reference, label)
        for arm, count in by_arm.items():
            others = [other for name, other in by_arm.items() if name != arm]
            others_have_them = sum(other.observed for other in others) > _FALL * sum(other.usual for other in others)
            if others_have_them and count.has_fallen(_PART_FALL, _PART_ERRORS):
                yield (
                    f"'{label}' came {count.observed:,.0f} times, where {count.usual:,.0f} were due{in_arm(arm, day)}."
                )
        for column in day.slices:
            counts = ((_lost(day, reference, label, column, values), where) for where, values in _parts(day, column))
            if lost := [(count, where) for count, where in counts if count]:
                count, where = max(lost, key=lambda found: _PART_FALL * found[0].usual - found[0].observed)
                yield f"'{label}' came {count.observed:,.0f} times {where}, where {count.usual:,.0f} were due."


def unusual_levels(day: Day, reference: Reference) -> dict[str, float]:
    """Each label's rate over the usual one, if any is clearly unlike that, as in a sale or on a quiet weekend."""
    totals = _totals(day, reference)
    if not any(count.has_risen(_UNUSUAL_LEVEL) or count.has_fallen(1 / _UNUSUAL_LEVEL) for count in totals.values()):
        return {}
    return {label: round((count.observed + 1) / (count.usual + 1), 3) for label, count in totals.items()}


def _by_arm(day: Day, reference: Reference, label: str) -> dict[str, Count]:
    counts = {}
    for arm, profile in day.arms.items():
        profiles = [each for each in reference.of_arm(arm) if each.expected.get(label)]
        rates = [each.positives[label] / each.expected[label] for each in profiles]
        if rates:
            counts[arm] = Count.of(profile.positives[label], profile.expected[label], rates)
    return counts


def _totals(day: Day, reference: Reference) -> dict[str, Count]:
    by_label = {label: _by_arm(day, reference, label) for label in day.positives}
    counts = {label: list(by_arm.values()) for label, by_arm in by_label.items() if by_arm}
    return {label: Count(*np.sum(of_arms, axis=0).tolist()) for label, of_arms in counts.items()}


def _is_steady(count: Count) -> bool:
    return count.usual >= _STEADY_POSITIVES and _STEADY_ARM * count.usual < count.observed < count.usual / _STEADY_ARM


def _is_sale(clicks: Count, orders: Count | None) -> bool:
    return bool(orders and orders.observed >= orders.usual * (clicks.observed / max(clicks.usual, 1)) ** _SALE_EXPONENT)


def _parts(day: Day, column: str) -> Iterator[tuple[str, list[str]]]:
    """Each in words, with its values of the column."""
    if column != HOUR:
        yield from ((f"with '{value}' in '{column}'", [value]) for value in day.slices[column])
        return
    for length in _HOUR_RUNS:
        for first in range(25 - length):
            yield f"from {first}:00 to {first + length}:00 UTC", [str(hour) for hour in range(first, first + length)]


def _lost(day: Day, reference: Reference, label: str, column: str, values: list[str]) -> Count | None:
    """It is held to the rest of its day, times its usual ratio to that. A part without a past must have none at all."""
    pages, positives, expected = _sums([day], column, values, label)
    rest_rate = _rest_rate([day], label, positives, expected)
    if pages < _SMALLEST_PART * day.pages or positives >= _PART_FALL * expected * rest_rate:
        return None
    earlier = [each for each in reference.days if column in each.slices and label in each.positives]
    _, earlier_positives, earlier_expected = _sums(earlier, column, values, label)
    earlier_rest_rate = _rest_rate(earlier, label, earlier_positives, earlier_expected)
    if earlier_expected and earlier_rest_rate:
        usual_ratio = earlier_positives / earlier_expected / earlier_rest_rate
    elif positives or label != next(iter(day.positives)):  # a surface may well have no orders
        return None
    else:
        usual_ratio = 1
    count = Count.of(positives, expected, [rest_rate * usual_ratio])
    return count if count.has_fallen(_PART_FALL, _PART_ERRORS) else None


def _sums(days: list[Day], column: str, values: list[str], label: str) -> tuple[int, float, float]:
    parts = [day.slices[column][value] for day in days for value in values if value in day.slices[column]]
    pages = sum(part.pages for part in parts)
    return pages, sum(part.positives[label] for part in parts), sum(part.expected[label] for part in parts)


def _rest_rate(days: list[Day], label: str, positives: float, expected: float) -> float:
    """Of those days, less a part of them. It is 0 where it cannot be told."""
    rest_expected = sum(arm.expected[label] for day in days for arm in day.arms.values()) - expected
    rest_positives = sum(day.positives[label] for day in days) - positives
    return rest_positives / rest_expected if rest_positives >= _STEADY_POSITIVES and rest_expected > 0 else 0
