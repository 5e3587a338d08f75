"""A shop's policy: what decides its pages and belongs to no model, and so outlives a swap and a rollback."""

import hashlib
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from slaterank.config.rules import Rule, When
from slaterank.config.section import Section, describe_problems
from slaterank.config.yaml_text import read_yaml
from slaterank.errors import ConfigError

MAIN = "main"  # the arm of the served model, which takes the users that no other arm does
UPSTREAM = "upstream"  # as an arm's model: the request's own order
_ROUNDING = 1e-9

Share = Annotated[float, Field(ge=0, le=1)]


class ConditionalValue(Section):
    when: When | None = None
    value: Annotated[dict[str, float], Field(min_length=1)]


class Arm(Section):
    model: str  # UPSTREAM, a deployment's version, or a model's folder
    share: Share


class Policy(Section):
    rules: list[Rule] = []
    values: list[ConditionalValue] = []
    explore: Share = 0
    arms: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], Arm] = {}
    log_fields: list[str] = []

    @property
    def version(self) -> str:
        """Of what arranges a page."""
        return hashlib.sha256(self.model_dump_json(include={"rules", "values"}).encode()).hexdigest()[:12]

    @property
    def columns(self) -> set[str]:
        """All that its rules, its conditions and `log_fields` name."""
        conditions = [entry.when or {} for entries in (self.rules, self.values) for entry in entries]
        return {*(rule.column for rule in self.rules), *self.log_fields}.union(*conditions)

    @model_validator(mode="after")
    def _arms_fit(self) -> Self:
        check_arms(self.arms, "arms")
        return self


def check_arms(arms: dict[str, Arm], where: str) -> None:
    if MAIN in arms:
        raise ConfigError(f"{where}: each needs a name of its own, and `{MAIN}` is the served model's.")
    if (total := sum(arm.share for arm in arms.values())) > 1 + _ROUNDING:
        raise ConfigError(f"{where}: the shares add up to {total:g}. They may add up to 1 at most.")


def parse_policy(text: str, origin: str) -> Policy:
    """An empty file is refused, since a half-written one looks the same, and would lift every rule."""
    raw = read_yaml(text, origin)
    if not isinstance(raw, dict) or all(section is None for section in raw.values()):
        raise ConfigError(f"{origin} must be a mapping with `rules` or `values`. For none, write `rules: []`.")
    try:
        return Policy.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(f"{origin}: {describe_problems(error)}") from None
