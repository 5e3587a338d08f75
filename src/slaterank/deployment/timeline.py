"""When a deployment's version, catalogue, config and policy changed."""

from itertools import pairwise
from typing import Literal, NamedTuple

from slaterank.deployment.policies import PolicyNote
from slaterank.deployment.state import State


class Change(NamedTuple):
    time: float
    kind: Literal["nightly version", "deploy", "rollback", "catalogue", "config", "policy"]
    text: str


def timeline(state: State, notes: list[PolicyNote]) -> list[Change]:
    """The oldest first."""
    changes = []
    earlier: set[str] = set()
    for time, name in state.promotions:
        if name in earlier:
            changes.append(Change(time, "rollback", f"{name} went live again"))
        elif state.versions[name].parent:
            changes.append(Change(time, "nightly version", f"{name} went live"))
        else:
            changes.append(Change(time, "deploy", f"{name} went live"))
        earlier.add(name)
    for name, version in state.versions.items():
        if version.outcome == "challenger":
            changes.append(Change(version.made, "deploy", f"{name} was added as a challenger"))
    for time, name in state.catalogues.history[1:]:
        changes.append(Change(time, "catalogue", f"{name} became the current one"))
    changes += [Change(time, "config", "config.yaml was edited") for time in state.config_edits]
    changes += [Change(note.time, "policy", _policy_change(before, note)) for before, note in pairwise(notes)]
    return sorted(changes, key=lambda change: change.time)


def _policy_change(before: PolicyNote, note: PolicyNote) -> str:
    if note.splits_alike(before):
        return "its rules or values changed" if note.version != before.version else "policy.yaml was edited"
    return "the arms became " + ", ".join(f"{arm} {share:.0%}" for arm, share in note.shares.items())
