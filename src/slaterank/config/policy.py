"""A shop's policy: rules and values that belong to no model, and so outlive a swap and a rollback."""

import hashlib
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from slaterank.config.rules import Rule, When
from slaterank.config.section import Section, describe_problems
from slaterank.config.yaml_text import read_text, read_yaml
from slaterank.errors import ConfigError


class ConditionalValue(Section):
    when: When | None = None
    value: Annotated[dict[str, float], Field(min_length=1)]


class Policy(Section):
    rules: list[Rule] = []
    values: list[ConditionalValue] = []

    @property
    def version(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]


def load_policy(path: str | Path) -> Policy:
    """An empty file is refused, since a half-written one looks the same, and would lift every rule."""
    if not isinstance(path, str | Path):
        raise ConfigError(f"A policy is the path of a YAML file, not a {type(path).__name__}. Write it to a file.")
    raw = read_yaml(read_text(Path(path), "--policy names a YAML file with `rules` or `values`."), str(path))
    if not isinstance(raw, dict) or all(section is None for section in raw.values()):
        raise ConfigError(f"{path} must be a mapping with `rules` or `values`. For none, write `rules: []`.")
    try:
        return Policy.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe_problems(error)}") from None
