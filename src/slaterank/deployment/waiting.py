"""A new feature or label waits until the days have it."""

import logging
from typing import Any

import polars as pl

from slaterank.config import Config
from slaterank.deployment.state import State
from slaterank.io.formats.raw import find_name

log = logging.getLogger(__name__)


def waiting_features(config: Config, state: State, base: Config, items: pl.DataFrame | None) -> list[str]:
    """Until some good day, or the catalogue, has a value."""
    arms = [arm for day in state.open_days if state.days[day].is_good for arm in state.days[day].arms.values()]
    known = {*base.features, *(name for arm in arms for name, share in arm.present.items() if share)}
    listed = [] if items is None else items.columns
    return [name for name in config.features if name not in known and not find_name(name, listed)]


def waiting_labels(config: Config, state: State, base: Config) -> list[str]:
    """Until some good day has its events, and the days before that one are learned."""
    learned = state.learned_days(state.live)
    starts_after = state.versions[state.root(state.live)].starts_after
    unlearned = [name for name in state.good_days if name > starts_after and name not in learned]
    days = [state.days[name] for name in (*unlearned, *state.good_days[-1:])]
    new = [label for label in config.labels if label not in base.labels]
    return [label for label in new if not days or any(label not in day.positives for day in days)]


def without_what_waits(config: Config, state: State, base: Config, items: pl.DataFrame | None) -> Config:
    features = waiting_features(config, state, base, items)
    labels = waiting_labels(config, state, base)
    if not (features or labels):
        return config
    names = ", ".join(map(repr, features + labels))
    log.warning(f"No day has {names} yet. The server now logs it, and it waits for those days.")
    raw = config.model_dump(mode="json")
    groups = {
        group: {name: spec for name, spec in members.items() if name not in features}
        for group, members in raw["groups"].items()
    }
    if config.columns.surface in features:
        raw["columns"]["surface"] = None
    raw["groups"] = {group: members for group, members in groups.items() if members}
    tokens = raw["model"]["tokens"]
    raw["model"]["tokens"] = {group: count for group, count in tokens.items() if groups.get(group, True)}
    return Config(**(raw | _without_labels(raw, labels, base)))


def _without_labels(raw: dict[str, Any], labels: list[str], base: Config) -> dict[str, Any]:
    """The sections that may name one."""
    kept = [label for label in raw["labels"] if label not in labels] or base.labels
    events = {label: event for label, event in raw["events"].items() if label in kept or event["history"]}
    value = {term: weight for term, weight in raw["rank"]["value"].items() if term not in labels}
    return {
        "labels": kept,
        "gains": {label: gains for label, gains in raw["gains"].items() if label in kept},
        "events": {label: event if label == kept[-1] else event | {"amount": None} for label, event in events.items()},
        "gate": [check for check in raw["gate"] if check["label"] not in labels],
        "rank": raw["rank"] | {"value": value},
    }
