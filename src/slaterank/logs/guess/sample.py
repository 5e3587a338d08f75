"""A bounded sample of a source, with each column read as the kind that it seems to be."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from slaterank.config import Kind
from slaterank.errors import BadValue, DataError, shown
from slaterank.io import cells
from slaterank.io.discovery import format_of
from slaterank.io.formats.parquet import row_group_sizes
from slaterank.io.formats.raw import IsHeader, RawBatch, fold
from slaterank.io.notation import CURRENCY_CODE, Evidence, Notation, to_number
from slaterank.io.reading import Source, describe, is_stored, read_raw, reading, whole_files
from slaterank.io.storage import Place, size_and_time
from slaterank.io.typed import observe_notation

_ROWS = 200_000
_BYTES = 200 << 20
_FILES = 20
_SAMPLED_LISTS = 4_000
_TEXT_ROW_BYTES = 100  # a guess, for the number of rows in a text file
_NAMES_AN_ID = re.compile(
    r"(^|_)(id|ids|code|key|sku|type|category|cat|brand|country|region|city|zip|postcode|seller|shop|store|segment"
    r"|channel|device|platform|class|genre)$"
)
_NAMES_A_TEXT = re.compile(
    r"(^|_)(title|description|desc|overview|summary|text|snippet|headline|body)$|^(item_|product_)?name$"
)
_FEW_VALUES = 30
_NAMES_TAGS = re.compile(r"(^|_)(tags?|labels|categories|genres|badges|colou?rs|sizes|materials|attributes)$")
NAMES_A_QUERY = re.compile(
    r"((user|search|raw)_)?(query|q|keywords?)(_(text|string|str))?|search_(term|text|phrase|string)s?"
)
_UNSPACED_WORDS = r"[\p{Thai}\p{Han}\p{Hiragana}\p{Katakana}\p{Lao}\p{Khmer}\p{Myanmar}]"


@dataclass
class Guess:
    """`values` has one per row: floats for a number, and otherwise text. `lists` samples a list column's cells."""

    name: str
    kind: Kind | None
    values: pl.Series
    lists: list[list[str]] = field(default_factory=list)
    dated: bool = False
    problem: str = ""


@dataclass
class Sample:
    columns: dict[str, Guess]
    raw: dict[str, pl.Series]
    whole: bool
    rows: int  # of the source; an estimate, unless the sample is whole
    partition_keys: set[str]

    def ids(self, name: str) -> pl.Series:
        return _each(self.raw[name], cells.to_id, pl.String)


def words(name: str) -> str:
    return fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def read_sample(source: Source, is_header: IsHeader) -> Sample:
    files = whole_files(source)
    chosen = files[:: -(-len(files) // _FILES)]
    batches: list[RawBatch] = []
    whole = len(chosen) == len(files)
    for file in chosen:
        rows = size = 0.0
        for batch in read_raw(file, lambda name: True, is_header):
            if rows * len(chosen) >= _ROWS or size * len(chosen) >= _BYTES:
                whole = False
                break
            batches.append(batch)
            rows = rows + batch.rows
            size = size + sum(series.estimated_size() for series in batch.columns.values())
    if not batches:
        raise DataError(f"{describe(source)} has no rows. Give a table with a header and at least one row.")
    raw = {}
    columns = {}
    for name in dict.fromkeys(name for batch in batches for name in batch.columns):
        with reading(f"{describe(source)}, column '{name}',"):
            raw[name] = _stack(batches, name)
            columns[name] = _guess(name, raw[name])
    if whole:
        total = sum(batch.rows for batch in batches)
    else:
        total = estimated_rows([file.source for file in files]) if is_stored(source) else len(source)
    return Sample(columns, raw, whole, total, {key for file in chosen for key in file.partitions})


def sampled_cells(series: pl.Series) -> list[Any]:
    given = series.is_not_null().arg_true().to_numpy()
    return series.gather(np.random.default_rng(0).permutation(given)[:_SAMPLED_LISTS]).to_list()


def estimated_rows(files: list[Place]) -> int:
    """From some of the files, by their share of the bytes."""
    sizes = [size_and_time(file)[0] for file in files]
    step = -(-len(files) // _FILES)
    return sum(map(_rows_of, files[::step])) * sum(sizes) // max(sum(sizes[::step]), 1)


def _rows_of(file: Place) -> int:
    with reading(str(file)):
        return sum(row_group_sizes(file)) if format_of(file) == "parquet" else size_and_time(file)[0] // _TEXT_ROW_BYTES


def _stack(batches: list[RawBatch], name: str) -> pl.Series:
    parts = [batch.columns.get(name, pl.repeat(None, batch.rows, eager=True)).to_frame("cell") for batch in batches]
    series = pl.concat(parts, how="vertical_relaxed").to_series()
    return series.replace("", None) if series.dtype == pl.String else series


def _each(series: pl.Series, convert: Callable[[Any], Any], dtype: Any) -> pl.Series:
    """Null where a value does not convert."""

    def tried(cell: Any) -> Any:
        with suppress(BadValue):
            return convert(cell)

    if series.dtype.is_nested():
        return pl.repeat(None, len(series), dtype=dtype, eager=True)
    values = series.to_list()
    known = {cell: tried(cell) for cell in set(values)}
    return pl.Series([known[cell] for cell in values], dtype=dtype)


def _guess(name: str, series: pl.Series) -> Guess:
    dtype = series.dtype
    if series.null_count() == len(series):
        return Guess(name, "number", pl.repeat(None, len(series), dtype=pl.Float64, eager=True))
    if isinstance(dtype, pl.List | pl.Array):
        return _guess_list(name, series)
    if dtype in (pl.Date, pl.Datetime, pl.Duration):
        return Guess(name, "number", series.to_physical().cast(pl.Float64), dated=dtype != pl.Duration)
    if dtype.is_numeric() or dtype == pl.Boolean:
        guess = Guess(name, "number", series.cast(pl.Float64))
    elif dtype == pl.String:
        guess = _guess_strings(name, series)
    else:
        return Guess(name, None, series.is_null(), problem=f"its type, {dtype.base_type()}, is no kind of feature")
    if guess.kind == "number":
        guess.values = guess.values.fill_nan(None)
        if _NAMES_AN_ID.search(words(name)) and (guess.values == guess.values.round()).all() and not guess.dated:
            return Guess(name, "category", _each(series, cells.to_id, pl.String))
    return guess


def _guess_strings(name: str, series: pl.Series) -> Guess:
    given = series.drop_nulls()
    if given.str.contains(r'^\{\s*".*":').all() and not given.str.contains(r'"values"\s*:').all():
        return Guess(name, None, series.is_null(), problem="it holds nested objects. Give their fields as columns")
    bracketed = given.str.contains(r"(?s)^((array|tensor)\()?(\[.*\]|\{[^:]*\}$|\{.*\"values\")")
    is_bracketed = bracketed.sum() > len(given) / 2
    is_piped = given.str.contains(r"\S\|\S").sum() > len(given) / 20 and not _NAMES_A_TEXT.search(words(name))
    if is_bracketed or is_piped:
        return _guess_list(name, series)
    if number := _guess_number(name, series):
        return number
    if _are_tags_with_commas(name, given):
        return _guess_list(name, series.str.replace_all("[,;]", "|"))
    return Guess(name, "text" if _is_text(name, given) else "category", _each(series, cells.to_id, pl.String))


def _are_tags_with_commas(name: str, given: pl.Series) -> bool:
    """By its name, or if lists of several lengths combine a few words in many ways. `Paris, France` does not."""
    lists = given.unique().str.replace_all(r"\s*[,;]\s*", "|").str.split("|")
    lengths = lists.list.len()
    if (lengths > 1).sum() <= len(lists) / 20 or _NAMES_A_TEXT.search(words(name)):
        return False
    tags = lists.explode().unique()
    are_words = tags.str.contains(r"\p{L}").all() and lengths.n_unique() > 1
    return bool(_NAMES_TAGS.search(words(name))) or (are_words and len(tags) <= 0.7 * len(lists))


def _is_text(name: str, given: pl.Series) -> bool:
    """By its name, if it holds words and not codes. Otherwise if its values are long, and seldom the same."""
    distinct = given.unique()
    unspaced = distinct.str.count_matches(_UNSPACED_WORDS)
    if words(name) == "body" and len(distinct) <= min(_FEW_VALUES, len(given) / 3):  # a car's or a camera's
        return False
    if _NAMES_A_TEXT.search(words(name)) or NAMES_A_QUERY.fullmatch(words(name)):
        has_words = distinct.str.contains(r"\p{L}{2}\s|\s\p{L}{2}|^\p{L}+$") | (unspaced > 0)
        return has_words.sum() > len(distinct) / 2
    is_long = (distinct.str.count_matches(r"\s") >= 3) | (unspaced >= 10)
    return is_long.sum() > len(distinct) / 2 and len(distinct) > min(100, len(given) / 2)


def _guess_number(name: str, series: pl.Series) -> Guess | None:
    """A few bad cells do not make a column of numbers a category: training will name them."""
    given = series.drop_nulls()
    evidence = Evidence()
    if given.str.contains(r"^0\d+$").any():
        return None
    observe_notation(given, evidence)
    lenient = Evidence(evidence.decimal_marks or {"."}, {True in evidence.day_first})
    numbers = _each(series, lambda cell: to_number(cell, Notation(evidence=lambda: [lenient])), pl.Float64)
    bad = series.filter(numbers.is_null())
    good = int(numbers.is_finite().sum())
    if len(bad) > max(2, 0.02 * len(given)) or good <= 2 * len(bad):
        return None
    guess = Guess(name, "number", numbers, dated=given.str.contains(r"^\d+[/.-]\d+[/.-]\d+").any())
    if len(codes := given.str.extract(CURRENCY_CODE.pattern, 0).drop_nulls().unique().sort()) > 1:
        raise DataError(f"The column '{name}' mixes the currencies {', '.join(codes)}. Convert it to one.")
    for cell in [*bad.head(1), *given.filter(given.str.contains("[,/-]")).head(100)]:
        try:
            to_number(cell, Notation(evidence=lambda: [evidence]))
        except BadValue as error:
            guess.problem = f"{shown(cell)} {error}"
            break
    return guess


def _guess_list(name: str, series: pl.Series) -> Guess:
    series = series.arr.to_list() if isinstance(series.dtype, pl.Array) else series
    filled = series.list.len() > 0 if isinstance(series.dtype, pl.List) else series != "[]"
    digests = pl.select(pl.when(filled).then(series.hash().cast(pl.String))).to_series()
    values = sampled_cells(series)
    with suppress(BadValue):
        found = [vector for cell in values[:200] if (vector := cells.to_vector(cell, Notation()))]
        is_fractional = any(number % 1 > 0 for vector in found for number in vector)
        if found and (is_fractional or re.search("vec|emb", words(name))):
            return Guess(name, "vector", digests)
    try:
        return Guess(name, "tags", digests, [cells.to_ids(cell) or [] for cell in values])
    except BadValue as error:
        problem = f"a value {error}" if "cut" in str(error) else "it holds lists of neither ids nor numbers"
        return Guess(name, None, digests, problem=problem)
