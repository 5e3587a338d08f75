"""A shop's policy: what decides its pages and belongs to no model, and so outlives a swap and a rollback."""

import hashlib
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from slaterank.config.rules import Rule, When
from slaterank.config.section import Competition, Section, describe_problems
from slaterank.config.yaml_text import read_yaml
from slaterank.errors import ConfigError, nearest

MAIN = "main"  # the arm of the served model, which takes the users that no other arm does
UPSTREAM = "upstream"  # as an arm's model: the request's own order
_ROUNDING = 1e-9

Share = Annotated[float, Field(ge=0, le=1)]


class ConditionalValue(Section):
    when: When | None = None
    value: Annotated[dict[str, float], Field(min_length=1)]


class Arm(Section):
    """A way to build pages."""

    model: str | None = None  # UPSTREAM, a deployment's version, or elsewhere a model's folder. By default, MAIN's
    share: Share
    value: dict[str, float] = {}  # in place of the model's and of the policy's `values`
    competition: Competition | None = None
    rules: list[Rule] = []  # beside the policy's

    @property
    def own_model(self) -> str | None:
        return None if self.model == UPSTREAM else self.model

    @model_validator(mode="after")
    def _upstream_has_no_scores(self) -> Self:
        if self.model == UPSTREAM and (self.value or self.competition is not None):
            raise ValueError(f"`{UPSTREAM}` keeps the request's order, so it takes no `value` and no `competition`")
        return self


class Policy(Section):
    rules: list[Rule] = []
    values: list[ConditionalValue] = []
    explore: Share = 0
    arms: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], Arm] = {}
    control: str | None = None  # the arm that the others are compared with
    log_fields: list[str] = []

    def __eq__(self, other: object) -> bool:
        """The order of the arms counts, since it decides which visitors each has."""
        return isinstance(other, Policy) and list(self.arms) == list(other.arms) and super().__eq__(other)

    @property
    def version(self) -> str:
        """Of what arranges a page."""
        return hashlib.sha256(self.model_dump_json(include={"rules", "values"}).encode()).hexdigest()[:12]

    @property
    def columns(self) -> set[str]:
        """All that its rules, its conditions and `log_fields` name."""
        rules = [*self.rules, *(rule for arm in self.arms.values() for rule in arm.rules)]
        conditions = [entry.when or {} for entries in (rules, self.values) for entry in entries]
        return {*(rule.column for rule in rules), *self.log_fields}.union(*conditions)

    def for_arm(self, arm: Arm) -> "Policy":
        values = [ConditionalValue(value=arm.value)] if arm.value else self.values
        return self.model_copy(update={"rules": [*self.rules, *arm.rules], "values": values})

    @model_validator(mode="after")
    def _arms_fit(self) -> Self:
        check_arms(self.arms, "arms")
        if self.control and self.control not in (names := [MAIN, *self.arms]):
            raise ConfigError(f"control: there is no arm '{self.control}'. {nearest(self.control, names)}")
        return self


def shares_of(arms: dict[str, Arm]) -> dict[str, float]:
    others = {name: arm.share for name, arm in arms.items()}
    return {MAIN: max(0.0, round(1 - sum(others.values()), 9))} | others


def check_arms(arms: dict[str, Arm], where: str) -> None:
    if MAIN in arms:
        raise ConfigError(f"{where}: each needs a name of its own, and `{MAIN}` is the served model's.")
    if (total := sum(arm.share for arm in arms.values())) > 1 + _ROUNDING:
        raise ConfigError(f"{where}: the shares add up to {total:g}. They may add up to 1 at most.")


def parse_policy(text: str, origin: str, with_arms: bool = True) -> Policy:
    """An empty file is refused, since a half-written one looks the same, and would lift every rule."""
    raw = read_yaml(text, origin)
    if not isinstance(raw, dict) or all(section is None for section in raw.values()):
        raise ConfigError(f"{origin} must be a mapping with `rules` or `values`. For none, write `rules: []`.")
    try:
        return Policy.model_validate(raw if with_arms else raw | {"arms": None, "control": None})
    except ValidationError as error:
        raise ConfigError(f"{origin}: {describe_problems(error)}") from None
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None
