"""The daily job: join, check, train, gate, export and tidy. It may run at any time, twice, or after a kill.

All that it writes before `state.json` is written again by the next run, or removed.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from slaterank import clock
from slaterank.config import Config, changed, with_sizes_of
from slaterank.config.policy import Policy
from slaterank.deployment import catalogues, tidy
from slaterank.deployment.checks import check_day
from slaterank.deployment.days import join_days, last_closed_day
from slaterank.deployment.forgetting import erase_forgotten
from slaterank.deployment.layout import Deployment, days_in
from slaterank.deployment.lease import only_run
from slaterank.deployment.lessons import base_version, plan_lessons
from slaterank.deployment.report import write_reports
from slaterank.deployment.state import OPEN_DAYS, Attempt, Day, State, Version
from slaterank.deployment.status import describe_day
from slaterank.errors import ConfigError, DataError, ModelError, TrainingError
from slaterank.io.scratch import scratch_folder
from slaterank.io.storage import Place, remove_tree
from slaterank.model.ranker import Ranker
from slaterank.preparation.prepared import has_same_model
from slaterank.workers import open_workers

log = logging.getLogger(__name__)

HELD_BACK = 3  # the exit codes
SET_ASIDE = 5


@dataclass
class Request:
    until: str | None = None
    accept: Sequence[str] = ()
    skip: Sequence[str] = ()
    workers: int | None = None
    cluster: str | None = None
    device: Any = "auto"


@dataclass
class _Outcome:
    """Of the training. `version` is None where nothing was trained, or where the training failed."""

    word: str = "up to date"
    version: str | None = None
    findings: list[str] = field(default_factory=list)


def config_digest(config: Config) -> str:
    """Of what a training depends on. The paths are left out, so that a deployment can be moved."""
    paths: Any = {"data": {"train", "valid", "items"}, "events": {"__all__": {"source"}}}
    return hashlib.sha256(config.model_dump_json(exclude=paths, exclude_defaults=True).encode()).hexdigest()[:16]


def run_daily(deployment: Deployment, request: Request) -> dict[str, Any]:
    with only_run(deployment.place):
        config = deployment.config()
        policy = deployment.policy()
        before = deployment.state()
        state = before.model_copy(deep=True)
        until = min(last_closed_day(config), _checked_day(request.until, "--until") if request.until else "9")
        _note_decisions(deployment, state, request)

        tidy.merge_small_files(deployment)
        erased_rows = erase_forgotten(deployment, config, state)
        joined = join_days(deployment, config, state, deployment.open_version(state.live), until)
        for name, day in sorted(state.days.items()):
            if day.digest and (name in joined or (day.problem and not day.decision and name in state.open_days)):
                day.problem = check_day(state, name, config)
        outcome = _learn(deployment, config, policy, state, request)

        state.through = max(until, state.through or until)
        tidy.release_versions(state, policy)
        state = deployment.update_state(lambda now: _merged(before, state, now))
        if outcome.word == "promoted" and state.live != outcome.version:
            outcome = _Outcome("held back", outcome.version, ["fails: a rollback came while this run was under way."])
        result = _result(before, state, outcome, until, erased_rows)
        write_reports(deployment, config, state, [day["day"] for day in result["days"]])
        tidy.remove_unneeded(deployment, state)
    return result


def _checked_day(text: str, flag: str) -> str:
    try:
        return clock.day_name(clock.day_number(str(text)))
    except ValueError:
        raise ConfigError(f"{flag} {text}: write a day, such as 2026-03-02.") from None


def _note_decisions(deployment: Deployment, state: State, request: Request) -> None:
    """A day may be skipped before it has come, such as that of a load test."""
    accepted = [_checked_day(day, "--accept") for day in request.accept]
    skipped = [_checked_day(day, "--skip") for day in request.skip]
    for name in accepted:
        if name in skipped:
            raise ConfigError(f"{name} is given to both --accept and --skip. Choose one.")
        if name not in state.days and name not in days_in(deployment.served):
            raise ConfigError(f"--accept {name}: {deployment.place} has no pages of that day.")
        state.days.setdefault(name, Day()).decision = "accept"
    for name in skipped:
        state.days.setdefault(name, Day()).decision = "skip"


def _learn(deployment: Deployment, config: Config, policy: Policy, state: State, request: Request) -> _Outcome:
    """Nothing is trained twice: only if a day, the config or the catalogue differs from the last attempt's."""
    attempt = Attempt(config=config_digest(config), items=state.attempt.items)
    items = catalogues.items_fingerprint(config) if config.data.items else None
    digests = {name: day.digest if day.is_good else None for name, day in state.days.items()}
    has_news = any(day.attempted != digests[name] for name, day in state.days.items())
    if not has_news and attempt.config == state.attempt.config and items in (None, state.attempt.tried_items):
        return _Outcome()
    reads_items = items not in (None, attempt.items)
    outcome = _train_and_judge(deployment, config, policy, state, request, reads_items)
    for name, day in state.days.items():
        day.attempted = digests[name]
    attempt.tried_items = items or ""
    if outcome.word != "held back":
        attempt.items = items or attempt.items
    attempt.failure = " ".join(outcome.findings) if outcome.word == "held back" and not outcome.version else None
    state.attempt = attempt
    return outcome


def _train_and_judge(
    deployment: Deployment, config: Config, policy: Policy, state: State, request: Request, reads_items: bool
) -> _Outcome:
    from slaterank.deployment import gate, learning, versions  # only a night with work to do pays for PyTorch
    from slaterank.training.run import Options

    live = deployment.open_version(state.live, trained=True)
    base_name = base_version(state)
    base = live if base_name == state.live else deployment.open_version(base_name, trained=True)
    newest_learned = max(state.lessons(state.live), default="")
    new_days = [day for day in state.good_days if day > newest_learned][-OPEN_DAYS:]
    try:
        items = catalogues.next_catalogue(deployment, state, config, live, new_days, reads_items)
        config = learning.without_waiting_features(with_sizes_of(live.config.model, config), state, base, items)
        syllabus = plan_lessons(state, base_name, replays=not has_same_model(base.config, changed(config)))
        with _work_folder(deployment, is_shared=bool(request.cluster)) as scratch:
            options = Options(base, workers=request.workers, cluster=request.cluster, device=request.device)
            options.shared_folder = scratch / "prepared"
            candidate = learning.train_candidate(deployment, state, config, syllabus, items, live, options, scratch)
            new = candidate.ranker
            if base is live and not syllabus.parts and not reads_items and _values_alike(new, live):
                return _Outcome()
            with open_workers(request.workers, request.cluster) as workers:
                findings = gate.judge(deployment, new.under(policy), live.under(policy), candidate.held_out, workers)
        is_harmful = any(finding.outcome == "fails" for finding in findings)
        name = (versions.write_held_back if is_harmful else versions.write_version)(deployment, new)
    except (TrainingError, ModelError, DataError) as error:
        return _Outcome("held back", findings=[f"fails: the training did not give a model. {error}"])

    sentences = [
        f"{finding.outcome}: {finding.sentence}"
        for finding in sorted(findings, key=lambda judged: judged.outcome != "fails")
    ]
    if name in dict(state.lineage(base_name)):  # it is an earlier version again, as after --skip
        state.promote(name, clock.now())
        return _Outcome("promoted", name, sentences)
    state.versions.pop(name, None)
    state.versions[name] = Version(
        made=clock.now(),
        parent=base_name,
        lessons=syllabus.lessons,
        catalogue=catalogues.write_snapshot(deployment, new),
        outcome="held back" if is_harmful else "promoted",
        findings=sentences,
    )
    if not is_harmful:
        state.promote(name, clock.now())
    return _Outcome(state.versions[name].outcome, name, sentences)


@contextmanager
def _work_folder(deployment: Deployment, is_shared: bool) -> Iterator[Place]:
    """A cluster's workers can see the deployment, but not this machine's temporary folder."""
    shared = deployment.place / "work"
    remove_tree(shared)
    with scratch_folder() as scratch:
        yield shared if is_shared else scratch
    remove_tree(shared)


def _values_alike(new: Ranker, live: Ranker) -> bool:
    tables = [{name: table.tolist() for name, table in ranker.revenue.tables.items()} for ranker in (new, live)]
    return new.config.rank == live.config.rank and tables[0] == tables[1]


def _merged(before: State, ours: State, now: State) -> State:
    """Only a rollback may have changed the state meanwhile. It stands, and what this run trained does not go live."""
    if now.runs != before.runs:
        raise ConfigError("Another run has taken this deployment over, so this one's work is dropped.")
    state = ours.model_copy(deep=True)
    if now.promotions != before.promotions:
        made = {name: version for name, version in state.versions.items() if name not in now.versions}
        state.versions = now.versions | {
            name: version.model_copy(update={"outcome": "rolled back"}) for name, version in made.items()
        }
        state.live = now.live
        state.promotions = now.promotions
        for name, day in now.days.items():
            if day.decision != before.days[name].decision:
                state.days[name].decision = day.decision
        for name, day in state.days.items():  # the next run learns this one's new days, from the version that is live
            day.attempted = now.days[name].attempted if name in now.days else None
    state.runs += 1
    state.last_run = clock.now()
    return state


def _result(before: State, state: State, outcome: _Outcome, until: str, erased_rows: int) -> dict[str, Any]:
    """It lists the days that are new or have changed, and the latest ones that had no traffic."""

    def verdict(day: Day | None) -> object:
        return day and (day.digest, day.problem, day.decision)

    changed_days = [name for name, day in state.days.items() if verdict(day) != verdict(before.days.get(name))]
    last = clock.day_number(until)
    first = clock.day_number(before.through) + 1 if before.through else clock.day_number(min(state.days, default=until))
    passed = map(clock.day_name, range(max(first, last - OPEN_DAYS + 1), last + 1)) if state.days else ()
    days = [describe_day(state, name) for name in sorted({*changed_days, *passed})]
    has_set_aside = any(day["outcome"] == "set aside" for day in days)
    return {
        "outcome": outcome.word,
        "exit_code": HELD_BACK if outcome.word == "held back" else SET_ASIDE if has_set_aside else 0,
        "live": state.live,
        "version": outcome.version,
        "gate": outcome.findings,
        "through": until,
        "days": days,
        "erased_rows": erased_rows,
    }
