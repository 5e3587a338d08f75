"""The daily job: join, check, train, gate, export and tidy. It may run at any time, twice, or after a kill.

All that it writes before `state.json` is written again by the next run, or removed.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slaterank import clock
from slaterank.config import Config
from slaterank.config.policy import Policy
from slaterank.deployment import catalogues, tidy
from slaterank.deployment.checks import check_days
from slaterank.deployment.configs import ConfigInForce, config_digest, config_in_force, text_digest
from slaterank.deployment.day_outcomes import describe_day
from slaterank.deployment.days import join_days, last_closed_day
from slaterank.deployment.edits import edit_problem
from slaterank.deployment.experiments.sums import sum_days
from slaterank.deployment.forgetting import erase_forgotten
from slaterank.deployment.layout import Deployment, days_in, false_days_in
from slaterank.deployment.lease import only_run
from slaterank.deployment.policies import accept_policy, policy_in_force
from slaterank.deployment.repair import open_live
from slaterank.deployment.report import write_reports
from slaterank.deployment.state import OPEN_DAYS, Attempt, Day, Outcome, State
from slaterank.errors import ConfigError
from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)

HELD_BACK = 3  # the exit codes
SET_ASIDE = 5
CATALOGUE = "catalogue"  # what --accept takes besides days
CONFIG = "config"


@dataclass
class Request:
    until: str | None = None
    accept: Sequence[str] = ()
    skip: Sequence[str] = ()
    workers: int | None = None
    cluster: str | None = None
    device: Any = "auto"


def run_daily(deployment: Deployment, request: Request) -> dict[str, Any]:
    with only_run(deployment.place) as holds_lease:
        before = deployment.state()
        state = before.model_copy(deep=True)
        _note_decisions(deployment, state, request)
        _undo_clock_jump(state)
        policy = accept_policy(deployment, state, was_watched=False)
        live = open_live(deployment, state, policy.policy)
        accepted = _accept_config(deployment, state, live, is_forced=CONFIG in request.accept)
        config = accepted.config
        until = min(last_closed_day(config), _checked_day(request.until, "--until") if request.until else "9")
        refusals = [refusal for refusal in (accepted.refusal, policy.refusal) if refusal]
        if catalogues.refresh(deployment, state, config, live, CATALOGUE in request.accept):
            refusals.append(f"The new catalogue is set aside. {state.catalogues.problem}")
        for folder in false_days_in(deployment.served):
            log.warning(f"{folder} is named after no day, and is left out. Rename it.")

        tidy.merge_small_files(deployment)
        erased_rows = erase_forgotten(deployment, config, state)
        check_days(state, config, join_days(deployment, config, state, live, until))
        sum_days(deployment, config, state)
        outcome = _learn(deployment, config, policy.policy, state, request)

        state.through = min(max(until, state.through or until), last_closed_day(config))
        state = deployment.update_state(lambda now: _merged(deployment, before, state, now))
        if outcome.word == "promoted" and state.live != outcome.version:
            outcome = Outcome("held back", outcome.version, ["fails: a rollback came while this run was under way."])
        result = _result(before, state, outcome, until, refusals)
        write_reports(deployment, config, state, [day["day"] for day in result["days"]])
        tidy.remove_unneeded(deployment, holds_lease)
    return result | {"erased_rows": erased_rows}


def _checked_day(text: str, flag: str) -> str:
    try:
        return clock.day_name(clock.day_number(str(text)))
    except ValueError:
        others = f", or `{CATALOGUE}` or `{CONFIG}`" if flag == "--accept" else ""
        raise ConfigError(f"{flag} {text}: write a day, such as 2026-03-02{others}.") from None


def _note_decisions(deployment: Deployment, state: State, request: Request) -> None:
    """A day may be skipped before it has come, such as that of a load test."""
    accepted = [_checked_day(day, "--accept") for day in request.accept if day not in (CATALOGUE, CONFIG)]
    skipped = [_checked_day(day, "--skip") for day in request.skip]
    for name in accepted:
        if name in skipped:
            raise ConfigError(f"{name} is given to both --accept and --skip. Choose one.")
        if name not in state.days and name not in days_in(deployment.served):
            raise ConfigError(f"--accept {name}: {deployment.place} has no pages of that day.")
        state.days.setdefault(name, Day()).decision = "accept"
    for name in skipped:
        state.days.setdefault(name, Day()).decision = "skip"


def _undo_clock_jump(state: State) -> None:
    """What a run with a wrong clock has dated in the future happened now at the latest."""
    now = clock.now()
    state.promotions = [(min(time, now), name) for time, name in state.promotions]
    state.catalogues.history = [(min(time, now), name) for time, name in state.catalogues.history]
    state.config_edits = [min(time, now) for time in state.config_edits]
    for version in state.versions.values():
        version.made = min(version.made, now)


def _accept_config(deployment: Deployment, state: State, live: Ranker, is_forced: bool) -> ConfigInForce:
    """An edit that is refused stops only itself: the night goes on with the last config that was accepted."""
    if is_forced:
        state.refused_config = None
    in_force = config_in_force(deployment, state)
    if in_force.refusal or in_force.text == state.config:
        return in_force
    if not is_forced and (problem := edit_problem(deployment, state, in_force.config, live)):
        state.refused_config = text_digest(in_force.text), problem
        return config_in_force(deployment, state)
    if state.config:
        state.config_edits.append(clock.now())
    else:
        state.versions[state.live].config = in_force.text
    state.config = in_force.text
    for day in state.days.values():  # the edit may be what training needed
        day.refusal = None
    return in_force


def _learn(deployment: Deployment, config: Config, policy: Policy, state: State, request: Request) -> Outcome:
    """Nothing is trained twice: only if a day or the config differs from the last attempt's."""
    has_news = any(day.attempted != (day.digest if day.is_good else None) for day in state.days.values())
    if not has_news and config_digest(config) == state.attempt.config:
        return Outcome()
    from slaterank.deployment.promotion import train_and_judge  # only a night with work to do pays for PyTorch
    from slaterank.training.run import Options

    options = Options(workers=request.workers, cluster=request.cluster, device=request.device)
    outcome = train_and_judge(deployment, config, policy, state, options)
    for day in state.days.values():
        day.attempted = day.digest if day.is_good else None
    has_failed = outcome.word == "held back" and not outcome.version
    state.attempt = Attempt(config=config_digest(config), failure=" ".join(outcome.findings) if has_failed else None)
    return outcome


def _merged(deployment: Deployment, before: State, ours: State, now: State) -> State:
    """Only a rollback may have changed the state meanwhile. It stands, and what this run trained does not go live."""
    if now.runs != before.runs:
        raise ConfigError("Another run has taken this deployment over, so this one's work is dropped.")
    state = ours.model_copy(deep=True)
    if now.promotions != before.promotions:
        made = {name: version for name, version in state.versions.items() if name not in now.versions}
        undone = {name: version.model_copy(update={"outcome": "rolled back"}) for name, version in made.items()}
        state.versions = now.versions | undone
        state.live = now.live
        state.promotions = now.promotions
        state.config = now.config
        for name, day in now.days.items():
            if day.decision != before.days[name].decision:
                state.days[name].decision = day.decision
        for name, day in state.days.items():  # the next run learns this one's new days, from the version that is live
            day.attempted = now.days[name].attempted if name in now.days else None
    tidy.release_unneeded(state, policy_in_force(deployment, state).policy)
    state.runs += 1
    state.last_run = clock.now()
    return state


def _result(before: State, state: State, outcome: Outcome, until: str, refusals: list[str]) -> dict[str, Any]:
    """It lists the days that are new or have changed, and the latest ones that had no traffic."""

    def verdict(day: Day | None) -> object:
        if day is None:
            return None
        gmv = [arm.gmv for arm in day.arms.values()]
        return day.pages, day.positives, gmv, day.problem, day.refusal, day.decision

    changed_days = [name for name, day in state.days.items() if verdict(day) != verdict(before.days.get(name))]
    last = clock.day_number(until)
    first = clock.day_number(before.through) + 1 if before.through else clock.day_number(min(state.days, default=until))
    passed = map(clock.day_name, range(max(first, last - OPEN_DAYS + 1), last + 1)) if state.days else ()
    days = [describe_day(state, name) for name in sorted({*changed_days, *passed})]
    has_set_aside = bool(refusals) or any(day["outcome"] == "set aside" for day in days)
    return {
        "outcome": outcome.word,
        "exit_code": HELD_BACK if outcome.word == "held back" else SET_ASIDE if has_set_aside else 0,
        "live": state.live,
        "version": outcome.version,
        "gate": list(outcome.findings),
        "through": until,
        "days": days,
        "refused": refusals,
        "new_catalogue": state.catalogues.current != before.catalogues.current,
    }
