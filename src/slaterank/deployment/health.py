"""What about a deployment needs a look, in one sentence each, with the remedy."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.config.policy import MAIN, UPSTREAM, Policy
from slaterank.deployment.catalogues import use_current_items
from slaterank.deployment.day_outcomes import describe_day, recent_days
from slaterank.deployment.days import last_closed_day
from slaterank.deployment.experiments.sums import WEEK_DAYS
from slaterank.deployment.heartbeats import Heartbeat
from slaterank.deployment.layout import Deployment, days_in, entries_of, files_in
from slaterank.deployment.state import State
from slaterank.errors import DataError, SlaterankError
from slaterank.io.cast import time_column
from slaterank.io.reading import Fetched
from slaterank.io.typed import TypedReader
from slaterank.logs.roles import rule_column

_OLD_DAYS = 7  # after which a live version counts as stale
_SILENT_HOURS = 30  # without an event. A warehouse may export them once a day
_PAGES_WITHOUT_EVENTS = 500  # in an hour, at servers that have had events
_FEWEST_CANDIDATES = 50
_UNKNOWN_SHARE = 0.9
_LACKING_FACTOR = 0.1  # of how often the training log had a feature


def experiment_problems(state: State, policy: Policy, results: list[dict[str, Any]]) -> Iterator[str]:
    """A mismatch is said before any lift."""
    this_week = set(recent_days(state, WEEK_DAYS))
    running = [result for result in results if result["running"]]
    mismatched = [result for result in running if this_week.intersection(result["mismatched_days"])]
    yield from (result["mismatch"] for result in mismatched[:1])

    held_back_to = {UPSTREAM, *(version for _, version in state.promotions)}
    holdbacks = {name for name, arm in policy.arms.items() if arm.model in held_back_to}
    for result in (result for result in running if result not in mismatched):
        is_main = result["arm"] == MAIN
        if not is_main and not (result["against"] == MAIN and result["arm"] in holdbacks):
            continue
        winner = result["against"] if is_main else result["arm"]
        spans = {f"over {result['days']} days": result, "in the last week": result["last_week"][result["metric"]]}
        for span, lift in spans.items():
            if lift["high"] is not None and (lift["high"] < 0 if is_main else lift["low"] > 0):
                yield (
                    f"`{MAIN}` is losing to `{winner}`: {'' if is_main else 'that has '}{lift['lift']:+.1%} in"
                    f" {result['metric']} per visitor {span} (95%: {lift['low']:+.1%} to {lift['high']:+.1%})."
                    f" Run `slaterank rollback`, or raise the share of `{winner}` in the policy."
                )
                break


def server_problems(state: State, heartbeats: list[Heartbeat]) -> Iterator[str]:
    yield from (refusal for heartbeat in heartbeats for refusal in heartbeat.refusals)
    if down := [heartbeat.server for heartbeat in heartbeats if heartbeat.store_is_down]:
        yield (
            f"The store does not answer {', '.join(down)}. Pages are built from the last known values, without"
            " histories."
        )
    pages = sum(heartbeat.pages for heartbeat in heartbeats)
    had_events = any(heartbeat.last_event for heartbeat in heartbeats)
    if had_events and pages >= _PAGES_WITHOUT_EVENTS and not any(heartbeat.events for heartbeat in heartbeats):
        yield f"No event has come in the last hour, for {pages:,} pages. Check what posts to /events."
    candidates = sum(heartbeat.candidates for heartbeat in heartbeats)
    unknown = sum((Counter(heartbeat.unknown) for heartbeat in heartbeats), Counter[str]())
    for name, count in unknown.items() if candidates >= _FEWEST_CANDIDATES else ():
        if count >= _UNKNOWN_SHARE * candidates:
            yield (
                f"{count / candidates:.0%} of the last hour's values of '{name}' are unknown to the model. Has their"
                " spelling changed?"
            )


def night_problems(state: State) -> Iterator[str]:
    for name in recent_days(state, WEEK_DAYS):
        if (day := describe_day(state, name))["outcome"] == "set aside":
            yield f"{name} is set aside. Repair it, or give `daily` --accept {name} or --skip {name}. {day['reason']}"
    if state.catalogues.problem:
        yield f"The new catalogue is set aside. {state.catalogues.problem}"
    name, latest = [(name, version) for name, version in state.versions.items() if version.outcome != "challenger"][-1]
    if state.attempt.failure:
        yield f"The last training {state.attempt.failure}"
    elif latest.outcome == "held back" and latest.made >= state.promotions[-1][0]:
        yield f"The version {name} was held back. The gate {latest.findings[0]}"
    yield from _features_never_sent(state)


def delays(deployment: Deployment, state: State, config: Config, heartbeats: list[Heartbeat]) -> Iterator[str]:
    due = clock.day_name(clock.day_number(last_closed_day(config)) - 1)  # tonight's run may be yet to come
    served = days_in(deployment.served)
    has_run_in_the_future = (state.last_run or 0) > clock.now() + clock.DAY_SECONDS
    through = "" if has_run_in_the_future else state.through or ""
    if waiting := [day for day in served if through < day <= due and day not in state.days]:
        yield f"`daily` has not run for the days from {waiting[0]} on."
    elif has_run_in_the_future:
        yield (
            f"`daily` last ran on {clock.day_of(state.last_run or 0)}, by its clock. Check that clock, and run it"
            " again."
        )
    latest = max(served, default=clock.day_of(state.promotions[0][0]))
    if latest < clock.day_name(clock.today() - 1):
        yield f"No page has been logged since {latest}."
    elif (hours := _hours_without_events(deployment, config, heartbeats)) > _SILENT_HOURS:
        yield f"No event has come for {hours:.0f} hours, though pages are served. Check what posts or exports them."
    age = (clock.now() - state.versions[state.live].made) / clock.DAY_SECONDS
    if age > _OLD_DAYS:
        yield f"The live version is {age:.0f} days old."


def rule_problems(deployment: Deployment, state: State, config: Config, policy: Policy) -> Iterator[str]:
    """Against the catalogue, the training log, and the latest requests and pages, which hold the store's values."""
    try:
        live = deployment.open_version(state.live)
        if policy.rules:
            use_current_items(live, deployment, state, config)
    except SlaterankError as error:
        yield f"{error} The next `daily` repairs the live version, or goes back to an earlier one."
        return
    ranker = live.under(policy)
    yield from (f"The policy's {problem}" for problem in ranker.rule_book.skipped)
    watch = ranker.rule_watch()
    columns = [replace(rule_column(ranker.config, name), optional=True) for name in watch.columns]
    for folder, count in ((deployment.requests, WEEK_DAYS), (deployment.served, 2)) if columns else ():
        splits = [split for day in days_in(folder)[-count:] for split in files_in(folder / day)]
        with suppress(DataError):
            for frame in TypedReader(Fetched(str(folder), splits), columns, ranker.config.data.csv):
                watch.see_frame(frame)
    yield from watch.sentences(of_unseen_columns=False)


def _features_never_sent(state: State) -> Iterator[str]:
    root = state.versions[state.root(state.live)]
    last_day = max((name for name, day in state.days.items() if day.digest), default=None)
    arms = list(state.days[last_day].arms.values()) if last_day else []
    for name, share in root.present.items():
        shares = [arm.present[name] for arm in arms if name in arm.present]
        if shares and max(shares) < _LACKING_FACTOR * share and name not in state.baseline.present:
            yield (
                f"The live version was trained with '{name}', and the pages of {last_day} lack it. Send it, or push"
                " it to the store."
            )


def _hours_without_events(deployment: Deployment, config: Config, heartbeats: list[Heartbeat]) -> float:
    """It is 0 where the events are not kept in the deployment."""
    folders = [label / day for label in entries_of(deployment.events) for day in days_in(label)[-1:]]
    if not folders or any(event.source for event in config.events.values()):
        return 0
    day = max(folder.name for folder in folders)
    last = (clock.day_number(day) + 1.0) * clock.DAY_SECONDS
    if clock.now() - last > 0:  # only then can the hour matter
        time = time_column("time")
        splits = [split for folder in folders if folder.name == day for split in files_in(folder)]
        with suppress(DataError, ValueError):
            frames = TypedReader(Fetched(day, splits), [time], config.data.csv)
            times = [frame[time.key].drop_nulls().to_numpy() for frame in frames]
            last = min(last, max(last - clock.DAY_SECONDS, max(map(max, times)) * clock.DAY_SECONDS))
    return (clock.now() - max([last, *(heartbeat.last_event or 0 for heartbeat in heartbeats)])) / 3_600
