"""Numbers and dates written as text. Files, frames and requests all come here, so they cannot disagree."""

import math
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from slaterank.clock import DAY_SECONDS
from slaterank.errors import BadValue

_LARGEST = sys.float_info.max
_MISSING_SYMBOLS = frozenset(["", "-", "\\n", "<na>", "#n/a", "n/a", "(not set)", "(none)", "(null)"])
MISSING_WORDS = _MISSING_SYMBOLS | {"na", "nan", "null", "none", "nat", "nil", "undefined"}
_LONGEST_NUMBER = 400
_CURRENCIES = "$€£¥₹₫฿₱₩ \u00a0"
_CODES = (
    "AED|ARS|AUD|BDT|BGN|BHD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JOD|JPY|KES|KRW|KWD"
    "|KZT|LKR|MAD|MXN|MYR|NGN|NOK|NZD|OMR|PEN|PHP|PKR|PLN|QAR|RMB|RON|RSD|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
CURRENCY_CODE = re.compile(f"^(?:{_CODES})|(?:{_CODES})$")  # as a product feed writes 40.39 USD
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "t": 1.0, "f": 0.0, "y": 1.0, "n": 0.0}
_PLAIN = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.I)
_DECIMAL_COMMA = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[+-]?\d+)?", re.I)
_GROUPED_BY_COMMAS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?")
_EITHER_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1.250 or 1,250: decimals, or thousands
_GROUPING_SPACE = re.compile(r"(?<=\d)[ \u00a0\u202f'](?=\d{3}(\D|$))")
_YEAR_LAST = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2(\d{4})(.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d{1,2})[/.-](\d{1,2})(.*)")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_NAMED_MONTHS = [  # 2 Mar 2026, and March 2, 2026. Either may follow the day of the week
    re.compile(rf"(?:[a-z]+day,? |[a-z]{{3}},? )?{day_and_month},?[ -](?P<year>\d{{4}})(?: at)?(?P<clock>.*)", re.I)
    for day_and_month in (rf"(?P<day>\d\d?)\.?[ -]{_MONTH}", rf"{_MONTH} (?P<day>\d\d?)(?:st|nd|rd|th)?")
]
_CLOCK = re.compile(
    r"[,T\s]+(?P<hour>\d\d?)(?P<rest>(:\d\d){0,2}([.,]\d+)?)\s*(?P<half>[AP]\.?M\.?)?"
    r"\s*(UTC|GMT|Z)?\s*(?P<offset>[+-]\d\d(:?\d\d)?)?(\s+UTC)?",
    re.I,
)


@dataclass
class Evidence:
    """What unambiguous values show of a source's notation. Sets, so that the order of the rows cannot matter."""

    decimal_marks: set[str] = field(default_factory=set)
    day_first: set[bool] = field(default_factory=set)

    def observe(self, texts: Iterable[str]) -> None:
        for text in map(_bare_digits, texts):
            if parts := _YEAR_LAST.fullmatch(text):
                first = int(parts[1])
                second = int(parts[3])
                self.day_first |= {first > 12} if max(first, second) > 12 else set()
            elif mark := _decimal_mark(text):
                self.decimal_marks.add(mark)


@dataclass
class Notation:
    """How a source writes numbers and dates.

    `evidence` yields what is known of it, the nearest first. That reads whole files, so only an ambiguous value asks.
    """

    decimal: str | None = None
    date_format: str | None = None
    evidence: Callable[[], Iterable[Evidence]] = tuple
    currencies: dict[str, str] = field(default_factory=dict)  # the code that each column has had so far

    def decimal_mark(self) -> str | None:
        """Points win over commas, so that a stray 2,5 beside 19.99 does not turn 9.125 into 9125."""
        marks = (mark for found in self.evidence() for mark in ".," if mark in found.decimal_marks)
        return self.decimal or next(marks, None)


def to_number(value: Any, notation: Notation) -> float:
    """A finite float, or NaN for a missing one. A date counts days since 1970."""
    if isinstance(value, str):
        value = _parse(value.strip(), notation)
    if value is None or value != value:
        return math.nan
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        since_1970 = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
        return since_1970.total_seconds() / DAY_SECONDS
    if not isinstance(value, int | float | Decimal):
        raise BadValue("is not a number. Give one number, or declare another kind")
    return float(value) if -_LARGEST <= value <= _LARGEST else math.nan


def _bare_digits(text: str) -> str:
    text = text.strip().removeprefix("'")  # by which an export keeps a spreadsheet from taking -3 for a formula
    text = CURRENCY_CODE.sub("", text, count=1) or text
    return _GROUPING_SPACE.sub("", text.strip(_CURRENCIES) or text).replace("\u2212", "-")


def _decimal_mark(digits: str) -> str | None:
    """The mark that this number can only have, if any."""
    if _EITHER_MARK.fullmatch(digits) or not ("." in digits or "," in digits):
        return None
    if _PLAIN.fullmatch(digits) or _GROUPED_BY_COMMAS.fullmatch(digits):
        return "."
    return "," if _DECIMAL_COMMA.fullmatch(digits) else None


def _parse(text: str, notation: Notation) -> float | date | None:
    if text.lower() in MISSING_WORDS:
        return None
    if len(text) > _LONGEST_NUMBER:
        raise BadValue("is too long for a number. Declare the column as a category if it is one")
    if text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if notation.date_format and not _PLAIN.fullmatch(text):
        with suppress(ValueError):
            return datetime.strptime(text, notation.date_format)
    with suppress(ValueError):
        if (number := _parse_number(_bare_digits(text), notation)) is not None:
            return number
    return _parse_date(text, notation)


def _parse_number(digits: str, notation: Notation) -> float | None:
    mark = notation.decimal or _decimal_mark(digits)
    if _EITHER_MARK.fullmatch(digits):
        mark = notation.decimal_mark()
        if mark is None and "," in digits:
            raise BadValue('is ambiguous: the comma may mark decimals or thousands. Set data.csv.decimal to "," or "."')
    if mark == "," and _DECIMAL_COMMA.fullmatch(digits):
        return float(digits.replace(".", "").replace(",", "."))
    if _PLAIN.fullmatch(digits) or (mark != "," and _GROUPED_BY_COMMAS.fullmatch(digits)):
        return float(digits.replace(",", ""))
    return None


def _parse_date(text: str, notation: Notation) -> datetime:
    if parts := _YEAR_LAST.fullmatch(text):
        first = int(parts[1])
        second = int(parts[3])
        day, month = (first, second) if _is_day_first(first, parts[2], second, notation) else (second, first)
        text = f"{parts[4]}-{month}-{day}{parts[5]}"
    for parts in filter(None, (pattern.fullmatch(text) for pattern in _NAMED_MONTHS)):
        text = f"{parts['year']}-{_MONTHS.index(parts['month'].lower()) + 1}-{parts['day']}{parts['clock']}"
    if parts := _YEAR_FIRST.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{parts[1]}-{parts[2]:0>2}-{parts[3]:0>2}{_iso_clock(parts[4])}")
    raise BadValue(
        "is not a number or a date. Fix it or leave it empty; declare the column as a category if it is one;"
        " or set data.csv.decimal or data.csv.date_format"
    )


def _is_day_first(first: int, separator: str, second: int, notation: Notation) -> bool:
    if separator == "." or first == second or max(first, second) > 12:
        return second <= 12
    orders = next((found.day_first for found in notation.evidence() if found.day_first), set())
    if len(orders) != 1:
        raise BadValue('is ambiguous: day or month may come first. Set data.csv.date_format, such as "%d/%m/%Y"')
    return True in orders


def _iso_clock(text: str) -> str:
    """`1:00:00 PM` or `08:00:00.000 +0700` in ISO 8601."""
    if not (clock := _CLOCK.fullmatch(text)):
        return text
    hour = int(clock["hour"])
    if clock["half"] and hour <= 12:
        hour = hour % 12 + (12 if clock["half"][0] in "Pp" else 0)
    return f"T{hour:02}{clock['rest']}{clock['offset'] or ''}"
