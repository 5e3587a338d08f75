"""What became of each day, and what each arm earned a page."""

from collections.abc import Sequence
from typing import Any

from slaterank import clock
from slaterank.config.policy import MAIN
from slaterank.deployment.experiments.sums import WEEK_DAYS, counts_in_tests
from slaterank.deployment.state import Day, Profile, State

Json = dict[str, Any]
_EMPTY_DAYS = 3  # that are listed after the last one with traffic


def recent_days(state: State, count: int) -> list[str]:
    """Up to the last day with traffic, and with the empty days among and just after them."""
    joined = sorted(clock.day_number(name) for name, day in state.days.items() if day.inputs)
    if not joined or not state.through:
        return []
    last = min(max(clock.day_number(state.through), joined[-1]), joined[-1] + _EMPTY_DAYS)
    return [clock.day_name(day) for day in range(max(joined[0], last - count + 1), last + 1)]


def describe_day(state: State, name: str) -> Json:
    day = state.days.get(name, Day())
    learned_by = [version_name for version_name, version in state.lineage(state.live) if name in version.days]
    is_learned = learned_by or name <= state.versions[state.root(state.live)].starts_after
    reason: str | None
    if day.decision == "skip":
        outcome, reason = "skipped", "It was left out with --skip."
    elif day.decision == "rolled back":
        outcome, reason = "rolled back", f"A rollback undid it. `daily --accept {name}` learns it again."
    elif not day.inputs:
        outcome, reason = "no traffic", None
    elif day.refusal and learned_by:
        outcome, reason = "learned", f"No more of it can be learned. {day.refusal}"
    elif not day.is_good:
        outcome, reason = "set aside", day.refusal or day.problem
    elif is_learned:
        outcome, reason = "learned", "It was accepted with --accept." if day.decision else _unusual_level(day)
    else:
        outcome, reason = "waiting", "No version that has learned it is live yet."
    return {
        "day": name,
        "outcome": outcome,
        "reason": reason,
        "version": learned_by[-1] if learned_by else None,
        "pages": day.pages,
        "unusual": bool(day.levels),
        "arms": {arm: factors([profile]) for arm, profile in day.arms.items()},
    }


def factors(profiles: Sequence[Profile]) -> Json:
    """GMV a page is the product of clicks a page, conversion and order value. Clicks are the first label."""
    pages = sum(profile.pages for profile in profiles)
    positives = [list(profile.positives.values()) or [0] for profile in profiles]
    clicks = sum(counts[0] for counts in positives)
    orders = sum(counts[-1] for counts in positives)
    has_money = any(profile.gmv is not None for profile in profiles)
    gmv = sum(profile.gmv or 0 for profile in profiles)
    return {
        "pages": pages,
        "gmv_per_page": gmv / pages if has_money else None,
        "clicks_per_page": clicks / pages,
        "conversion": orders / clicks if clicks else None,
        "order_value": gmv / orders if has_money and orders else None,
    }


def arm_factors(state: State) -> list[Json]:
    """Over the last week, with each factor's change from as many days before."""
    days = [day for _, day in sorted(state.days.items()) if counts_in_tests(day)]
    span = max(1, min(WEEK_DAYS, len(days) // 2))
    rows = []
    for arm in sorted({arm for day in days[-span:] for arm in day.arms}, key=lambda arm: (arm != MAIN, arm)):
        now = factors([day.arms[arm] for day in days[-span:] if arm in day.arms])
        earlier = [day.arms[arm] for day in days[-2 * span : -span] if arm in day.arms]
        before = factors(earlier) if earlier else {}
        change = {key: now[key] / value - 1 for key, value in before.items() if value and now[key] is not None}
        rows.append({"arm": arm, "days": span, **now, "change": change})
    return rows


def _unusual_level(day: Day) -> str | None:
    if not day.levels:
        return None
    label, level = list(day.levels.items())[-1]
    return f"'{label}' came at {level:.1f} times its usual rate. The day's ranking is learned, and its level is not."
