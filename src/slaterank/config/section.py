"""What all sections of a config or a policy share."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from slaterank.errors import nearest, shown

URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")

PathOrUrl = Annotated[str | Path, AfterValidator(lambda text: text if URL.match(str(text)) else Path(text))]
Count = Annotated[int, Field(ge=1, lt=2**31)]
UNION_TAGS = ("list", "range")  # that Pydantic adds to the place of a problem


def _share_or_auto(given: Any) -> Any:
    if given is None:
        return 0
    with suppress(ValueError, TypeError):
        if given == "auto" or 0 <= float(given) <= 1:
            return given
    raise ValueError(f"is `auto`, or a number from 0 to 1, and not {shown(given)}")


Competition = Annotated[Literal["auto"] | float, BeforeValidator(_share_or_auto)]


class Section(BaseModel):
    """A mapping that refuses unknown keys. A null value stands for the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        for key in raw:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {nearest(str(key), cls.model_fields)}")
        return {key: value for key, value in raw.items() if value is not None}


def describe_problems(error: ValidationError) -> str:
    return "\n".join(map(_describe, error.errors()[:10]))


def _describe(problem: Any) -> str:
    where = ".".join(str(step) for step in problem["loc"] if step not in UNION_TAGS)
    text = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        text = f"{shown(problem['input'])} is not a choice. {nearest(str(problem['input']), choices)}"
    elif problem["type"] not in ("value_error", "missing"):
        text += f", not {shown(problem['input'])}"
    return f"{where}: {text}" if where else text
