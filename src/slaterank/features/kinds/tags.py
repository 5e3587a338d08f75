"""A set of ids per row, whose embeddings are pooled."""

from typing import Any

import polars as pl
import pyarrow as pa

from slaterank import limits
from slaterank.config import Feature
from slaterank.features.block import Ids, Values
from slaterank.features.kinds.category import ID_SCHEMA, Category
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature
from slaterank.io.cast import id_lists
from slaterank.io.cells import to_ids
from slaterank.io.columns import Column
from slaterank.io.notation import Notation


class Tags(Category):
    nature: Nature = "set"

    def __init__(self, name: str, spec: Feature) -> None:
        super().__init__(name, spec)
        self.column = Column("tags", name, _cast)

    def from_array(self, array: pa.Array) -> Values:
        return Ids.of_list_array(array, self.spec.max_length)

    def parse(self, value: Any, notation: Notation) -> Any:
        ids = to_ids(value)
        return None if ids is None else ids[: self.spec.max_length]

    def from_cells(self, cells: list[Any]) -> Values:
        return Ids.of_lists(cells)

    @property
    def shape(self) -> InputShape:
        return InputShape("tags", "ids", self.spec.max_length, self.spec.dim, self.name, self.table_shape)

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["array", "null"], "items": ID_SCHEMA, "maxItems": limits.LIST_LENGTH, "description": "Tags."}


def _cast(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    """All tags are kept, since a rule may name one beyond `max_length`."""
    return id_lists(series)


def create(name: str, spec: Feature, item: Category) -> list[FeatureKind]:
    return [Tags(name, spec)]
