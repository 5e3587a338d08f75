"""The data check: whether a day is far off the good days before it, beyond its own noise."""

from collections.abc import Callable, Iterator

import numpy as np

from slaterank import clock
from slaterank.config import Config
from slaterank.deployment.label_checks import part_findings, rate_findings, unusual_levels
from slaterank.deployment.profiles import MISDATED_DAYS, PRICE_LEVELS
from slaterank.deployment.reference import STANDARD_ERRORS, Count, Reference, in_arm, quartiles
from slaterank.deployment.state import Day, Profile, State

REFERENCE_DAYS = 28
_DAYS_WITH_THE_TRAINING_LOG = 7  # good days, after which it is no longer part of the reference
_USUAL_DAYS_BETWEEN = 3  # of the six between two like weekdays. Otherwise it is a lasting fault, and no pattern
# A figure is far off beyond these multiples of the reference's. They are round numbers between a sale and a fault.
_PAGE_LENGTH_FALL = 0.4
_PRESENCE_FALL = 0.7
_MONEY_FACTOR = 4
_NUMBER_FACTOR = 10
_ORPHAN_RISE = 0.3  # of the day's events
_MISDATED_SHARE = 0.2
_STUCK_SHARE = 0.95  # of the rows with one value, where the reference has under `_VARIED_SHARE`
_VARIED_SHARE = 0.75
_FEWEST_ORDERS = 5  # for their median revenue to count
_FEWEST_PAGES = 50  # for a feature's spread to count
_FINDINGS_TOLD = 3

ArmCheck = Callable[[Profile, list[Profile], Config], Iterator[str]]


def check_days(state: State, config: Config, joined: list[str]) -> None:
    """Days that are set aside are checked once more after the new ones, which may show a weekly pattern."""

    def set_aside() -> list[str]:
        return [name for name in state.open_days if state.days[name].problem and not state.days[name].decision]

    for name in sorted({*joined, *set_aside()}):
        _check_day(state, name, config)
    for name in set_aside():
        _check_day(state, name, config)


def findings(day: Day, reference: Reference, config: Config, with_rates: bool = True) -> list[str]:
    found = [*part_findings(day, reference), *(rate_findings(day, reference, config.labels) if with_rates else ())]
    for check in (_money_findings, _presence_findings, _value_findings):
        found += _of_first_arm(check, day, reference, config)
    found += _of_first_arm(_length_findings, day, Reference(reference.days, []), config)
    if day.misdated_share > _MISDATED_SHARE:
        distance = f"over {MISDATED_DAYS} days from their folder's day"
        found.append(f"{day.misdated_share:.0%} of the rows have a '{config.columns.time}' {distance}.")
    return [*found, *_orphan_findings(day, reference)]


def _check_day(state: State, name: str, config: Config) -> None:
    day = state.days[name]
    if not day.digest:
        return
    references = _references(state, name)
    is_weekly = any(not any(rate_findings(day, like, config.labels)) for like in _like_weekdays(state, name))
    problems = [findings(day, reference, config, with_rates=not is_weekly) for reference in references]
    day.problem = " ".join(problems[0][:_FINDINGS_TOLD]) if all(problems) else None
    day.has_odd_money = bool(day.problem) and any(_of_first_arm(_money_findings, day, references[0], config))
    day.levels = {} if day.problem else unusual_levels(day, references[0])


def _references(state: State, name: str) -> list[Reference]:
    """An accepted day starts a new reference, once another confirms it. Until then a day may fit either."""
    before = [state.days[good_day] for good_day in state.good_days if good_day < name]
    start = max((at for at, day in enumerate(before) if day.decision == "accept" and day.problem), default=None)
    spans = [before] if start is None else [before[start:], *([before[:start]] if start == len(before) - 1 else [])]
    references = []
    for days in spans:
        is_first = not days or (days[0] is before[0] and not days[0].problem)
        training_log = [state.baseline] if is_first and len(days) < _DAYS_WITH_THE_TRAINING_LOG else []
        references.append(Reference(days[-REFERENCE_DAYS:], training_log))
    return references


def _like_weekdays(state: State, name: str) -> Iterator[Reference]:
    """References for the labels' rates: the same weekday in the weeks around, and as the training log had it."""
    number = clock.day_number(name)
    for other in (number - 7, number + 7, number - 14):
        between = range(min(number, other) + 1, max(number, other))
        usual_days = sum(state.days.get(clock.day_name(day), Day()).is_good for day in between)
        like = state.days.get(clock.day_name(other), Day())
        has_rates = like.digest and like.decision != "skip" and all(like.positives.values())
        if has_rates and usual_days >= _USUAL_DAYS_BETWEEN * abs(number - other) // 7:
            yield Reference([like], [])
    if state.weekdays:
        *_, of_last_label = state.weekdays.values()
        levels = {label: state.weekdays.get(label, of_last_label)[number % 7] for label in state.baseline.positives}
        positives = {label: count * levels[label] for label, count in state.baseline.positives.items()}
        yield Reference([], [state.baseline.model_copy(update={"positives": positives})])


def _of_first_arm(check: ArmCheck, day: Day, reference: Reference, config: Config) -> list[str]:
    """Those of the first arm that has any."""
    for arm, profile in day.arms.items():
        if found := [f"{text}{in_arm(arm, day)}." for text in check(profile, reference.of_arm(arm), config)]:
            return found
    return []


def _value_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    """A feature that is stuck at one value, or whose unit has changed."""
    for name, spread in checked.spreads.items() if checked.pages >= _FEWEST_PAGES else ():
        spreads = [profile.spreads[name] for profile in reference if name in profile.spreads]
        _, usual_share = quartiles([each.commonest_share for each in spreads] or [1])
        if usual_share >= _VARIED_SHARE:
            continue
        magnitudes = [each.magnitude for each in spreads if each.magnitude]
        if spread.commonest_share >= _STUCK_SHARE:
            figures = f"{spread.commonest_share:.0%} of the rows, against {usual_share:.0%} on good days"
            yield f"'{name}' has one value in {figures}"
        elif spread.magnitude and magnitudes and name != config.columns.price:
            low, high = quartiles(magnitudes)
            if not low / _NUMBER_FACTOR < spread.magnitude < high * _NUMBER_FACTOR:
                figures = f"{spread.magnitude:,.6g}, against {np.median(magnitudes):,.6g} on good days"
                yield f"The 90th percentile of '{name}' is {figures}"


def _money_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    usual_prices = np.array([profile.prices for profile in reference if len(profile.prices) and profile.prices[0] > 0])
    if checked.prices and len(usual_prices):
        spread = np.log(np.median(usual_prices[:, -1]) / np.median(usual_prices[:, 0]))
        allowed = np.log(_MONEY_FACTOR) + STANDARD_ERRORS * spread / np.sqrt(checked.pages)
        for at in (1, 0, 2):
            usual = np.median(usual_prices[:, at])
            if abs(np.log(checked.prices[at] / usual)) > allowed:
                figures = f"{checked.prices[at]:,.6g}, against {usual:,.6g} on good days"
                yield f"The {PRICE_LEVELS[at]:.0%} quantile of '{config.columns.price}' is {figures}"
                return
    if checked.paid_share and checked.positives.get(config.labels[-1], 0) >= _FEWEST_ORDERS:
        usual = np.median([profile.paid_share or 1.0 for profile in reference] or [checked.paid_share])
        if abs(np.log(checked.paid_share / usual)) > np.log(2 * _MONEY_FACTOR):
            figures = f"{checked.paid_share:,.3g} times its price, against {usual:,.3g} on good days"
            yield f"An order's '{config.events[config.labels[-1]].amount}' is {figures}"


def _presence_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    """A page's rows mostly lack a value together, so the noise is that of pages."""
    for name, share in checked.present.items():
        shares = [profile.present[name] for profile in reference if name in profile.present]
        if shares and (count := Count.of(share * checked.pages, checked.pages, shares)).has_fallen(_PRESENCE_FALL):
            usual = 1 - count.usual / checked.pages
            yield f"'{name}' is missing in {1 - share:.0%} of the rows, against {usual:.0%} on good days"


def _length_findings(checked: Profile, reference: list[Profile], config: Config) -> Iterator[str]:
    """Less traffic does no harm, but pages that have lost rows do. The training log's may have had another length."""
    lengths = [profile.rows / profile.pages for profile in reference]
    if lengths and (count := Count.of(checked.rows, checked.pages, lengths)).has_fallen(_PAGE_LENGTH_FALL):
        length = checked.rows / checked.pages
        yield f"A page has {length:.1f} rows, against {count.usual / checked.pages:.1f} on good days"


def _orphan_findings(day: Day, reference: Reference) -> Iterator[str]:
    for label, (events, orphans) in day.events.items():
        earlier_counts = (earlier.events.get(label, (0, 0)) for earlier in reference.days)
        shares = [unmatched / total for total, unmatched in earlier_counts if total]
        count = Count.of(orphans, events, shares) if shares else None
        if count and count.has_risen(1) and orphans > count.high + _ORPHAN_RISE * events:
            figures = f"{orphans / events:.0%} of the '{label}' events fit no shown row"
            yield f"{figures}, against {count.usual / events:.0%} on good days."
