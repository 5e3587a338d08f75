"""A bounded sample of a source, with each column read as the kind that it seems to be."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from slaterank.config import Kind
from slaterank.errors import DataError, shown
from slaterank.io import values
from slaterank.io.files import Batch, IsHeader, fold, list_files, read_parts
from slaterank.io.values import BadValue, Style

_ROWS, _BYTES, _FILES, _LISTS = 200_000, 200 << 20, 20, 4_000
_TEXT_ROW_BYTES = 100
_NAMES_AN_ID = re.compile(
    r"(^|_)(id|ids|code|key|sku|type|category|cat|brand|country|region|city|zip|postcode|seller|shop|store|segment"
    r"|channel|device|platform|class|genre)$"
)


@dataclass
class Guess:
    """`values` has one per row: floats for a number, and otherwise text. `lists` samples a list column's cells."""

    name: str
    kind: Kind | None
    values: pl.Series
    lists: list[list[str]]
    dated: bool = False
    problem: str = ""


@dataclass
class Sample:
    columns: dict[str, Guess]
    raw: dict[str, pl.Series]
    whole: bool
    rows: int  # of the source; an estimate, unless the sample is whole

    def ids(self, name: str) -> pl.Series:
        return _each(self.raw[name], values.to_id, pl.String)


def words(name: str) -> str:
    return fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def read_sample(source: Path, is_header: IsHeader) -> Sample:
    files = list_files(source)
    chosen = files[:: -(-len(files) // _FILES)]
    batches: list[Batch] = []
    whole = len(chosen) == len(files)
    for path in chosen:
        rows = size = 0.0
        for batch in next(read_parts(path, None, is_header)):
            if rows * len(chosen) >= _ROWS or size * len(chosen) >= _BYTES:
                whole = whole and not batch.rows
                break
            batches += [batch] if batch.rows else []
            rows, size = rows + batch.rows, size + sum(series.estimated_size() for series in batch.columns.values())
    if not batches:
        raise DataError(f"{source} has no rows. Give a table with a header and at least one row.")
    names = dict.fromkeys(name for batch in batches for name in batch.columns)
    raw = {name: _stack(batches, name) for name in names}
    total = sum(batch.rows for batch in batches) if whole else sum(map(_rows_of, files))
    return Sample({name: _guess(name, series) for name, series in raw.items()}, raw, whole, total)


def _rows_of(path: Path) -> int:
    with suppress(ValueError):
        return pq.read_metadata(path).num_rows
    return path.stat().st_size // _TEXT_ROW_BYTES


def _stack(batches: list[Batch], name: str) -> pl.Series:
    parts = [batch.columns.get(name, pl.repeat(None, batch.rows, eager=True)).to_frame("cell") for batch in batches]
    series = pl.concat(parts, how="vertical_relaxed").to_series()
    series = series.cast(pl.String) if series.dtype in (pl.Categorical, pl.Enum) else series
    return series.replace("", None) if series.dtype == pl.String else series


def _each(series: pl.Series, convert: Callable[[Any], Any], dtype: Any) -> pl.Series:
    """Null where a value does not convert."""

    def tried(cell: Any) -> Any:
        with suppress(BadValue):
            return convert(cell)

    if series.dtype.is_nested():
        return pl.repeat(None, len(series), dtype=dtype, eager=True)
    cells = series.to_list()
    known = {cell: tried(cell) for cell in set(cells)}
    return pl.Series([known[cell] for cell in cells], dtype=dtype)


def _guess(name: str, series: pl.Series) -> Guess:
    dtype, given = series.dtype, series.drop_nulls()
    if not len(given):
        return Guess(name, "number", series.cast(pl.Float64) if not dtype.is_nested() else series.is_null(), [])
    if dtype == pl.String and given.str.contains(r'^\{\s*".*":').all():
        return Guess(name, None, series.is_null(), [], problem="it holds nested objects. Give their fields as columns")
    if isinstance(dtype, pl.List | pl.Array) or (dtype == pl.String and _holds_lists(given)):
        return _guess_list(name, series)
    if dtype in (pl.Date, pl.Datetime, pl.Duration):
        return Guess(name, "number", series.to_physical().cast(pl.Float64), [], dated=dtype != pl.Duration)
    if dtype.is_numeric() or dtype == pl.Boolean:
        guess = Guess(name, "number", series.cast(pl.Float64), [])
    elif dtype == pl.String:
        guess = _guess_text(name, series)
    else:
        return Guess(name, None, series.is_null(), [], problem=f"its type, {dtype.base_type()}, is no kind of feature")
    if guess.kind == "number":
        guess.values = guess.values.fill_nan(None)
        if _NAMES_AN_ID.search(words(name)) and (guess.values == guess.values.round()).all() and not guess.dated:
            return Guess(name, "category", _each(series, values.to_id, pl.String), [])
    return guess


def _guess_text(name: str, series: pl.Series) -> Guess:
    """A few bad cells do not make a column of numbers a category: training will name them."""
    given, style = series.drop_nulls(), Style()
    category = Guess(name, "category", _each(series, values.to_id, pl.String), [])
    if given.str.contains(r"^0\d+$").any():
        return category
    style.settle(given.filter(given.str.contains("[,/-]")).unique(maintain_order=True))
    lenient = Style(style.decimal, None, bool(style.day_first))
    numbers = _each(series, lambda cell: values.to_number(cell, lenient), pl.Float64)
    bad = series.filter(numbers.is_null() & ~series.str.contains(r"^[+-]?\d{1,3},\d{3}$"))
    good = len(given) - len(bad) - int(numbers.is_nan().sum())
    if len(bad) > max(2, 0.02 * len(given)) or good <= 2 * len(bad):
        return category
    guess = Guess(name, "number", numbers, [], dated=given.str.contains(r"^\d+[/.-]\d+[/.-]\d+").any())
    for cell in [*bad.head(1), *given.filter(given.str.contains("[,/-]")).head(100)]:
        try:
            values.to_number(cell, style)
        except BadValue as error:
            guess.values = numbers if len(bad) else numbers.fill_null(series.rank("dense").cast(pl.Float64))
            guess.problem = f"{shown(cell)} {error}"
            break
    return guess


def _holds_lists(texts: pl.Series) -> bool:
    bracketed = texts.str.contains(r"(?s)^(\[.*\]|\{[^:]*\})$")
    return bracketed.sum() > len(texts) / 2 or texts.str.contains(r"\S\|\S").sum() > len(texts) / 20


def _guess_list(name: str, series: pl.Series) -> Guess:
    at = np.random.default_rng(0).permutation(series.is_not_null().arg_true().to_numpy())[:_LISTS]
    series = series.arr.to_list() if isinstance(series.dtype, pl.Array) else series
    filled = series.list.len() > 0 if isinstance(series.dtype, pl.List) else series != "[]"
    digests = pl.select(pl.when(filled).then(series.hash().cast(pl.String))).to_series()
    cells = series.gather(at).to_list()
    with suppress(BadValue):
        found = [vector for cell in cells[:200] if (vector := values.to_vector(cell, Style()))]
        fractional = any(number % 1 > 0 for vector in found for number in vector)
        if found and (fractional or re.search("vec|emb", words(name))):
            return Guess(name, "vector", digests, [])
    try:
        return Guess(name, "tags", digests, [values.to_ids(cell) or [] for cell in cells])
    except BadValue:
        return Guess(name, None, digests, [], problem="it holds lists of neither ids nor numbers")
