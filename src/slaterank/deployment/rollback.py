"""`rollback`: making an earlier version live. It needs no lease, so it works while `daily` runs."""

from typing import Any

from slaterank import clock
from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.deployment.state import State
from slaterank.errors import ConfigError
from slaterank.model.folder import is_model


def roll_back(deployment: Deployment, to: str | None) -> dict[str, Any]:
    result: dict[str, Any] = {}

    def change(state: State) -> State:
        earlier = state.live
        target = to or _version_before(state)
        folder = deployment.version_folder(state, target)
        if not is_model(folder / TRAINED):
            raise ConfigError(f"{target} was held back. To make it live: slaterank deploy {folder} {deployment.place}")
        undone = [] if target == earlier else _undo(state, target)
        result.update({"live": target, "from": earlier, "set_aside": undone})
        return state

    deployment.update_state(change)
    return result


def _version_before(state: State) -> str:
    """The last one that was live before this one, and that has not been rolled back itself."""
    names = [name for _, name in state.promotions]
    for name in reversed(names[: names.index(state.live)]):
        if state.versions[name].outcome != "rolled back":
            return name
    raise ConfigError(
        f"{state.live} is the first version, so there is none to go back to. To take the model off the traffic,"
        " give the arm with `model: upstream` a share of 1 in policy.yaml."
    )


def _undo(state: State, target: str) -> list[str]:
    """The days that it undoes are set aside. Otherwise the next night would bring the same model back."""
    kept = state.lessons(target)
    undone = [
        name
        for name, lesson in sorted(state.lessons(state.live).items())
        if name not in kept or kept[name].differs_much(lesson.positives)
    ]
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
