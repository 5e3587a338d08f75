"""`status`: whether a deployment is healthy, what became of its latest days, and what its arms earn."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.config.policy import MAIN
from slaterank.deployment.arms import compare_arms, factors
from slaterank.deployment.days import last_closed_day
from slaterank.deployment.inputs import files_in
from slaterank.deployment.layout import Deployment, days_in
from slaterank.deployment.state import Day, State
from slaterank.errors import DataError, SlaterankError
from slaterank.io.reading import Fetched
from slaterank.io.typed import TypedReader
from slaterank.logs.roles import rule_column

Json = dict[str, Any]
RECENT_DAYS = 10
_WEEK = 7
_OLD_DAYS = 7  # after which a live version counts as stale


def status(deployment: Deployment) -> Json:
    state = deployment.state()
    version = state.versions[state.live]
    problems = list(_problems(deployment, state))
    return {
        "healthy": not problems,
        "problems": problems,
        "live": {
            "version": state.live,
            "age_days": round((clock.now() - version.made) / clock.DAY_SECONDS, 2),
            "learned_through": max(state.lessons(state.live), default=None),
        },
        "through": state.through,
        "days": [describe_day(state, name) for name in recent_days(state, RECENT_DAYS)],
        "arms": arm_factors(state),
        "comparisons": comparisons(state),
        "versions": [
            {
                "version": name,
                "made": clock.day_name(int(version.made // clock.DAY_SECONDS)),
                "outcome": version.outcome,
                "gate": version.findings,
            }
            for name, version in state.versions.items()
            if version.is_kept
        ],
    }


def recent_days(state: State, count: int) -> list[str]:
    """Up to the last day with traffic, and with the empty days among and just after them."""
    joined = [name for name, day in state.days.items() if day.inputs]
    if not joined or not state.through:
        return []
    last = min(max(clock.day_number(state.through), clock.day_number(max(joined))), clock.day_number(max(joined)) + 3)
    return [clock.day_name(day) for day in range(max(clock.day_number(min(joined)), last - count + 1), last + 1)]


def describe_day(state: State, name: str) -> Json:
    day = state.days.get(name, Day())
    learned_by = [version_name for version_name, version in state.lineage(state.live) if name in version.lessons]
    if day.decision == "skip":
        outcome, reason = "skipped", "It was left out with --skip."
    elif day.decision == "rolled back":
        outcome, reason = "rolled back", f"A rollback undid it. `daily --accept {name}` learns it again."
    elif not day.inputs:
        outcome, reason = "no traffic", None
    elif not day.is_good:
        outcome, reason = "set aside", day.problem
    elif learned_by or name <= state.versions[state.root(state.live)].starts_after:
        outcome, reason = "learned", "It was accepted with --accept." if day.decision else None
    else:
        outcome, reason = "waiting", "No version that has learned it is live yet."
    return {
        "day": name,
        "outcome": outcome,
        "reason": reason,
        "version": learned_by[-1] if learned_by else None,
        "pages": day.pages,
        "arms": {arm: factors([profile]) for arm, profile in day.arms.items()},
    }


def sound_days(state: State) -> dict[str, Day]:
    """Those whose data can be trusted. A rollback says nothing against a day's figures."""
    days = sorted(state.days.items())
    return {name: day for name, day in days if day.is_good or (day.decision == "rolled back" and not day.problem)}


def arm_factors(state: State) -> list[Json]:
    """Over the last week of sound days, with each factor's change from as many days before."""
    days = list(sound_days(state).values())
    span = max(1, min(_WEEK, len(days) // 2))
    rows = []
    for arm in sorted({arm for day in days[-span:] for arm in day.arms}, key=lambda arm: (arm != MAIN, arm)):
        latest, earlier = (
            [day.arms[arm] for day in period if arm in day.arms] for period in (days[-span:], days[-2 * span : -span])
        )
        now = factors(latest)
        before = factors(earlier) if earlier else {}
        change = {key: now[key] / earlier - 1 for key, earlier in before.items() if earlier and now[key] is not None}
        rows.append({"arm": arm, "days": span, **now, "change": change})
    return rows


def comparisons(state: State) -> list[Json]:
    """The live version's arm against each other one that still has traffic, over all the days that they shared."""
    days = list(sound_days(state).values())
    others = sorted({arm for day in days[-_WEEK:] for arm in day.arms} - {MAIN})
    return list(filter(None, (compare_arms(days, MAIN, other) for other in others)))


def _problems(deployment: Deployment, state: State) -> Iterator[str]:
    try:
        config = deployment.config()
        yield from _delays(deployment, state, config)
        yield from _rule_problems(deployment, state)
    except SlaterankError as error:
        yield str(error)
    for name in recent_days(state, _WEEK):
        if (day := describe_day(state, name))["outcome"] == "set aside":
            yield f"{name} is set aside. Repair it, or give `daily` --accept {name} or --skip {name}. {day['reason']}"
    name, latest = list(state.versions.items())[-1]
    if state.attempt.failure:
        yield f"The last training {state.attempt.failure}"
    elif latest.outcome == "held back" and latest.made >= state.promotions[-1][0]:
        yield f"The version {name} was held back. The gate {latest.findings[0]}"


def _delays(deployment: Deployment, state: State, config: Config) -> Iterator[str]:
    due = clock.day_name(clock.day_number(last_closed_day(config)) - 1)  # tonight's run may be yet to come
    served = days_in(deployment.served)
    if waiting := [day for day in served if (state.through or "") < day <= due]:
        yield f"`daily` has not run for the days from {waiting[0]} on."
    deployed = clock.day_name(int(state.promotions[0][0] // clock.DAY_SECONDS))
    if (latest := max(served, default=deployed)) < clock.day_name(clock.today() - 1):
        yield f"No page has been logged since {latest}."
    age = (clock.now() - state.versions[state.live].made) / clock.DAY_SECONDS
    if age > _OLD_DAYS:
        yield f"The live version is {age:.0f} days old."


def _rule_problems(deployment: Deployment, state: State) -> Iterator[str]:
    """Against the catalogue, the training log, and the latest requests and pages, which hold the store's values."""
    ranker = deployment.open_version(state.live).under(deployment.policy())
    yield from (f"The policy's {problem}" for problem in ranker.rule_book.skipped)
    watch = ranker.rule_watch()
    for folder, count in ((deployment.requests, _WEEK), (deployment.served, 2)):
        splits = (
            [split for day in days_in(folder)[-count:] for split in files_in(folder / day)] if watch.columns else []
        )
        columns = [replace(rule_column(ranker.config, name), optional=True) for name in watch.columns]
        with suppress(DataError):
            for frame in TypedReader(Fetched(str(folder), splits), columns, ranker.config.data.csv):
                watch.see_frame(frame)
    yield from watch.sentences(of_unseen_columns=False)
