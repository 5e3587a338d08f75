"""Typed columns as plain NumPy: the one form that the encoder takes, from a file or from a request."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from slaterank.errors import BadValue, DataError, shown
from slaterank.features.kernels import read_fields
from slaterank.io.cast import number_column
from slaterank.io.columns import Column
from slaterank.io.notation import Notation
from slaterank.io.string_views import array_of

Fields = dict[str, Any]


@dataclass
class Ids:
    """Ids, lists of ids or texts. `codes` [rows, length] counts from 1 into `values`; 0 is none."""

    values: list[str]
    codes: np.ndarray
    given: np.ndarray  # [rows]: not null, although a list may be empty

    def __len__(self) -> int:
        return len(self.codes)

    @classmethod
    def of_lists(cls, cells: Sequence[Sequence[str] | None]) -> "Ids":
        if all(cell and len(cell) == 1 for cell in cells):
            return cls.of_strings([cell[0] for cell in cells if cell])
        index: dict[str, int] = {}
        width = max(1, *(len(cell or ()) for cell in cells))
        coded = [[index.setdefault(text, len(index) + 1) for text in cell or ()] for cell in cells]
        codes = np.array([row + [0] * (width - len(row)) for row in coded], np.int32)
        return cls(list(index), codes, np.array([cell is not None for cell in cells]))

    @classmethod
    def of_strings(cls, cells: Sequence[str | None]) -> "Ids":
        index: dict[str, int] = {}
        codes = np.array([0 if text is None else index.setdefault(text, len(index) + 1) for text in cells], np.int32)
        return cls(list(index), codes[:, None], codes > 0)

    @classmethod
    def of_string_array(cls, strings: pa.Array) -> "Ids":
        coded = strings.dictionary_encode()
        codes = (coded.indices.fill_null(-1) if coded.null_count else coded.indices).to_numpy() + 1
        return cls(coded.dictionary.to_pylist(), codes[:, None], codes > 0)

    @classmethod
    def of_list_array(cls, lists: pa.Array, longest: int | None = None, from_end: bool = False) -> "Ids":
        flat = cls.of_string_array(lists.flatten())
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)[:, None]
        ends = lengths.cumsum()[:, None]
        steps = np.arange(np.clip(lengths.max(), 1, longest))
        at = ends - 1 - steps if from_end else ends - lengths + steps
        codes = np.append(flat.codes, np.int32(0))[np.where(steps < lengths, at, -1)]
        return cls(flat.values, codes, lists.is_valid().to_numpy(zero_copy_only=False))

    def lists(self) -> list[list[str]]:
        return [[self.values[code - 1] for code in row if code] for row in self.codes.tolist()]


Values = Ids | np.ndarray  # an array is [rows] for a number and [rows, width] for a vector, with NaN for missing


class ColumnParser(Protocol):
    """Turns one column of a file, or one field of a request, into `Values`."""

    @property
    def column(self) -> Column: ...

    def from_array(self, array: pa.Array) -> Values:
        """From the column as `column.cast` typed it."""

    def parse(self, value: Any, notation: Notation) -> Any:
        """One value of a request, or None. Raises `BadValue`."""

    def from_cells(self, cells: Any) -> Values:
        """From what `parse` returned for each row."""


@dataclass
class Block:
    """Whole pages, with columns by `Column.key`.

    A column that is left out is missing in every row. A column of one row holds for all rows, as a request's context.
    """

    lengths: np.ndarray
    columns: dict[str, Values]
    fields: set[str] = field(default_factory=set)  # of a request's items, whether used or not
    past_items: "Block | None" = None  # the histories' items, where the store has values for some of them

    @cached_property
    def rows(self) -> int:
        return int(self.lengths.sum())


def is_given(values: Values) -> np.ndarray:
    if isinstance(values, Ids):
        return values.given
    return ~np.isnan(values) if values.ndim == 1 else np.asarray(~np.isnan(values).all(axis=1))


def block_of_frame(frame: pl.DataFrame, lengths: np.ndarray, parsers: Iterable[ColumnParser]) -> Block:
    block = Block(lengths, {})
    for parser in parsers:
        series = frame.get_column(parser.column.key, default=None)
        if series is not None and series.null_count() < len(series):
            block.columns[parser.column.key] = parser.from_array(array_of(series))
    return block


class RequestReader:
    """Reads requests into blocks. It works out once where each field goes."""

    def __init__(self, parsers: Iterable[ColumnParser], notation: Notation) -> None:
        self._notation = notation
        self._parsers = [(parser, parser.column.name, parser.column.key) for parser in parsers]
        plain = (parser for parser in parsers if not getattr(parser, "holds_dates", False))  # a date may be a serial
        numbers = dict.fromkeys(parser.column.name for parser in plain if parser.column.type == "number")
        self._number_at = {name: at for at, name in enumerate(numbers)}
        self._number_at_key = {number_column(name).key: at for name, at in self._number_at.items()}

    def block(
        self,
        context: Fields,
        items: list[Fields],
        where: Callable[[int], str],
        more_parsers: Iterable[ColumnParser] = (),
        known: dict[str, Values] | None = None,
    ) -> Block:
        """An item's own value wins over the context's. `where` names a row in errors. `known` columns are not read."""
        numbers, are_plain, item_fields = read_fields(items, self._number_at)
        is_plain = are_plain.tolist()
        columns = known or {}
        more = [(parser, parser.column.name, parser.column.key) for parser in more_parsers]
        for parser, name, key in self._parsers + more:
            shared = context.get(name)
            if key in columns or (shared is None and name not in item_fields):
                continue
            at = self._number_at_key.get(key)
            if shared is None and at is not None and is_plain[at]:
                columns[key] = numbers[at]
                continue
            cells = [parse_field(shared, f"context.{name}", parser.parse, self._notation)]
            if name in item_fields:
                cells = self._item_cells(parser, items, cells[0], where)
            columns[key] = parser.from_cells(cells)
        return Block(np.array([len(items)]), columns, item_fields)

    def _item_cells(
        self, parser: ColumnParser, items: list[Fields], shared: Any, where: Callable[[int], str]
    ) -> list[Any]:
        name = parser.column.name
        cells: list[Any] = []
        for item in items:
            value = item.get(name)
            try:
                cells.append(shared if value is None else parser.parse(value, self._notation))
            except BadValue as error:
                raise DataError(f"{where(len(cells))}.{name}: {shown(value)} {error}.") from None
        return cells


def field_names(items: Iterable[Fields]) -> set[str]:
    """Items mostly have the same fields in the same order, and comparing tuples is faster than adding to a set."""
    names: set[str] = set()
    last: tuple[str, ...] = ()
    for item_names in map(tuple, items):
        if item_names != last:
            names.update(last := item_names)
    return names


def parse_field(value: Any, where: str, parse: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return parse(value, *arguments)
    except BadValue as error:
        raise DataError(f"{where}: {shown(value)} {error}.") from None
