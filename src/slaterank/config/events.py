"""What a config says of each label's events, once for `join`, `push`, `serve` and `daily`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from slaterank.config.section import PathOrUrl, Section
from slaterank.errors import shown

AMOUNT = "amount"  # the server's own name for it, which events may lack
_ORDERED = "order|purchas|bought|buy"
_LOOKED_AT = "click|view|seen|brows|visit|recent|^history$|^before$"
_UNIT_DAYS = {"s": 1 / 86_400, "m": 1 / 1_440, "h": 1 / 24, "d": 1, "w": 7}

AmountPer = Literal["line", "order", "unit"]
EventRole = Literal["page", "item", "user", "visitor", "time", "order_id", "quantity"]


def window_days(text: str) -> float:
    if not (parts := re.fullmatch(r"(\d+\.?\d*)\s*([smhdw])", text.strip())):
        raise ValueError(f"{shown(text)} is no window: write a number and a unit, such as 30m, 24h or 7d")
    return float(parts[1]) * _UNIT_DAYS[parts[2]]


def _checked_window(text: str) -> str:
    window_days(text)
    return text


class Event(Section):
    window: Annotated[str, AfterValidator(_checked_window)] | None = None
    history: str | None = None
    amount: str | None = None
    amount_per: AmountPer | None = None
    where: dict[str, Annotated[list[str], Field(min_length=1)]] | None = None
    columns: dict[EventRole, str] | None = None
    source: PathOrUrl | None = None


def usual_events(labels: list[str]) -> dict[str, Event]:
    """An order may take a day, while a click follows its page within minutes."""
    events = {label: Event(window="30m") for label in labels}
    events[labels[-1]] = Event(window="24h" if len(labels) > 1 else "30m", amount=AMOUNT)
    return events


def events_for(labels: list[str], histories: list[str]) -> dict[str, Event]:
    """The usual ones, with each history whose name tells which label fills it."""
    events = usual_events(labels)
    for name in histories:
        word = name.lower()
        fitting = [label for label in labels if label.lower()[:5] in word]
        fitting += [labels[-1]] if re.search(_ORDERED, word) else [labels[0]] if re.search(_LOOKED_AT, word) else []
        if fitting and not events[fitting[0]].history:
            events[fitting[0]].history = name
    return events
