"""Which config holds in a deployment: that of `config.yaml` or, while that is refused, the last that was accepted."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from slaterank.config import Config, parse_config
from slaterank.config.events import AMOUNT, usual_events
from slaterank.config.yaml_text import read_text, read_yaml
from slaterank.deployment.layout import Deployment
from slaterank.deployment.state import State
from slaterank.errors import ConfigError, SlaterankError
from slaterank.io.settings_files import config_at
from slaterank.model.folder import CONFIG, locate_file, read_manifest

FIXED_ROLES = ("page", "item")  # the live version reads requests by these names, and the servers log under them


@dataclass
class ConfigInForce:
    config: Config
    text: str
    refusal: str | None = None  # of what the file holds now


def config_in_force(deployment: Deployment, state: State) -> ConfigInForce:
    try:
        text = read_text(deployment.config_file, "`slaterank apply` puts one in place.")
        return ConfigInForce(checked_config(deployment, state, text), text)
    except ConfigError as error:
        text = accepted_text(deployment, state)
        return ConfigInForce(config_of(deployment, text), text, f"{error} The last accepted config holds.")


def checked_config(deployment: Deployment, state: State, text: str) -> Config:
    """As far as it can be checked without joining days."""
    if state.refused_config and state.refused_config[0] == text_digest(text):
        raise ConfigError(state.refused_config[1])
    config = config_of(deployment, text)
    if text != state.config:
        accepted = parse_config(accepted_text(deployment, state), CONFIG)
        for role in FIXED_ROLES:
            if (name := getattr(accepted.columns, role)) != getattr(config.columns, role):
                raise ConfigError(
                    f"{deployment.config_file}: columns.{role} must stay '{name}', which the live version and the logs"
                    " use. To rename it, make a new deployment."
                )
    return config


def config_of(deployment: Deployment, text: str) -> Config:
    """With each label's events settled."""
    config = config_at(deployment.config_file, text)
    for label, usual in usual_events(config.labels).items():
        event = config.events.setdefault(label, usual)
        event.window = event.window or usual.window
        event.amount = event.amount or (AMOUNT if usual.amount else None)
    for event in config.events.values():
        event.window = event.window or "30m"
    return config


def accepted_text(deployment: Deployment, state: State) -> str:
    """Where the state has none, it is the config that the live version was trained with."""
    return state.config or version_config_text(deployment, state.live)


def version_config_text(deployment: Deployment, version: str) -> str:
    folder = deployment.models / version
    return read_text(locate_file(folder, read_manifest(folder), CONFIG), "Restore it from a copy.")


def with_items_of(current: str, text: str) -> str:
    """`text`, with the `data.items` of the current one. An earlier config must not bring an earlier catalogue back."""
    with suppress(SlaterankError):
        items, earlier_items = (parse_config(each, CONFIG).data.items for each in (current, text))
        if items and items != earlier_items:
            raw = read_yaml(text, CONFIG)
            raw["data"] = (raw.get("data") or {}) | {"items": str(items)}
            return config_text(raw)
    return text


def config_text(raw: dict[str, Any]) -> str:
    text = yaml.safe_dump(raw, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    return f"# What `daily` trains the next version with.\n{text}"


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def config_digest(config: Config) -> str:
    """Of what a training depends on. The paths are left out, so that a deployment can be moved."""
    paths: Any = {"data": {"train", "valid", "items"}, "events": {"__all__": {"source"}}}
    named_sizes = sorted(config.model.model_fields_set)  # the others are the live version's
    return text_digest(f"{config.model_dump_json(exclude=paths, exclude_defaults=True)}{named_sizes}")
