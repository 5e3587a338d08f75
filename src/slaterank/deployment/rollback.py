"""`rollback`: making an earlier version live. It needs no lease, so it works while `daily` runs."""

from typing import Any

from slaterank import clock
from slaterank.deployment.configs import config_digest, config_in_force, config_of, with_items_of
from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.deployment.state import State
from slaterank.errors import ConfigError
from slaterank.io.atomic import write_bytes
from slaterank.model.folder import is_model


def roll_back(deployment: Deployment, to: str | None) -> dict[str, Any]:
    """The catalogue stays as it is."""
    result: dict[str, Any] = {"saved_config": None}

    def change(state: State) -> State:
        earlier = state.live
        target = to or _version_before(state)
        folder = deployment.version_folder(state, target)
        if state.versions[target].outcome == "held back" and not is_model(folder / TRAINED):
            raise ConfigError(f"{target} was held back. To make it live: slaterank deploy {folder} {deployment.place}")
        deployment.open_version(target)
        undone = [] if target == earlier else _undo(state, target)
        if target != earlier and (saved := _restore_config(deployment, state)):
            result["saved_config"] = saved
        result.update({"live": target, "from": earlier, "set_aside": undone})
        return state

    deployment.update_state(change)
    return result


def _restore_config(deployment: Deployment, state: State) -> str | None:
    """That of the version that is now live. Gives where the edit was saved, if there was one."""
    own = state.versions[state.live].config
    if own is None:
        return None
    text = with_items_of(config_in_force(deployment, state).text, own)
    edited = deployment.config_file.read_bytes() if deployment.config_file.is_file() else b""
    state.config = text
    state.attempt.config = config_digest(config_of(deployment, text))
    if edited == text.encode():
        return None
    write_bytes(saved := deployment.place / "config.rolled-back.yaml", edited)
    write_bytes(deployment.config_file, text.encode())
    return str(saved)


def _version_before(state: State) -> str:
    """The last one that was live before this one, and that has not been rolled back itself."""
    names = [name for _, name in state.promotions]
    for name in reversed(names[: names.index(state.live)]):
        if state.versions[name].outcome != "rolled back" and state.versions[name].is_kept:
            return name
    raise ConfigError(
        f"{state.live} is the first version that is kept, so there is none to go back to. To take the model off"
        " the traffic, give the arm with `model: upstream` a share of 1 in policy.yaml."
    )


def _undo(state: State, target: str) -> list[str]:
    """The days that it undoes are set aside. Otherwise the next night would bring the same model back."""
    kept = state.learned_days(target)
    learned = sorted(state.learned_days(state.live).items())
    undone = [name for name, day in learned if name not in kept or kept[name].differs_much(day.positives)]
    for day in (state.days[name] for name in undone):
        day.decision = "rolled back"
        day.attempted = None
    for name in kept:  # on the way forward again
        if name not in undone and state.days[name].decision == "rolled back":
            state.days[name].decision = None
            state.days[name].attempted = state.days[name].digest if state.days[name].is_good else None
    of_target = dict(state.lineage(target))
    for name, version in state.lineage(state.live):
        if name not in of_target and (name == state.live or state.root(target) == state.root(state.live)):
            version.outcome = "rolled back"
    state.versions[target].outcome = "promoted" if state.versions[target].parent else "deployed"
    state.promote(target, clock.now())
    return undone
