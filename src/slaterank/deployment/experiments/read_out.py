"""A deployment's tests, running and finished, and what each has found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.config.policy import MAIN
from slaterank.deployment.experiments.lift import Comparison, Lift, Metric
from slaterank.deployment.experiments.periods import MISMATCH_ERRORS, errors_from_share
from slaterank.deployment.experiments.rows import PAGE_VIEWS, usual_metrics
from slaterank.deployment.experiments.sums import NEW_VISITORS, WEEK_DAYS, counts_in_tests
from slaterank.deployment.state import Segment, State

Json = dict[str, Any]
DatedSegments = list[tuple[str, Segment]]

_MORE_VISITS = 0.05  # by which a better page may raise a day's visitors, by bringing them back


@dataclass
class Experiment:
    """A test belongs to its arms as they are defined. Their shares may change, and other arms may come and go."""

    treatment: Sequence[str]
    control: Sequence[str]
    segments: DatedSegments

    @property
    def days(self) -> list[str]:
        return list(dict.fromkeys(day for day, _ in self.segments))

    def through(self, last_day: str) -> "Experiment":
        return replace(self, segments=[(day, segment) for day, segment in self.segments if day <= last_day])

    def comparison(self) -> Comparison:
        return Comparison([segment for _, segment in self.segments], self.control, self.treatment, len(self.days))

    def last_week(self) -> Comparison:
        """A period that ended within the week knows only the visitors of its own last seven days.

        So they count by the share of those days' page views that lie in the week. It is the same for both arms.
        """
        week = self._week_through(self.days[-1])
        last_days = {segment.period: day for day, segment in self.segments}
        shares = {
            period: _page_views(week, period) / max(_page_views(self._week_through(last_days[period]), period), 1)
            for period in {segment.period for segment in week}
        }
        return Comparison(week, self.control, self.treatment, min(len(self.days), WEEK_DAYS), week_shares=shares)

    def _week_through(self, last_day: str) -> list[Segment]:
        first_day = clock.day_name(clock.day_number(last_day) - WEEK_DAYS + 1)
        return [segment for day, segment in self.segments if first_day <= day <= last_day]


def _page_views(segments: list[Segment], period: float) -> float:
    arms = (arm for segment in segments if segment.period == period for arm in segment.arms.values())
    return sum(sum(arm.sums.get(PAGE_VIEWS, ())) for arm in arms)


def counted_segments(state: State) -> DatedSegments:
    days = sorted(state.days.items())
    return [(name, segment) for name, day in days if counts_in_tests(day) for segment in day.segments or ()]


def experiments_of(segments: DatedSegments, treatment: Sequence[str], control: Sequence[str]) -> list[Experiment]:
    """The latest last. A new one starts where either side is defined anew."""
    found: list[Experiment] = []
    definitions: dict[str, str] = {}
    for day, segment in segments:
        if not all(any(arm in segment.arms for arm in side) for side in (treatment, control)):
            continue
        known = {arm: segment.arms[arm].definition for arm in (*treatment, *control) if arm in segment.arms}
        known = {arm: definition for arm, definition in known.items() if definition}
        if not found or any(definitions.get(arm, definition) != definition for arm, definition in known.items()):
            found.append(Experiment(treatment, control, []))
        definitions |= known
        found[-1].segments.append((day, segment))
    return found


def all_experiments(state: State) -> list[Experiment]:
    """Each arm against the control and against MAIN. The running ones come first, and MAIN's first among them."""
    segments = counted_segments(state)
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for _, segment in segments:
        control = segment.control if segment.control in segment.arms else MAIN
        for arm in segment.arms:
            for against in (other for other in (MAIN, control) if other != arm and arm != control):
                pairs[frozenset((arm, against))] = (arm, against)
    found = [each for arm, against in pairs.values() for each in experiments_of(segments, [arm], [against])]

    def precedence(each: Experiment) -> tuple[int, bool, bool, Sequence[str]]:
        return -clock.day_number(each.days[-1]), MAIN not in each.treatment, MAIN in each.control, each.treatment

    return sorted(found, key=precedence)


def metric_of(name: str, config: Config) -> Metric:
    return Metric(name, positives=config.labels[-1] if name in config.money else None)


def read_out(state: State, config: Config) -> list[Json]:
    last_day = max((day for day, _ in counted_segments(state)), default="")
    return [_result(each, config, is_running=each.days[-1] == last_day) for each in all_experiments(state)]


def mismatches(experiment: Experiment, shares: tuple[float, float] | None = None) -> list[tuple[str, str]]:
    """Sample ratio mismatches, each with its day. `shares` stand in for the policy's, the control's first."""
    found: list[tuple[str, str]] = []
    new_visitors: dict[float, list[float]] = {}  # so far, per period
    sides = (experiment.control, experiment.treatment)
    for day, segment in experiment.segments:
        arms = [[segment.arms[arm] for arm in side if arm in segment.arms] for side in sides]
        planned = shares or [sum(arm.share or 0 for arm in side) for side in arms]
        if not all(planned):
            continue
        share = planned[0] / sum(planned)
        of_day = [sum(arm.visitors for arm in side) for side in arms]
        of_period = new_visitors.setdefault(segment.period, [0, 0])
        for at, side in enumerate(arms):
            of_period[at] += sum(sum(arm.sums[NEW_VISITORS]) for arm in side)
        is_beyond_returns = abs(of_day[0] * planned[1] - of_day[1] * planned[0]) > _MORE_VISITS * of_day[1] * planned[0]
        for counts, span, can_fail in ((of_day, "On", is_beyond_returns), (of_period, "Up to", not found)):
            if can_fail and errors_from_share(counts[0], sum(counts), share) > MISMATCH_ERRORS:
                control, treatment = (
                    f"{count:,.0f} in '{', '.join(side)}'" for count, side in zip(counts, sides, strict=True)
                )
                split = f"{1 - share:.0%} and {share:.0%}"
                found.append((day, f"{span} {day} the visitors were {treatment} and {control}, at shares of {split}"))
                break
    return found


def mismatch_sentence(found: list[tuple[str, str]]) -> str:
    others = f", and {len(found) - 1} more days are like it" if len(found) > 1 else ""
    return (
        f"{found[-1][1]}{others}. That is a sample ratio mismatch, so the lift cannot be trusted."
        " Find where an arm loses visitors, and give `daily` --skip for those days."
    )


def _result(experiment: Experiment, config: Config, is_running: bool) -> Json:
    (arm,), (against,) = experiment.treatment, experiment.control
    metrics = {name: metric_of(name, config) for name in usual_metrics(config)}
    headline = next(iter(metrics))
    whole, last_week = experiment.comparison(), experiment.last_week()
    lifts = {name: whole.lift(metric) for name, metric in metrics.items()}
    found = mismatches(experiment)
    return {
        "arm": arm,
        "against": against,
        "days": len(experiment.days),
        "lift": lifts[headline].lift,
        "low": lifts[headline].low,
        "high": lifts[headline].high,
        "metric": headline,
        "running": is_running,
        "first_day": experiment.days[0],
        "last_day": experiment.days[-1],
        "visitors": dict(zip((against, arm), map(int, whole.visitors), strict=True)),
        "per_visitor": {name: lift._asdict() for name, lift in lifts.items()},
        "last_week": {name: last_week.lift(metric)._asdict() for name, metric in metrics.items()},
        "extra": {name: _extra(float(whole.totals(name)[1]), lifts[name]) for name in config.money},
        "capped_orders": sum(segment.capped_orders for _, segment in experiment.segments),
        "crawlers": sum(segment.crawlers for _, segment in experiment.segments),
        "mismatch": mismatch_sentence(found) if found else None,
        "mismatched_days": [day for day, _ in found],
    }


def _extra(earned: float, lift: Lift) -> dict[str, float | None] | None:
    """What the arm earned, less what its visitors would have brought under the control."""
    if lift.lift is None or earned <= 0 or (lift.control or 0) <= 0:
        return None
    bounds = {"value": lift.lift, "low": lift.low, "high": lift.high}
    return {
        name: None if bound is None or bound <= -1 else earned * bound / (1 + bound) for name, bound in bounds.items()
    }
