"""Queries, titles and descriptions. Their words are embedded like tags. With `model`, a vector is a second feature."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank.config import Feature
from slaterank.features.block import Ids, Values
from slaterank.features.kinds.category import Category
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature, RowContext, SavedState, WarmStart
from slaterank.features.text.pretrained import TextModel
from slaterank.features.text.terms import terms_of
from slaterank.features.vocabulary import UNKNOWN
from slaterank.io.cast import convert_cells
from slaterank.io.cells import to_text
from slaterank.io.columns import Column
from slaterank.io.notation import Notation
from slaterank.logs.guess.sample import NAMES_A_QUERY, words

log = logging.getLogger(__name__)

VECTOR_SUFFIX = "@vector"


class TextColumn:
    """The parsing that both features of a text share."""

    def __init__(self, name: str) -> None:
        self.column = Column("text", name, _cast)

    def from_array(self, array: pa.Array) -> Values:
        return Ids.of_string_array(array)

    def parse(self, value: Any, notation: Notation) -> Any:
        return to_text(value)

    def from_cells(self, cells: list[Any]) -> Values:
        return Ids.of_strings(cells)

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["string", "null"], "description": "Text."}


class Words(TextColumn, Category):
    nature: Nature = "set"

    def __init__(self, name: str, spec: Feature) -> None:
        Category.__init__(self, name, spec)
        TextColumn.__init__(self, name)

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        """A new word is ordinary, so it is not reported as an unknown id."""
        rows = super().to_inputs(coded)
        return np.where(rows < 0, UNKNOWN, rows)

    @property
    def shape(self) -> InputShape:
        return replace(super().shape, form="tags", size=self.spec.max_length)

    def _counted_ids(self, values: Values) -> Ids:
        assert isinstance(values, Ids)
        terms = [list(dict.fromkeys(terms_of(text, self.folding)))[: self.spec.max_length] for text in values.values]
        per_text = Ids.of_lists([[], *terms])
        return Ids(per_text.values, per_text.codes[values.codes[:, 0]], values.given)


class TextVector(TextColumn):
    """A pretrained model's unit vector, scaled so that its components are of size 1."""

    nature: Nature = "vector"

    def __init__(self, name: str, spec: Feature) -> None:
        super().__init__(name)
        self.name = name + VECTOR_SUFFIX
        self.spec = spec
        self.model: TextModel
        self.prompt = ""  # that goes before each text

    def observe(self, series: pl.Series, rows: RowContext) -> pl.DataFrame:
        return pl.DataFrame()

    def merge(self, summaries: pl.DataFrame) -> pl.DataFrame:
        return summaries

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        assert self.spec.model
        is_same = start is not None and start.feature.spec.model == self.spec.model
        self.model = start.feature.model if start and is_same else TextModel.fetch(self.spec.model)
        recipe = self.model.recipe
        if recipe.is_assumed:
            log.warning(
                f"The earlier model embeds '{self.column.name}' with a pooling that may not be that of"
                f" {self.spec.model}, and its weights depend on it. To use the right one, train once without --from."
            )
        is_query = NAMES_A_QUERY.fullmatch(words(self.column.name))
        usual = recipe.query_prompt if is_query else recipe.document_prompt
        self.prompt = usual if self.spec.prompt is None else self.spec.prompt

    def code(self, values: Values) -> np.ndarray:
        assert isinstance(values, Ids)
        table = np.zeros((len(values.values) + 1, self.model.width + 1), np.float32)
        table[0, -1] = 1
        table[1:, :-1] = self.model.embed([self.prompt + text for text in values.values], self.column.name)
        return table[values.codes[:, 0]]

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        return coded

    @property
    def shape(self) -> InputShape:
        return InputShape("vector", "dense", self.model.width + 1, self.model.width + 1)

    def save(self) -> SavedState:
        return SavedState({"prompt": self.prompt}, dict(self.model.files))

    def load(self, state: SavedState) -> None:
        self.model = TextModel.shared(state.files)
        self.prompt = state.values["prompt"]


def _cast(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    return convert_cells(series, to_text, pl.String)


def create(name: str, spec: Feature, item: Category) -> list[FeatureKind]:
    return [Words(name, spec), TextVector(name, spec)] if spec.model else [Words(name, spec)]
