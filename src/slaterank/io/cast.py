"""Untyped batches to typed frames. Native types take a fast path; text goes through `values`, once per value."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from slaterank import limits
from slaterank.config import Csv
from slaterank.errors import DataError, nearest, shown
from slaterank.io import values
from slaterank.io.files import Batch, Source, describe, fold, read_parts
from slaterank.io.schema import Column, merge
from slaterank.io.values import DAY_SECONDS, BadValue, Style

_NEEDS_RESPELLING = r"^\s|\s$|\.0+$|^$|^(True|TRUE|False|FALSE)$"
_DECIMAL_POINT = r"^[+-]?(\d*\.(\d{1,2}|\d{4,})|0\.\d+)$"
_IDS, _VECTOR = pl.List(pl.String), pl.List(pl.Float32)


class _BadRow(Exception):
    def __init__(self, index: int, reason: object) -> None:
        self.index, self.reason = index, reason


def read_typed(
    source: Source, columns: Sequence[Column], csv: Csv, present: set[str] | None = None
) -> Iterator[pl.DataFrame]:
    """Frames with one column per `Column.key`. An absent optional column is null, and stays out of `present`."""
    columns = merge(list(columns))
    keys = {fold(column.name) for column in [column for column in columns if not column.optional][:2]}
    rows = 0
    for part in read_parts(source, {fold(column.name) for column in columns}, lambda names: keys <= names):
        style = Style(csv.decimal, csv.date_format)
        names: dict[str, None] = {}
        for batch in part:
            if not batch.rows:
                continue
            names |= dict.fromkeys(batch.names)
            _require([c for c in columns if c.filled or not batch.sparse], batch.names, batch.origin)
            frame = cast_batch(batch, columns, style)
            columns = [_with_width(column, frame) for column in columns]
            rows += batch.rows
            yield frame
        if names:
            _require(columns, list(names), batch.origin)
        if present is not None:
            present |= {column.key for column in columns if find_name(column.name, list(names))}
    if not rows:
        raise DataError(f"{describe(source)} has no rows. Give a table with a header and at least one row.")


def find_name(name: str, names: Sequence[str]) -> str | None:
    """The source's spelling of a column: the exact one, or the only one that differs in case or spacing."""
    if name in names:
        return name
    alike = [other for other in names if fold(other) == fold(name)]
    return alike[0] if len(alike) == 1 else None


def cast_batch(batch: Batch, columns: Sequence[Column], style: Style) -> pl.DataFrame:
    raw = {column: _gather(batch, column.name) for column in columns}
    texts = [s for column, s in raw.items() if column.type in ("number", "time", "label") and s.dtype == pl.String]
    style.points = style.points or any(series.str.contains(_DECIMAL_POINT).any() for series in texts)
    for series in texts:
        style.settle(series.filter(series.str.contains(r",|^\s*\d\d?[/-]\d\d?[/-]")).unique(maintain_order=True))
    typed = []
    for column, series in raw.items():
        try:
            typed.append(_cast(series, column, style).alias(column.key))
            if column.filled:
                _refuse(typed[-1].is_null(), "is missing, and this column needs a value in every row. Fill it in")
        except _BadRow as bad:
            (cell,) = series.slice(bad.index, 1).to_list()
            value = "the value" if cell in (None, "") else shown(cell)
            raise DataError(f"{batch.where(bad.index)}, column '{column.name}': {value} {bad.reason}.") from None
    return pl.DataFrame(typed)


def _gather(batch: Batch, name: str) -> pl.Series:
    if found := find_name(name, list(batch.columns)):
        series = batch.columns[found]
        return series.cast(pl.String) if series.dtype in (pl.Categorical, pl.Enum) else series
    return pl.repeat(None, batch.rows, eager=True)


def _require(columns: Sequence[Column], names: Sequence[str], origin: str) -> None:
    for column in columns:
        if not column.optional and not find_name(column.name, names):
            raise DataError(f"{origin} has no column '{column.name}'. {nearest(column.name, names)}")


def _with_width(column: Column, frame: pl.DataFrame) -> Column:
    """The first vector seen fixes the length of the rest."""
    if column.type != "vector" or column.size:
        return column
    return replace(column, size=vector_width(frame[column.key]) or None)


def vector_width(vectors: pl.Series) -> int:
    lengths = vectors.list.len().drop_nulls()
    return lengths[0] if len(lengths) else 0


def _refuse(wrong: pl.Series, reason: object) -> None:
    if wrong.any():
        raise _BadRow(wrong.arg_true()[0], reason)


def _convert(series: pl.Series, convert: Callable[[Any], Any], dtype: Any) -> pl.Series:
    cells = series.to_list()
    codes: dict[Any, int] = {}
    results: list[Any] = []
    index = []
    for row, cell in enumerate(cells):
        key = row if isinstance(cell, list | dict) else (cell,)
        if (code := codes.get(key)) is None:
            code = codes[key] = len(results)
            try:
                results.append(convert(cell))
            except BadValue as error:
                raise _BadRow(row, error) from None
        index.append(code)
    return pl.Series(results, dtype=dtype).gather(index)


def _cast(series: pl.Series, column: Column, style: Style) -> pl.Series:
    if isinstance(series.dtype, pl.Array):
        series = series.arr.to_list()
    match column.type:
        case "raw":
            return series
        case "id":
            return _ids(series)
        case "number":
            return _numbers(series, style)
        case "time":
            return _days(_numbers(series, style))
        case "label":
            numbers = _numbers(series, style)
            _refuse(numbers < 0, "is negative. Use 0 or more")
            return numbers
        case "tags":
            return _lists(series).list.head(column.size or limits.LIST_LENGTH)
        case "history":
            return _lists(series).list.tail(column.size or limits.LIST_LENGTH)
        case "vector":
            return _vectors(series, column.size, style)


def _ids(series: pl.Series) -> pl.Series:
    if series.dtype.is_integer() or series.dtype == pl.Null:
        return series.cast(pl.String)
    if series.dtype == pl.String and not series.str.contains(_NEEDS_RESPELLING).any():
        return series
    if series.dtype == pl.Float32:
        _refuse(series.is_finite() & (series.abs() > 2**24), "is too large for a float32 id. Store it as an integer")
        series = series.cast(pl.String).cast(pl.Float64)
    return _convert(series, values.to_id, pl.String)


def _numbers(series: pl.Series, style: Style) -> pl.Series:
    dtype = series.dtype
    if dtype in (pl.Date, pl.Datetime):
        numbers = series.dt.epoch("ms") / (1000 * DAY_SECONDS)
    elif dtype == pl.Duration:
        numbers = series.dt.total_milliseconds() / (1000 * DAY_SECONDS)
    elif dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        numbers = series.cast(pl.Float64)
    else:
        plain = series.cast(pl.Float64, strict=False) if dtype == pl.String and style.decimal != "," else None
        if plain is not None and (plain.is_not_null() | (series == "")).all():
            numbers = plain
        else:
            numbers = _convert(series, lambda cell: values.to_number(cell, style), pl.Float64)
    return pl.select(pl.when(numbers.is_finite()).then(numbers)).to_series()


def _days(numbers: pl.Series) -> pl.Series:
    """Days since 1970, from day numbers, 20260131(235959), or Unix time in seconds, milli-, micro- or nanoseconds."""
    size = pl.lit(numbers)
    digits = size.cast(pl.Int64, strict=False).cast(pl.String)
    compact = digits.str.pad_end(14, "0").str.to_datetime("%Y%m%d%H%M%S", strict=False).dt.epoch("s") / DAY_SECONDS
    days = pl.when(digits.str.contains(r"^20\d{6}(\d\d){0,3}$") & compact.is_not_null()).then(compact)
    for floor, per_second in ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3), (1e7, 1)):
        days = days.when(size >= floor).then(size / (per_second * DAY_SECONDS))  # type: ignore[assignment]
    result = pl.select(days.otherwise(size)).to_series()
    _refuse(result.abs() >= 1e5, "is not a time. Give a date, a day number or Unix time")
    return result


def _lists(series: pl.Series) -> pl.Series:
    if series.dtype == pl.Null:
        return series.cast(_IDS)
    if isinstance(series.dtype, pl.List) and (series.dtype.inner.is_integer() or series.dtype == _IDS):
        lists = series.cast(_IDS)
        flat = pl.Series(lists.rechunk().to_arrow().flatten())
        short = (lists.list.len() <= limits.LIST_LENGTH).all()
        if short and not flat.null_count() and not flat.str.contains(_NEEDS_RESPELLING).any():
            return lists
    return _convert(series, values.to_ids, _IDS)


def _vectors(series: pl.Series, width: int | None, style: Style) -> pl.Series:
    if series.dtype == pl.Null or (isinstance(series.dtype, pl.List) and series.dtype.inner.is_numeric()):
        vectors = series.cast(_VECTOR)
        vectors = pl.select(pl.when(vectors.list.len() > 0).then(vectors)).to_series()
    else:
        vectors = _convert(series, lambda cell: values.to_vector(cell, style), _VECTOR)
    lengths = vectors.list.len()
    for length in lengths.drop_nulls().unique(maintain_order=True):
        try:
            values.check_width(length, width or vector_width(vectors))
        except BadValue as error:
            _refuse(lengths == length, error)
    return vectors
