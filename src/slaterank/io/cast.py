"""Untyped columns to typed ones. Native types take a fast path; text is parsed once per distinct value."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from slaterank import limits
from slaterank.clock import DAY_SECONDS, FINE_UNIX_UNITS
from slaterank.errors import BadValue
from slaterank.io import cells
from slaterank.io.columns import Column
from slaterank.io.notation import CURRENCY_CODE, Notation, to_number
from slaterank.io.string_views import array_of

ID_LIST = pl.List(pl.String)
_NEEDS_RESPELLING = r"^\s|\s$|\.0+$|^$|^(True|TRUE|False|FALSE)$"
_SPELLED_NUMBER = r"^'[+-]?\d|^[+-]?[1-9]\d{0,2}([., \u00a0]\d{3})+([.,]\d+)?$|^[+-]?\d+,\d+$"
_NAMES_IDS = re.compile(r"(?i:(^|[ _-])(ids?|skus?|uuid|asin|ean|gtin))$|[a-z]I[dD]$")
_POINT_MAY_GROUP = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_COMPACT_DATE = r"^20\d{6}(\d\d){0,3}$"
_UNIX_UNITS = (*FINE_UNIX_UNITS, (1e7, 1))  # smaller numbers count days
_LAST_DAY = 100_000  # in the year 2243
_SERIAL_DAYS = 25_569  # from a spreadsheet's day 0 to 1970
_SERIAL_DATES = (36_526, 73_050)  # the years 2000 to 2099. As days since 1970, they would begin in 2070
_SHORT_YEAR_DATE = r"^[1-3]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])$"


class BadRow(Exception):
    def __init__(self, index: int, reason: object) -> None:
        self.index = index
        self.reason = reason


def raw_column(name: str, optional: bool = False) -> Column:
    return Column("raw", name, _as_it_is, optional)


def cell_column(name: str) -> Column:
    """A column that nobody has declared. It stays as it is, but that its numbers are read as a feature's would be."""
    return Column("raw", name, plain_cells, optional=True, may_be_number=True)


def id_column(name: str, optional: bool = False, filled: bool = False) -> Column:
    return Column("id", name, _ids, optional, filled)


def number_column(name: str, optional: bool = False) -> Column:
    return Column("number", name, _numbers, optional)


def label_column(name: str, is_graded: bool = False) -> Column:
    """A grade below the lowest that has a gain is allowed to be negative, as junk often is."""
    return Column("label", name, _grades if is_graded else _non_negative_numbers, filled=True)


def time_column(name: str, optional: bool = False, filled: bool = False) -> Column:
    """Days since 1970."""
    return Column("time", name, _times, optional, filled)


def refuse(wrong: pl.Series, reason: object) -> None:
    if wrong.any():
        raise BadRow(wrong.arg_true()[0], reason)


def convert_cells(series: pl.Series, convert: Callable[[Any], Any], dtype: Any) -> pl.Series:
    """Apply `convert` once to each distinct cell."""
    codes: dict[Any, int] = {}
    results: list[Any] = []
    index = []
    for row, cell in enumerate(series.to_list()):
        key = row if isinstance(cell, list | dict) else (cell,)
        if (code := codes.get(key)) is None:
            code = codes[key] = len(results)
            try:
                results.append(convert(cell))
            except BadValue as error:
                raise BadRow(row, error) from None
        index.append(code)
    return pl.Series(results, dtype=dtype).gather(index)


def id_lists(series: pl.Series) -> pl.Series:
    if series.dtype == pl.Null:
        return series.cast(ID_LIST)
    if isinstance(series.dtype, pl.List) and (series.dtype.inner.is_integer() or series.dtype == ID_LIST):
        flat = pl.Series(array_of(series).flatten())
        is_spelled = flat.dtype.is_integer() or not _needs_respelling(flat)
        if is_spelled and not flat.null_count() and (series.list.len() <= limits.LIST_LENGTH).all():
            return series.cast(ID_LIST)
    return convert_cells(series, cells.to_ids, ID_LIST)


def plain_cells(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    """Such as 1250 for `1,250`, if the column holds nothing but numbers."""
    if series.dtype != pl.String or names_ids(column.name) or not series.str.contains(_SPELLED_NUMBER).any():
        return series

    def plain(text: str | None) -> str | None:
        number = to_number(text, notation)
        is_plain = text is None or number != number or not re.search(_SPELLED_NUMBER, text)
        return text if is_plain else np.format_float_positional(number, trim="-")

    with suppress(BadRow):
        return convert_cells(series, plain, pl.String)
    return series


def names_ids(name: str) -> bool:
    return bool(_NAMES_IDS.search(name))


def _needs_respelling(ids: pl.Series) -> bool:
    """The rows of a page mostly repeat one id, which is searched once."""
    return ids.filter(ids.ne_missing(ids.shift())).str.contains(_NEEDS_RESPELLING).any()


def _as_it_is(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    return series


def _ids(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    if series.dtype.is_integer() or series.dtype == pl.Null:
        return series.cast(pl.String)
    if series.dtype == pl.String and not _needs_respelling(series):
        return series
    if series.dtype == pl.Float32:
        refuse(series.is_finite() & (series.abs() > 2**24), "is too large for a float32 id. Store it as an integer")
        series = series.cast(pl.String).cast(pl.Float64)
    return convert_cells(series, cells.to_id, pl.String)


def _numbers(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    dtype = series.dtype
    if dtype in (pl.Date, pl.Datetime):
        return series.dt.epoch("ms") / (1000 * DAY_SECONDS)
    if dtype == pl.Duration:
        return series.dt.total_milliseconds() / (1000 * DAY_SECONDS)
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        numbers = series.cast(pl.Float64)
    elif dtype == pl.String and _are_plain_numbers(series, notation):
        numbers = series.cast(pl.Float64, strict=False)
    else:
        numbers = convert_cells(series, lambda cell: to_number(cell, notation), pl.Float64)
        if dtype == pl.String:
            check_one_currency(series, column.name, notation)
    finite = numbers.is_finite()
    return numbers if finite.all() else pl.select(pl.when(finite).then(numbers)).to_series()


def check_one_currency(texts: pl.Series, name: str, notation: Notation) -> None:
    codes = texts.str.extract(CURRENCY_CODE.pattern, 0)
    if len(given := codes.drop_nulls()):
        first = notation.currencies.setdefault(name, given[0])
        refuse(codes != first, f"is in another currency than the {first} above it. Convert the column to one")


def _are_plain_numbers(texts: pl.Series, notation: Notation) -> bool:
    if not (texts.cast(pl.Float64, strict=False).is_not_null() | (texts == "")).all():
        return False
    return not texts.str.contains(_POINT_MAY_GROUP).any() or notation.decimal_mark() != ","


def _label_values(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    try:
        return _numbers(series, column, notation)
    except BadRow as bad:
        raise BadRow(bad.index, "is not a number. Write a label as 0 and 1, and grades as numbers") from None


def _grades(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    return _label_values(series, column, notation).clip(0)


def _non_negative_numbers(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    numbers = _label_values(series, column, notation)
    refuse(numbers < 0, "is negative. Use 0 or more")
    return numbers


def _times(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    """From dates, day numbers, a spreadsheet's serial dates, 20260131(235959), or Unix time in any usual unit."""
    if notation.date_format and (series.dtype.is_integer() or series.dtype == pl.String):
        numbers = convert_cells(series, lambda cell: _formatted_time(cell, notation), pl.Float64)
    else:
        numbers = _numbers(series, column, notation)
    is_serial = numbers.is_between(*_SERIAL_DATES)
    if is_serial.any() and not series.dtype.is_temporal():
        is_a_date = series.cast(pl.String).str.contains(r"[-/:]")
        numbers = numbers - _SERIAL_DAYS * (is_serial & ~is_a_date).cast(pl.Float64)
    days = numbers if (numbers.abs() < _LAST_DAY).all() else _large_numbers_as_days(numbers)
    refuse(
        days.abs() >= _LAST_DAY, "is not a time. Give a date, a day number or Unix time, or set data.csv.date_format"
    )
    return days


def _formatted_time(cell: Any, notation: Notation) -> float:
    """In the time column the format also applies to bare digits, such as 26010901."""
    assert notation.date_format
    try:
        return to_number(datetime.strptime(str(cell), notation.date_format), notation)
    except ValueError:
        return to_number(cell, notation)


def _large_numbers_as_days(numbers: pl.Series) -> pl.Series:
    numbers = numbers.fill_nan(None)
    digits = numbers.cast(pl.Int64, strict=False).cast(pl.String)
    compact = digits.str.pad_end(14, "0").str.to_datetime("%Y%m%d%H%M%S", strict=False).dt.epoch("s") / DAY_SECONDS
    is_compact = digits.str.contains(_COMPACT_DATE) & compact.is_not_null()
    reads_two_ways = digits.str.contains(_SHORT_YEAR_DATE) & ~is_compact
    if reads_two_ways.drop_nulls().all():  # as Unix time these would all lie in 1970 and 1971
        remedy = 'Set data.csv.date_format, such as "%y%m%d%H"'
        refuse(reads_two_ways, f"is ambiguous: it may have a year of two digits. {remedy}")
    size = pl.lit(numbers)
    days: Any = pl.when(is_compact).then(compact)
    for floor, per_second in _UNIX_UNITS:
        days = days.when(size >= floor).then(size / (per_second * DAY_SECONDS))
    return pl.select(days.otherwise(size)).to_series()
