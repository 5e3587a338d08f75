"""`deploy`: making a deployment, or making a model its live version."""

import logging
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from slaterank import clock
from slaterank.config import Config, changed, with_sizes_of
from slaterank.config.events import events_for
from slaterank.deployment.catalogues import items_fingerprint, write_snapshot
from slaterank.deployment.daily import config_digest
from slaterank.deployment.layout import Deployment, days_in
from slaterank.deployment.lease import only_run
from slaterank.deployment.profiles import profile_of_training
from slaterank.deployment.seeding import seed_histories
from slaterank.deployment.state import OPEN_DAYS, Attempt, State, Version
from slaterank.deployment.versions import write_version
from slaterank.errors import ConfigError, ModelError
from slaterank.io.atomic import check_writable, write_bytes
from slaterank.io.storage import Place
from slaterank.logs.roles import SHUFFLED, UPSTREAM_RANK
from slaterank.model.ranker import Ranker
from slaterank.model.renaming import with_feature_renamed
from slaterank.preparation.prepared import has_same_network
from slaterank.store import open_store

log = logging.getLogger(__name__)

_OWN_STORE = "store.db"
_OWN_ENTRIES = ("config.yaml", "policy.yaml", "models", "catalogues", "served", "events", "lost+found")
_POLICY = """\
# What decides a page besides the model. Servers take up a change within a second.
rules: []  # such as {column: recalled, exclude: [true]}
explore: 0.05  # the share of the pages that are shuffled, which measures position bias
arms:  # the other visitors get the live version. To launch, lower the share, and then write `arms: {}`
  old: {model: upstream, share: 0.5}
"""


def deploy(model: Ranker, place: Place, store: str | None) -> dict[str, Any]:
    if not model.training:
        raise ModelError("An exported model cannot be trained further. Deploy the folder that `train` wrote.")
    is_new = Deployment.find(place) is None
    if is_new and place.exists():
        entries = [entry.name for entry in place.iterdir()] if place.is_dir() else [place.name]
        if any(name not in _OWN_ENTRIES and not name.startswith((".", _OWN_STORE)) for name in entries):
            raise ConfigError(f"{place} exists and is not a deployment, so it is left alone. Choose another place.")
    check_writable(place, is_folder=True)
    if store:
        open_store(store).check()
    deployment = Deployment(place)
    model = _with_its_own_rank_column(model)
    with only_run(place):
        earlier = None if is_new else deployment.state()
        is_live = earlier is not None and earlier.live == model.version
        notes = [] if is_live else _write_config(deployment, model.config, is_new)
        name = model.version if is_live else write_version(deployment, model)
        version = Version(made=clock.now(), catalogue=write_snapshot(deployment, model), outcome="deployed")
        if earlier is None:
            notes += _create(deployment, model, name, version, store)
        else:
            if store and _recorded(store) != earlier.store:
                history_log = deployment.logs if days_in(deployment.logs) else model.config.data.train
                notes += seed_histories(open_store(store), deployment.config(), history_log)
            deployment.update_state(lambda state: _made_live(deployment, state, name, version, store))
    return {
        "deployment": str(place),
        "live": name,
        "created": is_new,
        "store": deployment.state().store,
        "notes": notes,
    }


def _create(deployment: Deployment, model: Ranker, name: str, version: Version, store: str | None) -> list[str]:
    notes = []
    if not deployment.policy_file.exists():
        write_bytes(deployment.policy_file, _POLICY.encode())
        notes.append("policy.yaml gives the model half of the visitors, and shuffles 5% of the pages.")
    config = deployment.config()
    baseline, slot_rates = profile_of_training(model)
    items = (items_fingerprint(config) if config.data.items else None) or ""
    state = State(
        live=name,
        store=_recorded(store) if store else _OWN_STORE if isinstance(deployment.place, Path) else None,
        versions={name: version},
        promotions=[(version.made, name)],
        baseline=baseline,
        slot_rates=slot_rates,
        attempt=Attempt(config=config_digest(config), items=items, tried_items=items),
    )
    if where := store or deployment.store(state):
        notes += seed_histories(open_store(where), config, model.config.data.train)
    else:
        notes.append("It has no store, so requests must bring all values. For one, deploy with --store redis://HOST.")
    deployment.create_state(state)
    return notes


def _made_live(deployment: Deployment, state: State, name: str, version: Version, store: str | None) -> State:
    """It learns the latest days at the next run, but for any pages that it was trained on."""
    if name not in state.versions:
        version.starts_after = max(sorted(state.days)[:-OPEN_DAYS], default="")
        state.versions[name] = version
    state.versions[name].is_kept = True
    if name != state.live:
        state.promote(name, version.made)
        state.attempt.config = config_digest(deployment.config())
        state.attempt.failure = None
    state.store = _recorded(store) if store else state.store
    state.runs += 1
    return state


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


def _write_config(deployment: Deployment, trained: Config, is_new: bool) -> list[str]:
    """One that is there stays, unless it would turn this model back into another network."""
    notes = []
    config = _for_served_logs(trained, deployment)
    if deployment.config_file.exists():
        earlier = deployment.config()
        if has_same_network(changed(with_sizes_of(trained.model, earlier)), trained):
            return []
        write_bytes(deployment.place / "config.earlier.yaml", deployment.config_file.read_bytes())
        notes.append("config.yaml is now this model's. The one before is config.earlier.yaml.")
        config.events |= {
            label: event for label, event in earlier.events.items() if label in config.labels and not is_new
        }
        config.columns.visitor = config.columns.visitor or earlier.columns.visitor
    raw = config.model_dump(mode="json", exclude_defaults=True)
    raw["model"] = raw.get("model", {}) | {"width": config.model.width}
    if config.model.ffn == 2 * config.model.width:
        del raw["model"]["ffn"]
    raw["groups"] = {
        group: {name: spec["kind"] if len(spec) == 1 else spec for name, spec in members.items()}
        for group, members in raw["groups"].items()
    }
    text = yaml.safe_dump(raw, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    write_bytes(deployment.config_file, f"# What `daily` trains the next version with.\n{text}".encode())
    return notes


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
