"""Which columns a model reads from a log, a request or a catalogue."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from slaterank.config import Config, Feature
from slaterank.features.block import Block, Values
from slaterank.features.catalogue import Catalogue, View
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import Number
from slaterank.io.columns import Column, merge_columns
from slaterank.io.notation import Notation
from slaterank.io.reading import Source
from slaterank.logs.catalogue import read_catalogue
from slaterank.logs.roles import holds_ids, rule_column, rule_values

Cell = list[str] | None  # one row's values, as `rule_value` spells them
_LONGEST_REMEMBERED = 64  # characters
_REMEMBERED_ROWS = 50_000
_remembered_rule_values = lru_cache(maxsize=1 << 14, typed=True)(rule_values)


@dataclass
class Cells:
    """A rule's column. A row may hold several values, so they are kept as pairs of a row and an index into `values`."""

    values: list[str]
    rows: np.ndarray
    codes: np.ndarray
    count: int  # of the rows
    any_given: bool

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> "Cells":
        texts = [text for cell in cells if cell for text in cell]
        index = {text: code for code, text in enumerate(dict.fromkeys(texts))}
        codes = np.fromiter(map(index.__getitem__, texts), int, len(texts))
        rows = np.arange(len(cells))
        if len(texts) != len(cells) or not all(cells):
            rows = rows.repeat([len(cell) if cell else 0 for cell in cells])
        return cls(list(index), rows, codes, len(cells), any(cell is not None for cell in cells))


class RuleColumn:
    """The parser of a column that a rule names. It need not be a feature."""

    def __init__(self, config: Config, name: str) -> None:
        self.column = rule_column(config, name)
        self._is_single = self.column.size == 1
        self._is_id = holds_ids(config, name)
        self._remembered: tuple[Catalogue | None, dict[int, Cell]] = None, {}  # a catalogue, and its cells by row

    def from_array(self, array: pa.Array) -> Values:
        return self.from_cells(array.to_pylist())

    def parse(self, value: Any, notation: Notation | None = None) -> Cell:
        """An id has one spelling already. Other values mostly repeat, such as true and false."""
        if type(value) is int:
            return [repr(value)]
        if type(value) is float:
            return _remembered_rule_values(value, self._is_single, self._is_id)
        if isinstance(value, list | dict) or (isinstance(value, str) and len(value) > _LONGEST_REMEMBERED):
            return rule_values(value, self._is_single, self._is_id)
        return _remembered_rule_values(value, self._is_single, self._is_id)

    def from_cells(self, cells: list[Cell]) -> Values:
        return np.fromiter(cells, object, len(cells))

    def cells(self, block: Block, catalogue: Catalogue | None, catalogue_rows: np.ndarray) -> list[Cell]:
        """Each row's own values, or else the catalogue's."""
        given = block.columns.get(self.column.key)
        row_cells = given.tolist() if isinstance(given, np.ndarray) else [None]
        if len(row_cells) < block.rows:  # the context's value holds for all
            row_cells *= block.rows
        key = catalogue.key_of(self.column.name) if catalogue else None
        if catalogue is None or key is None or None not in row_cells:
            return row_cells
        listed = self._listed_cells(catalogue, key, catalogue_rows.tolist())
        return [fallback if cell is None else cell for cell, fallback in zip(row_cells, listed, strict=True)]

    def _listed_cells(self, catalogue: Catalogue, key: str, rows: list[int]) -> list[Cell]:
        remembered_of, remembered = self._remembered
        if remembered_of is not catalogue or len(remembered) > _REMEMBERED_ROWS:
            remembered = {}
            self._remembered = catalogue, remembered
        if new_rows := list(set(rows).difference(remembered)):
            values = catalogue.take(key, np.array(new_rows)).to_pylist()
            remembered.update(zip(new_rows, map(self.parse, values), strict=True))
        return [remembered[row] for row in rows]


@cache
def raw_number_view(name: str) -> View:
    """A price or a boost, which is used as it is."""
    return View(f"raw:{name}", Number(name, Feature(kind="number")), np.asarray)


def value_views(config: Config) -> dict[str, View]:
    """By column: the price, the other amounts and the boost."""
    return {name: raw_number_view(name) for name in (*config.money.values(), config.columns.boost) if name}


def feature_columns(features: FeatureSet) -> list[Column]:
    return merge_columns(feature.column for feature in features.declared.values())


def optional_where_listed(columns: Iterable[Column], catalogue: Catalogue | None) -> list[Column]:
    """A log may lack the columns that the catalogue has."""

    def is_listed(column: Column) -> bool:
        if catalogue is None:
            return False
        return column.key in catalogue.keys or (column.type == "rule" and catalogue.key_of(column.name) is not None)

    return [replace(column, optional=column.optional or is_listed(column)) for column in columns]


def open_catalogue(
    source: Source,
    config: Config,
    features: FeatureSet,
    required: Container[str] = (),
    sizes: dict[str, int] | None = None,
) -> Catalogue:
    """By column key: those that it must have, and the lengths that an earlier model fixes for vectors."""
    columns = [feature.column for feature in features.declared.values() if feature.nature != "history"]
    columns += [view.parser.column for view in value_views(config).values()]
    columns = [column for column in columns if column.name != config.columns.item]
    columns = [replace(column, optional=column.key not in required) for column in columns]
    columns = [replace(column, size=(sizes or {}).get(column.key, column.size)) for column in columns]
    return Catalogue(read_catalogue(source, config, columns).to_arrow())
