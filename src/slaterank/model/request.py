"""The body of POST /rank, checked."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, StrictBool, StrictFloat, ValidationError
from pydantic_core import from_json

from slaterank import limits
from slaterank.config import Config
from slaterank.config.checks import check_value
from slaterank.config.rules import Rule
from slaterank.config.section import UNION_TAGS
from slaterank.errors import ConfigError, DataError, shown
from slaterank.features.block import Fields, parse_field
from slaterank.io.cells import to_id
from slaterank.model.terms import check_servable

_LARGEST_WEIGHT = 1e30


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Slot = Annotated[int, Field(ge=1, le=limits.REQUEST_PAGE_SIZE, strict=True), BeforeValidator(_whole)]
Weight = Annotated[StrictFloat, Field(ge=-_LARGEST_WEIGHT, le=_LARGEST_WEIGHT)]
Rules = Annotated[list[Rule], Field(max_length=limits.REQUEST_RULES)]
Pins = Annotated[dict[str, Slot], Field(max_length=limits.REQUEST_ITEMS)]
EarlierItems = Annotated[list[Any], Field(max_length=limits.REQUEST_ITEMS)]


class RankRequest(BaseModel):
    """The items' own fields are not copied or checked here. Each feature parses its own."""

    model_config = ConfigDict(extra="allow")

    items: list[InstanceOf[dict[str, Any]]] = Field(max_length=limits.REQUEST_ITEMS, description="The candidates.")
    context: InstanceOf[dict[str, Any]] | None = Field(default=None, description="Values shared by all items.")
    page_size: Slot | None = Field(default=None, description="Slots to fill.")
    page_id: Any = Field(default=None, description="Names this page view in the log. One is made up if it is absent.")
    rules: Rules | None = Field(default=None, description="Added to the model's.")
    value: dict[str, Weight] | None = Field(default=None, description="Weights in place of the model's rank.value.")
    pins: Pins | None = Field(default=None, description="The slot of each pinned id.")
    explain: StrictBool | None = Field(default=None, description="Adds `why` to each item.")
    shown: EarlierItems | None = Field(default=None, description="The items of earlier pages, in order.")
    arm: Any = Field(default=None, description="One of the server's arms, in place of its choice. Others are ignored.")
    explore: StrictBool | None = Field(default=None, description="With false, this page is never shuffled.")


def parse_object(body: bytes, key: str) -> Fields:
    try:
        parsed = from_json(body, cache_strings="keys")  # refuses nesting beyond 200 levels
    except ValueError as error:
        raise DataError(f"body: is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise DataError(f'body: must be a JSON object, such as {{"{key}": [...]}}.')
    return parsed


def parse_request(body: bytes) -> RankRequest:
    try:
        return RankRequest.model_validate(parse_object(body, "items"))
    except ValidationError as error:
        raise DataError(_describe(error.errors()[0])) from None


@dataclass
class RequestItems:
    """A request's distinct items, with those that earlier pages showed, in the order of their ids.

    Whole numbers go by size, and then text.
    """

    ids: list[str]
    fields: list[Fields]
    places: np.ndarray  # each one's place in the caller's order, from 0. Shown items that it lacks come first
    shown: list[str]
    described_in_shown: dict[str, int]  # the ids whose fields come from `shown`, with their places there
    unsent_count: int  # of shown items that `items` lacks

    @classmethod
    def of(cls, request: RankRequest, item_column: str) -> "RequestItems":
        sent_ids = _ids_of(request.items, "items", item_column)
        place_of = dict(zip(reversed(sent_ids), range(len(sent_ids) - 1, -1, -1), strict=True))  # the first one counts
        fields_of = {text: request.items[place] for text, place in place_of.items()}

        earlier = [entry if isinstance(entry, dict) else {item_column: entry} for entry in request.shown or []]
        shown_at: dict[str, int] = {}
        for at, text in enumerate(_ids_of(earlier, "shown", item_column)):
            shown_at.setdefault(text, at)
        unsent = [text for text in shown_at if text not in place_of]
        described = {text: at for text, at in shown_at.items() if text not in place_of or len(earlier[at]) > 1}
        fields_of |= {text: fields_of.get(text, {}) | earlier[at] for text, at in described.items()}
        place_of |= {text: at - len(unsent) for at, text in enumerate(unsent)}

        in_order = sorted(place_of)
        numbers = [text for text in in_order if text.isdigit() and text.isascii()]
        ids = list(dict.fromkeys(sorted(numbers, key=len) + in_order))
        places = np.array([place_of[text] for text in ids], int) + len(unsent)
        return cls(ids, [fields_of[text] for text in ids], places, list(shown_at), described, len(unsent))

    def where(self, row: int) -> str:
        """In the request, such as `items[3]`."""
        at = self.described_in_shown.get(self.ids[row])
        return f"items[{self.places[row] - self.unsent_count}]" if at is None else f"shown[{at}]"

    def pinned_slots(self, request: RankRequest) -> dict[int, int]:
        """The slot, from 0, of each candidate that an earlier page or a pin places."""
        earlier = dict.fromkeys(self.shown)
        wanted: list[tuple[str, str | None, int]] = [("shown", text, slot) for slot, text in enumerate(earlier, 1)]
        pins = request.pins or {}
        wanted += [("pins", to_id(key), slot) for key, slot in pins.items() if to_id(key) not in earlier]
        row_of = {text: row for row, text in enumerate(self.ids)} if wanted else {}
        slots: dict[int, int] = {}
        holders: dict[int, str] = {}
        for where, text, slot in wanted:
            if text not in row_of:
                raise DataError(f"{where}: {shown(text)} is not among the items. Add it to them.")
            if request.page_size and slot > len(earlier) + request.page_size:
                raise DataError(f"{where}: {shown(text)} would take slot {slot}, but page_size is {request.page_size}.")
            if holders.setdefault(slot, text) != text:
                raise DataError(
                    f"{where}: {shown(text)} and {shown(holders[slot])} both ask for slot {slot}. Move one."
                )
            if slots.setdefault(row_of[text], slot - 1) != slot - 1:
                raise DataError(f"{where}: {shown(text)} asks for two slots. Give it one.")
        return slots


def _ids_of(items: list[Fields], field: str, item_column: str) -> list[str]:
    """A whole number is the usual case, which is spared the cost of naming its place."""
    given = [item.get(item_column) for item in items]
    return [str(id) if type(id) is int else _id_of(id, field, at, item_column) for at, id in enumerate(given)]


def _id_of(given: Any, field: str, at: int, item_column: str) -> str:
    text = parse_field(given, f"{field}[{at}].{item_column}", to_id)
    if text is None:
        raise DataError(f"{field}[{at}].{item_column}: is missing. Every item needs its id.")
    return text


def check_against(config: Config, request: RankRequest) -> None:
    if not request.value and not request.rules:
        return
    try:
        check_value(config, request.value or {}, "value")
        check_servable(config, request.rules or [], "rules")
    except ConfigError as error:
        raise DataError(str(error)) from None


def _describe(problem: Any) -> str:
    head, *steps = (step for step in problem["loc"] if step not in UNION_TAGS)
    where = head + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps[:2])
    if problem["type"] == "missing":
        return f"{where}: is missing."
    if problem["type"] == "too_long":
        return f"{where}: has {len(problem['input']):,} entries, over the limit of {problem['ctx']['max_length']:,}."
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}"
    expected = "must be an object of fields" if problem["type"] == "is_instance_of" else problem["msg"]
    return f"{where}: {expected}, not {shown(problem['input'])}."
