"""Item ids, oldest first. They share the item's embeddings, and are coded newest first."""

import re
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank import limits
from slaterank.config import Feature
from slaterank.features.block import Ids, Values
from slaterank.features.hashing import distinct_runs, hash_ids
from slaterank.features.kinds.category import ID_SCHEMA, Category, hashes_of
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature, RowContext, SavedState, WarmStart
from slaterank.features.vocabulary import UNSEEN
from slaterank.io.cast import id_lists
from slaterank.io.cells import split_joined, to_ids
from slaterank.io.columns import Column
from slaterank.io.notation import Notation

_SEPARATOR = re.compile(r"[,;^\x02\s]")  # those of `split_joined`
_SPARE_FACTOR = 2  # times the ids that are used, since some may turn out empty


class History:
    nature: Nature = "history"

    def __init__(self, name: str, spec: Feature, item: Category) -> None:
        self.name = name
        self.spec = spec
        self._item = item
        self.column = Column("history", name, _cast, size=spec.max_length)

    def from_array(self, array: pa.Array) -> Values:
        return Ids.of_list_array(array, self.spec.max_length, from_end=True)

    def parse(self, value: Any, notation: Notation) -> Any:
        ids = to_ids(value)
        return None if ids is None else ids[::-1][: self.spec.max_length]

    def from_cells(self, cells: list[Any]) -> Values:
        return Ids.of_lists(cells)

    def observe(self, series: pl.Series, rows: RowContext) -> pl.DataFrame:
        """Vocabularies count impressions only.

        Counting history entries too would leak clicks into the choice of ids.
        """
        return pl.DataFrame()

    def merge(self, summaries: pl.DataFrame) -> pl.DataFrame:
        return summaries

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        """It has no state of its own."""

    def code(self, values: Values) -> np.ndarray:
        assert isinstance(values, Ids)
        if _SEPARATOR.search("".join(values.values)):
            values = Ids.of_lists([self._split(cell[0]) if len(cell) == 1 else cell for cell in values.lists()])
        return hashes_of(values)

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        if len(coded) == 1:
            return self._item.to_inputs(coded)
        histories, of_row = distinct_runs(coded)
        return self._item.to_inputs(histories)[of_row]

    @property
    def shape(self) -> InputShape:
        item = self._item
        return InputShape("history", "ids", self.spec.max_length, 2 * item.spec.dim, item.name, item.table_shape)

    def save(self) -> SavedState:
        return SavedState()

    def load(self, state: SavedState) -> None:
        """It has no state of its own."""

    def json_schema(self) -> dict[str, Any]:
        description = "Item ids, oldest first."
        return {
            "type": ["array", "null"],
            "items": ID_SCHEMA,
            "maxItems": limits.LIST_LENGTH,
            "description": description,
        }

    def _split(self, entry: str) -> list[str]:
        """A lone entry such as `5 27 24` is a list, unless it is itself an item's id, as `SKU 12` may be."""
        for pieces in split_joined(entry):
            latest = pieces[::-1][: self.spec.max_length]
            is_known = self._item.vocabulary.rows_of(hash_ids([entry, *latest])) != UNSEEN
            are_numbered = all(any(map(str.isdigit, piece)) for piece in latest)
            if not is_known[0] and (are_numbered or is_known[1:].any()):
                return latest
        return [entry]


def _cast(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    if isinstance(series.dtype, pl.List) and column.size and (series.list.len() <= limits.LIST_LENGTH).all():
        series = series.list.drop_nulls().list.tail(_SPARE_FACTOR * column.size)  # before the costly cast to text
    lists = id_lists(series)
    return lists if (lists.list.len() <= column.size).all() else lists.list.tail(column.size or 0)


def create(name: str, spec: Feature, item: Category) -> list[FeatureKind]:
    return [History(name, spec, item)]
