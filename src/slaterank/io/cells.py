"""What one cell means as an id, a list of ids, a vector or a text."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from typing import Any

from pydantic_core import from_json

from slaterank import limits
from slaterank.errors import BadValue
from slaterank.io.formats.arrow_types import dense_spark_vector
from slaterank.io.notation import MISSING_WORDS, Notation, to_number

_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_TRUTH_SPELLINGS = ("True", "TRUE", "False", "FALSE")
_LIST_ENTRY = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^\s,]+)")
_NUMPY_SCALAR = re.compile(r"\b(?:np|numpy)\.\w+\(([^()]*)\)")
_PRINTED_ARRAY = re.compile(r"(?:array|tensor)\((\[.*\])(?:,[^\[\]]*)?\)", re.S)
_ELLIPSIS = re.compile(r"[\s,]\.\.\.[\s,\]]")


def to_id(value: Any) -> str | None:
    """The one spelling of an id: 123, "123" and 123.0 agree, while "007" and "7" do not."""
    if type(value) is int:
        return str(value)
    if isinstance(value, str):
        text = value.strip()
        if text[-1:] == "0" and (whole := _WHOLE_FLOAT.fullmatch(text)):
            return whole[1]
        return text.lower() if text in _TRUTH_SPELLINGS else text or None
    if value is None:
        return None
    if isinstance(value, float):
        return _float_id(value)
    if isinstance(value, int | Decimal | date | time):
        return to_id(str(value))
    raise BadValue("is not an id. Give one text or number, or declare the column as tags")


def to_ids(value: Any) -> list[str] | None:
    entries = split_list(value)
    if entries is None:
        return None
    if len(entries) > limits.LIST_LENGTH:
        raise BadValue(f"has {len(entries):,} ids, over the limit of {limits.LIST_LENGTH:,}. Send the latest only")
    return [text for entry in entries if (text := to_id(entry)) is not None]


def to_vector(value: Any, notation: Notation) -> list[float] | None:
    entries = split_list(value)
    if not entries or (len(entries) == 1 and str(entries[0]).lower() in MISSING_WORDS):
        return None
    if set(map(type, entries)) == {float}:
        return entries
    try:
        if isinstance(entries[0], dict):
            return dense_spark_vector({"size": 0, "indices": [], **entries[0]})
        return [to_number(entry, notation) for entry in entries]
    except (BadValue, ValueError, TypeError, KeyError):
        raise BadValue("is not a vector. Write it as [0.1, 0.2]") from None


def to_text(value: Any) -> str | None:
    """A list of texts is one text."""
    if isinstance(value, list) and all(isinstance(entry, str | None) for entry in value):
        value = " ".join(filter(None, value))
    if isinstance(value, list | dict):
        raise BadValue("is not a text. Give a string")
    text = value if isinstance(value, str) else to_id(value)
    return (text or "").strip()[: limits.TEXT_CHARACTERS] or None


def check_width(length: int, expected: int | None) -> None:
    if length > limits.VECTOR_WIDTH:
        raise BadValue(f"has length {length:,}, over the limit of {limits.VECTOR_WIDTH:,}. Reduce its dimension")
    if expected and length != expected:
        raise BadValue(f"has length {length}, but this vector has length {expected}. Use one embedding throughout")


def split_list(value: Any) -> list[Any] | None:
    """A list's entries. As text it is `a|b`, JSON, or as Python, NumPy or PostgreSQL print one."""
    if value is None or isinstance(value, list):
        return value
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else [value]
    text = value.strip()
    if printed := _PRINTED_ARRAY.fullmatch(text):
        text = printed[1]
    if text[:1] + text[-1:] in ("[]", "{}"):
        return _split_bracketed(text)
    if text.startswith(('["', "['")):
        raise BadValue("is a list that is cut off. Close it with ]")
    return text.split("|") if text else None


def split_joined(text: str) -> Iterator[list[str]]:
    """The lists that a text may be, if its ids are joined by one of the usual marks, Hive's among them, or spaces."""
    for separator in (";", ",", "^", "\x02", None):
        if len(pieces := text.split(separator)) > 1:
            yield [piece for piece in map(to_id, pieces) if piece]


def _split_bracketed(text: str) -> list[Any]:
    with suppress(ValueError):
        parsed = from_json(text)
        return parsed if isinstance(parsed, list) else [parsed]
    if _ELLIPSIS.search(re.sub(r"'[^']*'|\"[^\"]*\"", "x", text)):
        raise BadValue("is a list that was cut short with '...' when it was saved. Save whole lists, or use Parquet")
    inner = _NUMPY_SCALAR.sub(r"\1", text[1:-1])
    if "," in inner and not inner.lstrip().startswith(("'", '"')):
        return [entry.strip(' "') for entry in inner.split(",") if entry.strip() not in ("None", "NULL", "nan")]
    return ["".join(parts) for parts in _LIST_ENTRY.findall(inner)]


def _float_id(value: float) -> str | None:
    if not math.isfinite(value):
        return None
    if abs(value) >= 2**53:
        raise BadValue("is too large for a float to hold an id exactly. Store the column as text or integers")
    return str(int(value)) if value.is_integer() else repr(value)
