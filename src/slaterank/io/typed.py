"""A source as frames of typed columns, named by `Column.key`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import polars as pl

from slaterank.config import Csv
from slaterank.errors import DataError, nearest, shown
from slaterank.io.cast import BadRow, refuse
from slaterank.io.columns import Column, merge_columns
from slaterank.io.formats.raw import RawBatch, find_name, fold
from slaterank.io.notation import Evidence, Notation
from slaterank.io.reading import TABLE_ERRORS, Source, Split, describe, read_raw, whole_files

_NUMERIC_TYPES = ("number", "time", "label")
_PLAIN_DECIMAL = r"^[+-]?(\d*\.(\d{1,2}|\d{4,})|0\.\d+)$"


class TypedReader:
    """Reads the splits of one source. A column that is absent, and may be, is null."""

    def __init__(self, source: Source, columns: Iterable[Column], csv: Csv) -> None:
        self.source = source
        self.columns = merge_columns(columns)
        self._csv = csv
        self.names: dict[str, None] = {}  # of all the columns in the splits read so far, in order
        self._wanted = {fold(column.name) for column in self.columns}
        self._wanted |= {fold(column.stand_in.name) for column in self.columns if column.stand_in}
        required = [column for column in self.columns if not column.optional]
        self._header_names = {fold(column.name) for column in required[:2]}
        self._evidence: dict[str, Evidence] = {}
        self._shows_a_point = False
        self._currencies: dict[str, str] = {}

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for split in self._files:
            yield from self.read(split)
        check_source(describe(self.source), self.columns, list(self.names))

    def read(self, split: Split) -> Iterator[pl.DataFrame]:
        evidence = partial(self._evidence_for, split)
        notation = Notation(self._csv.decimal, self._csv.date_format, evidence, self._currencies)
        self._shows_a_point = False
        for batch in self._raw(split):
            self._shows_a_point = self._shows_a_point or any(map(_has_plain_decimal, self._numeric(batch)))
            _add_stand_ins(batch, self.columns)
            self.names |= dict.fromkeys(batch.names)
            _require([c for c in self.columns if c.filled or not batch.sparse], batch.names, batch.origin)
            frame = cast_batch(batch, self.columns, notation)
            self.columns = [_with_width(column, frame) for column in self.columns]
            yield frame

    def has(self, column: Column) -> bool:
        return find_name(column.name, list(self.names)) is not None

    @cached_property
    def _files(self) -> list[Split]:
        return whole_files(self.source)

    def _raw(self, split: Split) -> Iterator[RawBatch]:
        return read_raw(split, lambda name: fold(name) in self._wanted, lambda names: self._header_names <= names)

    def _numeric(self, batch: RawBatch) -> Iterator[pl.Series]:
        return (_series_of(batch, column.name) for column in self.columns if column.type in _NUMERIC_TYPES)

    def _evidence_for(self, split: Split) -> Iterator[Evidence]:
        """What the split's own file shows of its notation and, only if that does not settle it, all the files."""
        if self._shows_a_point:  # points win, so most files need no second reading
            yield Evidence({"."})
        yield self._file_evidence(split)
        yield self._source_evidence

    @cached_property
    def _source_evidence(self) -> Evidence:
        found = [self._file_evidence(split) for split in self._files]
        return Evidence(set().union(*(e.decimal_marks for e in found)), set().union(*(e.day_first for e in found)))

    def _file_evidence(self, split: Split) -> Evidence:
        origin = describe(split.source)
        if origin not in self._evidence:
            evidence, undeclared = Evidence(), Evidence()
            for batch in self._raw(Split(split.source)):
                for series in self._numeric(batch):
                    observe_notation(series, evidence)
                for column in (column for column in self.columns if column.may_be_number):
                    observe_notation(_series_of(batch, column.name), undeclared)
            evidence.decimal_marks = evidence.decimal_marks or undeclared.decimal_marks
            self._evidence[origin] = evidence
        return self._evidence[origin]


def observe_notation(series: pl.Series, evidence: Evidence) -> None:
    if series.dtype == pl.String:
        is_plain = series.str.contains(_PLAIN_DECIMAL)
        others = series.filter(~is_plain & series.str.contains(r"\d[.,/-]\d")).str.head(24).unique()
        evidence.observe([*series.filter(is_plain).head(1), *others])


def check_source(origin: str, columns: Sequence[Column], names: Sequence[str]) -> None:
    """`names` are those of all the source's files. One JSON file may lack a column, but not all of them."""
    if not names:
        raise DataError(f"{origin} has no rows. Give a table with a header and at least one row.")
    _require(columns, names, origin)


def cast_batch(batch: RawBatch, columns: Sequence[Column], notation: Notation) -> pl.DataFrame:
    typed = []
    for column in columns:
        series = _series_of(batch, column.name)
        try:
            typed.append(column.cast(series, column, notation).alias(column.key))
            if column.filled:
                refuse(typed[-1].is_null(), "is missing, and this column needs a value in every row. Fill it in")
        except BadRow as bad:
            (cell,) = series.slice(bad.index, 1).to_list()
            value = "the value" if cell in (None, "") else shown(cell)
            raise DataError(f"{batch.cell(bad.index, column.name)}: {value} {bad.reason}.") from None
        except TABLE_ERRORS as error:
            raise DataError(
                f"{batch.origin}, column '{column.name}': {series.dtype} cannot be read as {column.type}: {error}"
            ) from None
    return pl.DataFrame(typed)


def vector_width(vectors: pl.Series) -> int:
    lengths = vectors.list.len().drop_nulls()
    return lengths[0] if len(lengths) else 0


def _add_stand_ins(batch: RawBatch, columns: Sequence[Column]) -> None:
    for column in columns:
        if not column.stand_in or any(find_name(name, batch.names) for name in (column.name, column.stand_in.unless)):
            continue
        if found := find_name(column.stand_in.name, batch.names):
            batch.columns[column.name] = batch.columns[found]
            batch.names = [*batch.names, column.name]


def _has_plain_decimal(series: pl.Series) -> bool:
    return series.dtype == pl.String and series.str.contains(_PLAIN_DECIMAL).any()


def _series_of(batch: RawBatch, name: str) -> pl.Series:
    found = find_name(name, list(batch.columns))
    if found is None:
        return pl.repeat(None, batch.rows, eager=True)
    series = batch.columns[found]
    return series.arr.to_list() if isinstance(series.dtype, pl.Array) else series


def _require(columns: Sequence[Column], names: Sequence[str], origin: str) -> None:
    for column in columns:
        if not column.optional and not find_name(column.name, names):
            raise DataError(f"{origin} has no column '{column.name}'. {nearest(column.name, names)}")


def _with_width(column: Column, frame: pl.DataFrame) -> Column:
    """The first vector seen fixes the length of the rest."""
    if column.type != "vector" or column.size:
        return column
    return replace(column, size=vector_width(frame[column.key]) or None)
