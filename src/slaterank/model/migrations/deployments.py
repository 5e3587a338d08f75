"""A deployment's state of layout 1, of release 0.4."""

from typing import Any


def upgrade_state(state: dict[str, Any]) -> dict[str, Any]:
    """Its versions' catalogues had absorbed logged values. They still describe past days, but serve no more pages."""
    if state["layout"] > 1:
        return state
    history: list[tuple[float, str]] = []
    for time, name in state["promotions"]:
        snapshot = state["versions"][name]["catalogue"]
        if snapshot and (not history or history[-1][1] != snapshot):
            history.append((time, snapshot))
    for version in state["versions"].values():
        version["days"] = version.pop("lessons")
        version["catalogue"] = None
    return state | {"layout": 2, "catalogues": {"history": history, "is_unread": True}}
