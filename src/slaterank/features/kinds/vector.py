"""A pretrained embedding. It is centred and divided by one number, so its direction and relative length stay."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank.config import Feature
from slaterank.errors import BadValue
from slaterank.features.block import Values
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature, RowContext, SavedState, WarmStart
from slaterank.io.cast import convert_cells, refuse
from slaterank.io.cells import check_width, to_vector
from slaterank.io.columns import Column
from slaterank.io.notation import Notation
from slaterank.io.typed import vector_width

_VECTORS = pl.List(pl.Float32)
_SAMPLE_ROWS = 2_000
_CLIP = 10.0  # in units of the typical spread, so that one wild vector cannot swamp a batch


class Vector:
    nature: Nature = "vector"

    def __init__(self, name: str, spec: Feature) -> None:
        self.name = name
        self.spec = spec
        self.load(SavedState({"centre": [], "scale": 1.0}))

    def from_array(self, array: pa.Array) -> Values:
        given = array.is_valid().to_numpy(zero_copy_only=False)
        flat = array.flatten().to_numpy(zero_copy_only=False)
        matrix = np.full((len(array), len(flat) // max(1, given.sum())), np.nan, np.float32)
        matrix[given] = flat.reshape(given.sum(), matrix.shape[1])
        return matrix

    def parse(self, value: Any, notation: Notation) -> Any:
        if (numbers := to_vector(value, notation)) is not None:
            check_width(len(numbers), len(self.centre))
        return numbers

    def from_cells(self, cells: list[Any]) -> Values:
        missing = [np.nan] * len(self.centre)
        with np.errstate(over="ignore"):
            return np.array([cell if cell and missing else missing for cell in cells], np.float32)

    def observe(self, series: pl.Series, rows: RowContext) -> pl.DataFrame:
        return self.merge(pl.DataFrame({"priority": rows.priority, "vector": series}).drop_nulls())

    def merge(self, summaries: pl.DataFrame) -> pl.DataFrame:
        return summaries[np.argsort(summaries["priority"].to_numpy(), kind="stable")[:_SAMPLE_ROWS]]

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        if start and len(start.feature.centre):
            self.load(start.feature.save())
        elif len(summary):
            sample = np.array(self.from_array(summary["vector"].rechunk().to_arrow()), np.float64)
            sample = np.nan_to_num(sample, posinf=0, neginf=0)
            centre = np.median(sample, axis=0)
            spreads = np.sqrt(np.square(sample - centre).mean(axis=1))
            scale = float(np.median(spreads[spreads > 0])) if spreads.any() else 1.0
            self.load(SavedState({"centre": centre.tolist(), "scale": scale}))

    def code(self, values: Values) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        if values.shape[1] != len(self.centre):  # it was empty in training, or is empty here
            values = np.full((len(values), len(self.centre)), np.nan, np.float32)
        finite = np.isfinite(values)
        coded = np.empty((len(values), len(self.centre) + 1), np.float32)
        with np.errstate(over="ignore"):
            coded[:, :-1] = np.where(finite, (values - self.centre) / self.scale, 0).clip(-_CLIP, _CLIP)
        coded[:, -1] = ~finite.any(axis=1)
        return coded

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        return coded

    @property
    def shape(self) -> InputShape:
        return InputShape("vector", "dense", len(self.centre) + 1, len(self.centre) + 1)

    def save(self) -> SavedState:
        return SavedState({"centre": self.centre.tolist(), "scale": self.scale})

    def load(self, state: SavedState) -> None:
        self.centre = np.array(state.values["centre"], np.float32)
        self.scale = state.values["scale"]
        self.column = Column("vector", self.name, _cast, size=len(self.centre) or None)

    def json_schema(self) -> dict[str, Any]:
        length = {"minItems": len(self.centre), "maxItems": len(self.centre)} if len(self.centre) else {}
        return {"type": ["array", "null"], "items": {"type": "number"}, **length}


def _cast(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    if series.dtype == pl.Null or (isinstance(series.dtype, pl.List) and series.dtype.inner.is_numeric()):
        vectors = series.cast(_VECTORS)
        if (vectors.list.len() == 0).any():
            vectors = pl.select(pl.when(vectors.list.len() > 0).then(vectors)).to_series()
    else:
        vectors = convert_cells(series, lambda cell: to_vector(cell, notation), _VECTORS)
    lengths = vectors.list.len()
    for length in lengths.drop_nulls().unique(maintain_order=True):
        try:
            check_width(length, column.size or vector_width(vectors))
        except BadValue as error:
            refuse(lengths == length, error)
    return vectors


def create(name: str, spec: Feature, item: FeatureKind) -> list[FeatureKind]:
    return [Vector(name, spec)]
