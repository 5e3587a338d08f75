"""One id per row, with an embedding. Tags and texts share its vocabulary."""

import logging
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank.config import Feature
from slaterank.features.block import Ids, Values
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature, RowContext, SavedState, WarmStart
from slaterank.features.text.terms import FOLDING
from slaterank.features.vocabulary import Vocabulary
from slaterank.io.cast import id_column
from slaterank.io.cells import to_id
from slaterank.io.notation import Notation
from slaterank.io.string_views import array_of

log = logging.getLogger(__name__)

ID_SCHEMA = {"type": ["string", "integer"]}
_FEWEST_COUNTED = 100_000


class Category:
    nature: Nature = "id"
    folding = FOLDING  # the version by which texts and tags are split

    def __init__(self, name: str, spec: Feature) -> None:
        self.name = name
        self.spec = spec
        self.column = id_column(name)
        self.vocabulary = Vocabulary.empty()

    def from_array(self, array: pa.Array) -> Values:
        return Ids.of_string_array(array)

    def parse(self, value: Any, notation: Notation) -> Any:
        return to_id(value)

    def from_cells(self, cells: list[Any]) -> Values:
        return Ids.of_strings(cells)

    def observe(self, series: pl.Series, rows: RowContext) -> pl.DataFrame:
        """On how many pages each id is."""
        ids = self._counted_ids(self.from_array(array_of(series)))
        size = len(ids.values) + 1
        pairs = np.sort((rows.page[:, None] * size + ids.codes)[ids.codes > 0])
        pages = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % size, minlength=size)[1:]
        return pl.DataFrame({"id": pl.Series(ids.values, dtype=pl.String), "pages": pages}).filter(pl.col("pages") > 0)

    def merge(self, summaries: pl.DataFrame) -> pl.DataFrame:
        """Beyond twice `max_ids` the rarest ids are forgotten, which bounds the memory."""
        counts = summaries.group_by("id", maintain_order=True).sum()
        cap = max(2 * self.spec.max_ids, _FEWEST_COUNTED)
        return counts.sort(-pl.col("pages"), "id").head(cap) if len(counts) > cap else counts

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        if start:
            self.vocabulary = start.feature.vocabulary.updated(summary, self.spec, start.decay, start.recounted)
        else:
            self.vocabulary = Vocabulary.empty().updated(summary, self.spec, 1, False)
        if len(self.vocabulary.table) >= self.spec.max_ids:
            log.warning(f"'{self.name}' has reached its max_ids of {self.spec.max_ids:,}. Rarer ids count as unknown.")

    def code(self, values: Values) -> np.ndarray:
        return hashes_of(self._counted_ids(values))

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        return self.vocabulary.rows_of(coded)

    @property
    def table_shape(self) -> tuple[int, int]:
        return self.vocabulary.table_size, self.spec.dim

    @property
    def shape(self) -> InputShape:
        return InputShape("category", "ids", 1, self.spec.dim, self.name, self.table_shape)

    def save(self) -> SavedState:
        return SavedState(files=self.vocabulary.to_files())

    def load(self, state: SavedState) -> None:
        self.vocabulary = Vocabulary.of_files(state.files)

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["string", "number", "boolean", "null"], "description": "A category."}

    def _counted_ids(self, values: Values) -> Ids:
        """The ids that get embeddings. For a text, they are its words."""
        assert isinstance(values, Ids)
        return values


def hashes_of(ids: Ids) -> np.ndarray:
    hashes = np.zeros(len(ids.values) + 1, np.int64)
    hashes[1:] = hash_ids(ids.values)
    return hashes.take(ids.codes)


def create(name: str, spec: Feature, item: Category) -> list[FeatureKind]:
    return [item if name == item.name else Category(name, spec)]
