"""What one value means. Files, frames and requests all end up here, so they cannot disagree."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

from slaterank import limits

DAY_SECONDS = 86_400
_LONGEST_NUMBER, _CURRENCIES = 400, "$€£¥₹₫฿₱₩ \u00a0"
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "\\n", "-"}
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "t": 1.0, "f": 0.0, "y": 1.0, "n": 0.0}
_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_PLAIN = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.I)
_COMMA = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[+-]?\d+)?", re.I)
_POINT = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DIGIT_GROUPING = re.compile(r"(?<=\d)[ \u00a0\u202f'](?=\d{3}(\D|$))")
_SLASHED_DATE = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4})(.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d{1,2})[/.-](\d{1,2})(.*)")
_QUOTED = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,]+)")


class BadValue(Exception):
    """Says what is wrong with a value and how to mend it. The caller adds where it stands."""


@dataclass
class Style:
    """How one source writes numbers and dates: from the config, or settled by its own unambiguous values."""

    decimal: str | None = None
    date_format: str | None = None
    day_first: bool | None = None
    points: bool = False  # a plain 19.99 was seen, so a stray 2,5 must not turn 9.125 into 9125

    def settle(self, texts: Iterable[str]) -> None:
        for text in texts:
            text = _DIGIT_GROUPING.sub("", text.strip().strip(_CURRENCIES))
            if self.decimal is None and "," in text and not _EITHER.fullmatch(text):
                comma = _COMMA.fullmatch(text) and not self.points
                self.decimal = "," if comma else "." if _POINT.fullmatch(text) else None
            if self.day_first is None and (parts := _SLASHED_DATE.fullmatch(text)):
                self.day_first = True if int(parts[1]) > 12 else False if int(parts[3]) > 12 else None


def to_id(value: Any) -> str | None:
    """The one spelling of an id: 123, "123" and 123.0 agree, while "007" and "7" do not."""
    if isinstance(value, str):
        text = value.strip()
        if text[-1:] == "0" and (whole := _WHOLE_FLOAT.fullmatch(text)):
            return whole[1]
        return text.lower() if text in ("True", "TRUE", "False", "FALSE") else text or None
    if value is None:
        return None
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        if abs(value) >= 2**53:
            raise BadValue("is too large for a float to hold an id exactly. Store the column as text or integers")
        return str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, int | Decimal | date | time):
        return to_id(str(value))
    raise BadValue("is not an id. Give one text or number, or declare the column as tags")


def to_number(value: Any, style: Style) -> float:
    """A finite float, or NaN for a missing one. A date counts days since 1970."""
    if isinstance(value, str):
        value = _parse_number(value.strip(), style)
    if value is None or value != value:
        return math.nan
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / DAY_SECONDS
    if not isinstance(value, int | float | Decimal):
        raise BadValue("is not a number. Give one number, or declare another kind")
    return float(value) if -1.7e308 <= value <= 1.7e308 else math.nan


def to_ids(value: Any) -> list[str] | None:
    items = _split(value, "|")
    if items is None:
        return None
    if len(items) > limits.LIST_LENGTH:
        raise BadValue(f"has {len(items):,} ids, over the limit of {limits.LIST_LENGTH:,}. Send the latest only")
    return [text for item in items if (text := to_id(item)) is not None]


def to_vector(value: Any, style: Style) -> list[float] | None:
    items = _split(value, "|")
    if not items or (len(items) == 1 and str(items[0]).lower() in _MISSING):
        return None
    if set(map(type, items)) == {float}:
        return items
    try:
        return [to_number(item, style) for item in items]
    except BadValue:
        raise BadValue("is not a vector. Write it as [0.1, 0.2]") from None


def check_width(length: int, expected: int | None) -> None:
    if length > limits.VECTOR_WIDTH:
        raise BadValue(f"has length {length:,}, over the limit of {limits.VECTOR_WIDTH:,}. Reduce its dimension")
    if expected and length != expected:
        raise BadValue(f"has length {length}, but this vector has length {expected}. Use one embedding throughout")


def _split(value: Any, separator: str) -> list[Any] | None:
    if value is None or isinstance(value, list):
        return value
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else [value]
    text = value.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        if text.startswith(('["', "['")):
            raise BadValue("is a list that is cut off. Close it with ]")
        return text.split(separator) if text else None
    with suppress(ValueError):
        return parsed if isinstance(parsed := from_json(text), list) else [parsed]
    inner = text[1:-1]  # as Python, NumPy or PostgreSQL print a list
    if "," in inner and not inner.lstrip().startswith(("'", '"')):
        return [item.strip(' "') for item in inner.split(",") if item.strip() not in ("None", "NULL", "nan")]
    return ["".join(parts) for parts in _QUOTED.findall(inner)]


def _parse_number(text: str, style: Style) -> float | date | None:
    if text.lower() in _MISSING:
        return None
    if len(text) > _LONGEST_NUMBER:
        raise BadValue("is too long for a number. Declare the column as a category if it is one")
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if style.date_format and not _PLAIN.fullmatch(text):
        with suppress(ValueError):
            return datetime.strptime(text, style.date_format)
    digits = _DIGIT_GROUPING.sub("", text.strip(_CURRENCIES) or text).replace("\u2212", "-")
    if _EITHER.fullmatch(digits) and "," in digits and style.decimal is None:
        raise BadValue('is ambiguous: the comma may mark decimals or thousands. Set data.csv.decimal to "," or "."')
    with suppress(ValueError):
        if style.decimal != "." and _COMMA.fullmatch(digits) and (style.decimal or "," in digits):
            return float(digits.replace(".", "").replace(",", "."))
        if _PLAIN.fullmatch(digits) or (style.decimal != "," and _POINT.fullmatch(digits)):
            return float(digits.replace(",", ""))
    return _parse_date(text, style)


def _parse_date(text: str, style: Style) -> datetime:
    if parts := _SLASHED_DATE.fullmatch(text):
        first, second = int(parts[1]), int(parts[3])
        day_first = True if parts[2] == "." or first == second else style.day_first
        if day_first is None and max(first, second) <= 12:
            raise BadValue('is ambiguous: day or month may come first. Set data.csv.date_format, such as "%d/%m/%Y"')
        day, month = (first, second) if day_first or (day_first is None and first > 12) else (second, first)
        text = f"{parts[4]}-{month}-{day}{parts[5]}"
    if parts := _YEAR_FIRST.fullmatch(text):
        clock = re.sub(r"^ (\d):", r" 0\1:", parts[4]).removesuffix(" UTC")
        with suppress(ValueError):
            return datetime.fromisoformat(f"{parts[1]}-{parts[2]:0>2}-{parts[3]:0>2}{clock}")
    raise BadValue(
        "is not a number or a date. Mend it or leave it empty; declare the column as a category if it is one;"
        " or set data.csv.decimal or data.csv.date_format"
    )
