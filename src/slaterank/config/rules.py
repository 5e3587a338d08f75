"""The grammar of business rules, which configs, policies and requests share."""

from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_serializer, model_validator

from slaterank import limits
from slaterank.config.section import Count, Section
from slaterank.errors import shown


class Range(Section):
    """Both bounds are strict."""

    below: float | None = None
    above: float | None = None

    @model_validator(mode="after")
    def _holds_a_number(self) -> Self:
        if self.below is None and self.above is None:
            raise ValueError("a range has `below`, `above` or both")
        if self.below is not None and self.above is not None and self.above >= self.below:
            raise ValueError(f"no number is above {self.above:g} and below {self.below:g}. Write two rules")
        return self

    @model_serializer
    def _keys_in_use(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}


ValueList = Annotated[list[bool | int | float | str | None], Field(min_length=1, max_length=limits.RULE_VALUES)]
RuleValues = Annotated[
    Annotated[ValueList, Tag("list")] | Annotated[Range, Tag("range")],
    Discriminator(lambda given: "range" if isinstance(given, dict | Range) else "list"),
]
When = Annotated[dict[str, RuleValues], Field(min_length=1)]  # it holds if all its columns do
# Each form of rule, with the keys that it needs besides `column`. `at_most` may also have `values`.
_RULE_KEYS = {
    "exclude": {"exclude"},
    "boost": {"boost", "values"},
    "slots": {"slots", "values"},
    "at_least": {"at_least", "top", "values"},
    "at_most": {"at_most", "within"},
}


class Rule(Section):
    column: Annotated[str, Field(min_length=1)]
    at_most: Count | None = None
    within: Count | None = None
    exclude: RuleValues | None = None
    values: RuleValues | None = None
    at_least: Count | None = None
    top: Count | None = None
    slots: Annotated[list[Count], Field(min_length=1, max_length=limits.PAGE_ITEMS)] | None = None
    boost: Annotated[float, Field(gt=0, le=1e6)] | None = None
    when: When | None = None

    @property
    def form(self) -> str:
        return next((form for form in _RULE_KEYS if getattr(self, form) is not None), "at_most")

    @property
    def name(self) -> str:
        """How answers and reports refer to it, such as `brand: at_most 2 within 5`."""
        details = {
            "exclude": "exclude",
            "boost": f"boost {self.boost}",
            "slots": f"slots {shown(self.slots)[1:].rstrip(']')}",
            "at_least": f"at_least {self.at_least} in top {self.top}",
            "at_most": f"at_most {self.at_most} within {self.within}",
        }
        return f"{self.column}: {details[self.form]}"

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = {key for key, value in self if value is not None} - {"column", "when"}
        if self.form == "at_most":
            given.discard("values")
        if given != _RULE_KEYS[self.form]:
            raise ValueError(
                "a rule has `exclude`; or `at_most` and `within`; or `values`, `at_least` and `top`;"
                " or `values` and `slots`; or `values` and `boost`."
                f" This one has: {', '.join(sorted(given)) or 'none of them'}"
            )
        if self.at_least and self.top and self.at_least > self.top:
            raise ValueError(f"at_least {self.at_least} items cannot stand in the top {self.top}. Raise `top`")
        return self

    @model_serializer
    def _keys_in_use(self) -> dict[str, Any]:
        return {key: value for key, value in self if value is not None}
