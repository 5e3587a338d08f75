"""Typed columns as plain NumPy: the one form that the encoder takes, from a file or from a request."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import starmap
from operator import itemgetter
from struct import Struct
from struct import error as StructError
from typing import Any, Protocol

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from slaterank.errors import BadValue, DataError, shown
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
    complete: set[str] = field(default_factory=set)  # keys of columns that are known to lack no value
    fields: set[str] = field(default_factory=set)  # of a request's items, whether used or not
    past_items: "Block | None" = None  # the histories' items, where the store has values for some of them

    @property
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


def block_of_request(
    context: Fields, items: Mapping[Any, Fields], parsers: Iterable[ColumnParser], notation: Notation
) -> Block:
    """`items` go by their place in the request, which errors name. An item's own value wins over the context's."""
    item_fields = field_names(items.values())
    block = Block(np.array([len(items)]), {}, fields=item_fields)
    parsers = list(parsers)
    number_names = [parser.column.name for parser in parsers if parser.column.type == "number"]
    numbers = plain_numbers(items.values(), [name for name in dict.fromkeys(number_names) if name in item_fields])
    are_complete = bool(numbers) and not np.isnan(list(numbers.values())).any()
    for parser in parsers:
        name = parser.column.name
        key = parser.column.key
        if parser.column.type == "number" and name in numbers:
            block.columns[key] = numbers[name]
            if are_complete:
                block.complete.add(key)
        elif key in block.columns:
            continue
        elif name in item_fields:
            block.columns[key] = _item_values(parser, context, items, notation)
        elif context.get(name) is not None:
            cell = parse_field(context[name], f"context.{name}", parser.parse, notation)
            block.columns[key] = parser.from_cells([cell])
    return block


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


def plain_numbers(items: Collection[Fields], names: list[str]) -> dict[str, np.ndarray]:
    """Numbers are most of a large request. If every item has them all, as JSON numbers, they are read in one pass.

    Otherwise the result is empty, and the caller reads them one by one.
    """
    if len(names) < 2:
        return {}
    try:
        packed = b"".join(starmap(Struct(f"{len(names)}d").pack, map(itemgetter(*names), items)))
    except (KeyError, StructError, OverflowError):
        return {}
    table = np.frombuffer(packed).reshape(len(items), -1).T.copy()
    table[np.isinf(table)] = np.nan
    return dict(zip(names, table, strict=True))


def _item_values(parser: ColumnParser, context: Fields, items: Mapping[Any, Fields], notation: Notation) -> Values:
    name = parser.column.name
    given = [item.get(name) for item in items.values()]
    if parser.column.type == "number" and set(map(type, given)) <= {float, int, bool}:
        try:
            return parser.from_cells(given)
        except OverflowError:
            pass
    shared = parse_field(context.get(name), f"context.{name}", parser.parse, notation)
    with suppress(BadValue):  # the pass below is only there to name the item
        return parser.from_cells([shared if value is None else parser.parse(value, notation) for value in given])
    cells = [
        shared if value is None else parse_field(value, f"{where}.{name}", parser.parse, notation)
        for where, value in zip(items, given, strict=True)
    ]
    return parser.from_cells(cells)
