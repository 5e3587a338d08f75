"""Which columns a model reads from a log, a request or a catalogue."""

from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from slaterank.config import Config, Feature
from slaterank.features.block import Block, Ids, Values
from slaterank.features.catalogue import Catalogue, View
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import Number
from slaterank.io.columns import Column, merge_columns
from slaterank.io.notation import Notation
from slaterank.io.reading import Source
from slaterank.logs.catalogue import read_catalogue
from slaterank.logs.roles import rule_column, rule_values


class RuleColumn:
    """The parser of a column that a rule or a slice names. It need not be a feature."""

    def __init__(self, config: Config, name: str) -> None:
        self.column = rule_column(config, name)
        self._parsed: dict[tuple[type, Any], list[str] | None] = {}

    def from_array(self, array: pa.Array) -> Values:
        return Ids.of_list_array(array)

    def parse(self, value: Any, notation: Notation) -> Any:
        return self._values_of(value)

    def _values_of(self, value: Any) -> list[str] | None:
        """A request's items mostly repeat a few values, such as true and false."""
        if isinstance(value, list | dict):
            return rule_values(value, self.column)
        if (key := (type(value), value)) not in self._parsed:
            self._parsed[key] = rule_values(value, self.column)
        return self._parsed[key]

    def from_cells(self, cells: list[Any]) -> Values:
        return Ids.of_lists(cells)

    def values(self, block: Block, catalogue: Catalogue | None, catalogue_rows: np.ndarray) -> Ids:
        """Each row's own values, or else the catalogue's."""
        own = block.columns.get(self.column.key) or Ids.of_lists([None])
        assert isinstance(own, Ids)
        of_row = np.arange(block.rows) % len(own)
        own = Ids(own.values, own.codes[of_row], own.given[of_row])
        key = catalogue.key_of(self.column.name) if catalogue else None
        if catalogue is None or key is None or own.given.all():
            return own
        rows, item_of_row = np.unique(catalogue_rows, return_inverse=True)
        listed = list(map(self._values_of, catalogue.take(key, rows).to_pylist()))
        if not own.given.any():
            per_item = Ids.of_lists(listed)
            return Ids(per_item.values, per_item.codes[item_of_row], per_item.given[item_of_row])
        cells = zip(own.lists(), own.given, item_of_row, strict=True)
        return Ids.of_lists([cell if given else listed[item] for cell, given, item in cells])


def raw_number_view(name: str) -> View:
    """A price or a boost, which is used as it is."""
    return View(f"raw:{name}", Number(name, Feature(kind="number")), np.asarray)


def value_views(config: Config) -> dict[str, View]:
    roles = {"price": config.columns.price, "boost": config.columns.boost}
    return {role: raw_number_view(name) for role, name in roles.items() if name}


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
