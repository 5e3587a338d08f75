"""A night's training, from the plan to the gate's verdict. No new weights go live without held-out pages."""

from collections.abc import Iterator
from contextlib import contextmanager

from slaterank import clock
from slaterank.config import Config, changed, with_sizes_of
from slaterank.config.policy import Policy
from slaterank.deployment import gate, versions
from slaterank.deployment.catalogues import current_items, use_current_items
from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.deployment.learning import Night, days_that_training_refuses, train_candidate
from slaterank.deployment.state import Outcome, State, Version
from slaterank.deployment.training_plan import base_version, plan_training
from slaterank.deployment.waiting import without_what_waits
from slaterank.errors import DataError, ModelError, TrainingError
from slaterank.io.scratch import scratch_folder
from slaterank.io.storage import Place, remove_tree
from slaterank.model.ranker import Ranker
from slaterank.model.storing import open_ranker
from slaterank.preparation.prepared import has_same_model
from slaterank.training.run import Options
from slaterank.workers import open_workers


def train_and_judge(deployment: Deployment, config: Config, policy: Policy, state: State, options: Options) -> Outcome:
    """A day that training refuses is set aside, and the others are learned."""
    try:
        night = _plan_night(deployment, config, state)
        try:
            return _attempt(night, policy, options)
        except DataError:
            refusals = days_that_training_refuses(night)
            if not refusals or len(refusals) == len(night.days) > 1:  # then it is no day's fault
                raise
        for name, reason in refusals.items():
            state.days[name].refusal = f"Training refuses it: {reason}"
        return _attempt(_plan_night(deployment, config, state), policy, options)
    except (TrainingError, ModelError, DataError) as error:
        return Outcome("held back", findings=[f"fails: the training did not give a model. {error}"])


def _plan_night(deployment: Deployment, config: Config, state: State) -> Night:
    base = _open_base(deployment, state)
    live = base if base.version == state.live else deployment.open_version(state.live)
    use_current_items(live, deployment, state, config)
    items = current_items(deployment, state, config)
    config = without_what_waits(with_sizes_of(live.config.model, config), state, base.config, items)
    plan = plan_training(state, base.version, config.labels, replays=not has_same_model(base.config, changed(config)))
    return Night(deployment, state, config, plan, items, base, live)


def _open_base(deployment: Deployment, state: State) -> Ranker:
    """A version whose trained form is damaged is passed over."""
    damaged: dict[str, ModelError] = {}
    while name := base_version(state, damaged):
        try:
            base = open_ranker(deployment.models / name / TRAINED)
            base.version = name
            return base
        except ModelError as error:
            damaged[name] = error
    raise ModelError(f"{damaged[state.live]} No earlier version is kept, so deploy a model.")


def _attempt(night: Night, policy: Policy, options: Options) -> Outcome:
    deployment = night.deployment
    with _work_folder(deployment, is_shared=bool(options.cluster)) as scratch:
        file = scratch / "held-out.parquet"
        held_out = file if night.plan.gate_day and night.write(night.plan.gate_day, "held out", file) else None
        if night.plan.parts and not held_out:
            return Outcome(findings=["waits: no day has pages to judge a new version on. The next day brings some."])
        options.start = night.base
        options.shared_folder = scratch / "prepared"
        new = train_candidate(night, held_out, options, scratch)
        if night.base is night.live and not night.plan.parts and _values_alike(new, night.live):
            return Outcome()
        with open_workers(options.workers, options.cluster) as workers:
            findings = gate.judge(deployment, new.under(policy), night.live.under(policy), held_out, workers)
    is_harmful = any(finding.outcome == "fails" for finding in findings)
    name = (versions.write_held_back if is_harmful else versions.write_version)(deployment, new)
    failures_first = sorted(findings, key=lambda finding: finding.outcome != "fails")
    return _record(night, name, is_harmful, [f"{finding.outcome}: {finding.sentence}" for finding in failures_first])


def _record(night: Night, name: str, is_harmful: bool, findings: list[str]) -> Outcome:
    state = night.state
    if name not in dict(state.lineage(night.plan.base)):  # and else it is an earlier version again, as after --skip
        state.versions.pop(name, None)
        state.versions[name] = Version(
            made=clock.now(),
            parent=night.plan.base,
            days=night.plan.days,
            catalogue=state.catalogues.current,
            outcome="held back" if is_harmful else "promoted",
            findings=findings,
        )
    if not is_harmful:
        state.promote(name, clock.now())
        state.versions[name].config = state.config
    return Outcome("held back" if is_harmful else "promoted", name, findings)


@contextmanager
def _work_folder(deployment: Deployment, is_shared: bool) -> Iterator[Place]:
    """A cluster's workers can see the deployment, but not this machine's temporary folder."""
    shared = deployment.place / "work"
    remove_tree(shared)
    with scratch_folder() as scratch:
        yield shared if is_shared else scratch
    remove_tree(shared)


def _values_alike(new: Ranker, live: Ranker) -> bool:
    revenues = [ranker.corrections.revenue for ranker in (new, live)]
    tables = [{name: table.tolist() for name, table in revenue.tables.items()} for revenue in revenues]
    return new.config.rank == live.config.rank and tables[0] == tables[1]
