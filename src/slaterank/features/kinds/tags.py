"""A set of ids per row, whose embeddings are pooled."""

import re
from typing import Any

import polars as pl
import pyarrow as pa

from slaterank import limits
from slaterank.config import Feature
from slaterank.features.block import Ids, Values
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.category import ID_SCHEMA, Category
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature
from slaterank.features.vocabulary import UNSEEN
from slaterank.io.cast import id_lists
from slaterank.io.cells import to_ids
from slaterank.io.columns import Column
from slaterank.io.notation import Notation

_OTHER_MARKS = re.compile("[,;]")
_OTHER_FORMS = re.compile(r"\||^\s*(\[|\{|array\()")


class Tags(Category):
    nature: Nature = "set"

    def __init__(self, name: str, spec: Feature) -> None:
        super().__init__(name, spec)
        self.column = Column("tags", name, self._cast)

    def from_array(self, array: pa.Array) -> Values:
        return Ids.of_list_array(array, self.spec.max_length)

    def parse(self, value: Any, notation: Notation) -> Any:
        if isinstance(value, str) and self._is_joined_by_commas(value):
            value = _OTHER_MARKS.sub("|", value)
        ids = to_ids(value)
        return None if ids is None else ids[: self.spec.max_length]

    def from_cells(self, cells: list[Any]) -> Values:
        return Ids.of_lists(cells)

    @property
    def shape(self) -> InputShape:
        return InputShape("tags", "ids", self.spec.max_length, self.spec.dim, self.name, self.table_shape)

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["array", "null"], "items": ID_SCHEMA, "maxItems": limits.LIST_LENGTH, "description": "Tags."}

    def _cast(self, series: pl.Series, column: Column, notation: Notation) -> pl.Series:
        """All tags are kept, since a rule may name one beyond `max_length`.

        In a column that has no list of any other form, commas and semicolons separate them.
        """
        if series.dtype == pl.String and self.folding > 1 and not series.str.contains(_OTHER_FORMS.pattern).any():
            series = series.str.replace_all(_OTHER_MARKS.pattern, "|")
        return id_lists(series)

    def _is_joined_by_commas(self, text: str) -> bool:
        """A request has no column to go by, so a text that is a known tag stays whole."""
        if self.folding == 1 or _OTHER_FORMS.search(text) or not _OTHER_MARKS.search(text):
            return False
        return bool(self.vocabulary.rows_of(hash_ids([text.strip()]))[0] == UNSEEN)


def create(name: str, spec: Feature, item: Category) -> list[FeatureKind]:
    return [Tags(name, spec)]
