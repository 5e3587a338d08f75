"""`deploy`: making a deployment, or making a model its live version or a challenger."""

import logging
import uuid
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from slaterank import clock
from slaterank.config import Config, changed, with_sizes_of
from slaterank.config.events import events_for
from slaterank.config.yaml_text import read_text
from slaterank.deployment import catalogues
from slaterank.deployment.configs import (
    FIXED_ROLES,
    ConfigInForce,
    config_digest,
    config_in_force,
    config_of,
    config_text,
    with_items_of,
)
from slaterank.deployment.edits import edit_problem
from slaterank.deployment.layout import Deployment, days_in, entries_of
from slaterank.deployment.lease import only_run
from slaterank.deployment.policies import accept_policy
from slaterank.deployment.profiles import profile_of_training, weekdays_of_training
from slaterank.deployment.seeding import seed_histories
from slaterank.deployment.state import OPEN_DAYS, Attempt, State, Version
from slaterank.deployment.versions import write_version
from slaterank.errors import ConfigError, ModelError
from slaterank.io.atomic import check_writable, update_file, write_bytes
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place
from slaterank.logs.roles import SHUFFLED, UPSTREAM_RANK
from slaterank.model.ranker import Ranker
from slaterank.model.renaming import with_feature_renamed
from slaterank.preparation.prepared import has_same_network
from slaterank.store import open_store

log = logging.getLogger(__name__)

_OWN_STORE = "store.db"
_OWN_FILES = ("config.yaml", "policy.yaml", "policies.json")
_OWN_FOLDERS = ("models", "catalogues", "graphs", "served", "events", "lost+found")
_POLICY = """\
# What decides a page besides the model. Servers take up a change within a second.
rules: []  # such as {column: recalled, exclude: [true]}
explore: 0.05  # the share of the pages that are shuffled, which measures position bias
arms:  # the other visitors get the live version. To launch, lower the share to a lasting holdback of 0.05
  old: {model: upstream, share: 0.5}
"""


def deploy(model: Ranker, place: Place, store: str | None, is_challenger: bool = False) -> dict[str, Any]:
    if not model.training:
        raise ModelError("An exported model cannot be trained further. Deploy the folder that `train` wrote.")
    is_new = Deployment.find(place) is None
    check_writable(place, is_folder=True)
    if is_new:
        _check_place(place, is_challenger)
    if store:
        open_store(store).check()
    deployment = Deployment(place)
    model = _with_its_own_rank_column(model)
    with only_run(place):
        if is_new:
            name, notes = _create(deployment, model, store)
        else:
            name, notes = _add_challenger(deployment, model) if is_challenger else _make_live(deployment, model)
            notes += _change_store(deployment, model, store) if store else []
    state = deployment.state()
    return {
        "deployment": str(place),
        "live": state.live,
        "version": name,
        "created": is_new,
        "store": state.store,
        "notes": notes,
    }


def _check_place(place: Place, is_challenger: bool) -> None:
    if is_challenger:
        raise ConfigError(f"{place} is not a deployment, so it has no live version. Leave out --challenger.")
    names = {entry.name for entry in entries_of(place) if not entry.name.startswith(_OWN_STORE)}
    if not names <= {*_OWN_FILES, *_OWN_FOLDERS}:
        raise ConfigError(f"{place} exists and is not a deployment, so it is left alone. Choose another place.")
    if isinstance(place, ObjectPath):  # a service that takes no conditional write is refused now, and not at night
        probe = place / ".probe"
        try:
            for _ in range(2):
                update_file(probe, lambda _: uuid.uuid4().bytes)
        finally:
            probe.unlink()


def _create(deployment: Deployment, model: Ranker, store: str | None) -> tuple[str, list[str]]:
    text, notes = _write_config(deployment, model.config, None)
    config = config_of(deployment, text)
    if not deployment.policy_file.exists():
        write_bytes(deployment.policy_file, _POLICY.encode())
        notes.append("policy.yaml gives the model half of the visitors, and shuffles 5% of the pages.")
    name = write_version(deployment, model)
    baseline, slot_rates = profile_of_training(model)
    state = State(
        live=name,
        store=_recorded(store) if store else _OWN_STORE if isinstance(deployment.place, Path) else None,
        versions={name: Version(made=clock.now(), present=baseline.present, config=text, outcome="deployed")},
        promotions=[(clock.now(), name)],
        config=text,
        baseline=baseline,
        slot_rates=slot_rates,
        weekdays=weekdays_of_training(model),
        attempt=Attempt(config=config_digest(config)),
    )
    notes += _first_catalogue(deployment, state, config, model)
    if where := store or deployment.store(state):
        notes += seed_histories(open_store(where), config, model.config.data.train)
    else:
        notes.append("It has no store, so requests must bring all values. For one, deploy with --store redis://HOST.")
    accept_policy(deployment, state, was_watched=True)
    deployment.create_state(state)
    return name, notes


def _first_catalogue(deployment: Deployment, state: State, config: Config, model: Ranker) -> list[str]:
    """`data.items` may have changed since the model was trained."""
    if model.encoder.catalogue:
        catalogues.make_current(deployment, state, catalogues.as_table(model.encoder.catalogue))
        state.versions[state.live].catalogue = state.catalogues.current
    is_set_aside = catalogues.refresh(deployment, state, config, model)
    state.catalogues.history = state.catalogues.history[-1:]
    if is_set_aside:
        return [f"The model's own catalogue is served, and data.items is set aside. {state.catalogues.problem}"]
    if model.encoder.catalogue and not config.data.items:
        return [
            "Its catalogue is the model's, and is refreshed only when a model is deployed. For `daily` to refresh it,"
            " set data.items in config.yaml to a place that the job can read, such as a URL."
        ]
    return []


def _make_live(deployment: Deployment, model: Ranker) -> tuple[str, list[str]]:
    """It learns the latest days at the next run, but for any pages that it was trained on."""
    earlier = deployment.state()
    if earlier.live == model.version:
        return earlier.live, []
    in_force = config_in_force(deployment, earlier)
    _check_roles(in_force.config, model)
    if problem := edit_problem(deployment, earlier, in_force.config, model):  # one that no `daily` has seen yet
        raise ConfigError(problem)
    name = write_version(deployment, model)
    text, notes = _write_config(deployment, model.config, in_force)
    config = config_of(deployment, text)

    def change(state: State) -> State:
        if state.catalogues.is_unread:
            catalogues.refresh(deployment, state, config, model)
        if not (config.data.items and state.catalogues.current):
            known = state.versions.get(name) or state.versions.get(model.version)
            _take_catalogue(deployment, state, config, model, known)
        version = _added(state, name, model, "deployed")
        version.outcome = "promoted" if version.parent else "deployed"
        version.config = state.config = text
        if name != state.live:
            state.promote(name, clock.now())
            state.attempt = Attempt(config=config_digest(config))
        return state

    deployment.update_state(change)
    return name, notes


def _take_catalogue(deployment: Deployment, state: State, config: Config, model: Ranker, known: Version | None) -> None:
    """A version that is `known` already has a catalogue of the past, unless it is a challenger with the newest."""
    if not model.encoder.catalogue or (known and known.outcome != "challenger"):
        return
    current = catalogues.current_items(deployment, state, config)
    brought = catalogues.as_table(model.encoder.catalogue)
    if known and current is not None and any(time > known.made for time, _ in state.catalogues.history):
        catalogues.make_current(deployment, state, catalogues.merged(brought, current))
    else:
        catalogues.make_current(deployment, state, catalogues.merged(current, brought))


def _add_challenger(deployment: Deployment, model: Ranker) -> tuple[str, list[str]]:
    _check_roles(config_in_force(deployment, deployment.state()).config, model)
    name = write_version(deployment, model)

    def change(state: State) -> State:
        _added(state, name, model, "challenger")
        return state

    deployment.update_state(change)
    return name, [f"To give it traffic, add this to the policy's `arms`: challenger: {{model: '{name}', share: 0.1}}"]


def _added(state: State, name: str, model: Ranker, outcome: Literal["deployed", "challenger"]) -> Version:
    starts_after = max(sorted(state.days)[:-OPEN_DAYS], default="")
    present = profile_of_training(model)[0].present
    new = Version(made=clock.now(), starts_after=starts_after, present=present, outcome=outcome)
    version = state.versions.setdefault(name, new)
    version.is_kept = True
    state.runs += 1
    return version


def _check_roles(in_force: Config, model: Ranker) -> None:
    ours = in_force.columns
    for role in FIXED_ROLES:
        if (name := getattr(model.config.columns, role)) != getattr(ours, role):
            raise ConfigError(
                f"The model's columns.{role} is '{name}', and this deployment's requests and logs have"
                f" '{getattr(ours, role)}'. Train it with that name, or make a new deployment."
            )


def _change_store(deployment: Deployment, model: Ranker, store: str) -> list[str]:
    state = deployment.state()
    if _recorded(store) == state.store:
        return []
    history_log = deployment.logs if days_in(deployment.logs) else model.config.data.train
    notes = seed_histories(open_store(store), config_in_force(deployment, state).config, history_log)
    deployment.update_state(lambda now: now.model_copy(update={"store": _recorded(store), "runs": now.runs + 1}))
    return notes


def _recorded(store: str) -> str:
    """Without its password."""
    if "://" not in store:
        return str(Path(store).expanduser().absolute())
    parts = urlsplit(store)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _with_its_own_rank_column(model: Ranker) -> Ranker:
    """In a served log the position is the model's own order, and the live ranker's rank has another column."""
    roles = model.config.columns
    if not roles.upstream_rank or roles.upstream_rank not in (roles.position, "position"):
        return model
    log.info(f"The live ranker's rank was '{roles.upstream_rank}'. In requests and logs it is now '{UPSTREAM_RANK}'.")
    return with_feature_renamed(model, roles.upstream_rank, UPSTREAM_RANK)


def _write_config(deployment: Deployment, trained: Config, earlier: ConfigInForce | None) -> tuple[str, list[str]]:
    """Gives its text. One that is there stays, unless it would turn this model back into another network."""
    notes = []
    config = _for_served_logs(trained, deployment)
    if earlier is None and deployment.config_file.exists():
        text = read_text(deployment.config_file, "")
        earlier = ConfigInForce(config_of(deployment, text), text)
    if earlier:
        if has_same_network(changed(with_sizes_of(trained.model, earlier.config)), trained):
            return earlier.text, []
        write_bytes(deployment.place / "config.earlier.yaml", earlier.text.encode())
        notes.append("config.yaml is now this model's. The one before is config.earlier.yaml.")
        config.events |= {label: event for label, event in earlier.config.events.items() if label in config.labels}
        config.columns.visitor = config.columns.visitor or earlier.config.columns.visitor
    raw = config.model_dump(mode="json", exclude_defaults=True)
    raw["model"] = raw.get("model", {}) | {"width": config.model.width}
    if config.model.ffn == 2 * config.model.width:
        del raw["model"]["ffn"]
    for members in raw["groups"].values():
        members |= {name: spec["kind"] for name, spec in members.items() if len(spec) == 1}
    text = with_items_of(earlier.text, config_text(raw)) if earlier else config_text(raw)
    write_bytes(deployment.config_file, text.encode())
    return text, notes


def _for_served_logs(trained: Config, deployment: Deployment) -> Config:
    """A served log has a position, a user, a time and shuffled rows, whether or not the training log had."""
    config = trained.model_copy(deep=True)
    roles = config.columns
    if not roles.shuffled:  # NDCG favours the version that ordered the log, and shuffles allow the lift in its place
        for check in (check for check in config.gate if check.metric == "ndcg@10"):
            check.metric = "lift"
    for role, name in (("position", "position"), ("user", "user_id"), ("time", "time"), ("shuffled", SHUFFLED)):
        if getattr(roles, role) is None and (role in ("user", "time") or name not in config.features):
            setattr(roles, role, name)
    roles.weight = None  # the server samples nothing
    config.data.train = config.data.valid = None
    config.anchor_paths(Path.absolute)
    if isinstance(config.data.items, Path) and not (isinstance(deployment.place, Path) and config.data.items.exists()):
        config.data.items = None
    histories = [name for name, feature in config.features.items() if feature.kind == "history"]
    config.events = config.events or events_for(config.labels, histories)
    return config
