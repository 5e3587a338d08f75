"""What every feature kind provides. docs/how-it-works/architecture.md shows how to add one."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
import polars as pl

from slaterank.config import Feature
from slaterank.features.block import ColumnParser, Values
from slaterank.io.arrays import Buffer

# What a feature's coded values are, which is all that derived inputs know of it:
# number: float32 [rows] from 0 to 1, or NaN.  id, set, history: hashes [rows, length].
# vector: float32 [rows, width + 1], whose last column flags a missing one.  other: nothing is derived from it.
Nature = Literal["number", "id", "set", "history", "vector", "other"]
InputArray = Literal["numbers", "ids", "dense"]


@dataclass(frozen=True)
class InputShape:
    """A feature fills `size` columns of one input array. The embedding called `form` makes `width` columns of them."""

    form: str
    array: InputArray
    size: int
    width: int
    table: str | None = None  # the feature whose embedding table it uses
    table_shape: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class RowContext:
    """Of the rows that are observed."""

    page: np.ndarray
    priority: np.ndarray  # random, but fixed per row. A sample is the rows with the lowest


@dataclass(frozen=True)
class WarmStart:
    """The same feature in the model that training continues from."""

    feature: Any
    decay: float  # what its statistics still count for
    recounted: bool  # some of the new pages are among those that it has counted
    is_decided: bool = True  # that model has decided how to use the feature, and that stands


@dataclass
class SavedState:
    values: dict[str, Any] = field(default_factory=dict)  # JSON
    files: dict[str, Buffer] = field(default_factory=dict)  # by the ending of their names


class FeatureKind(ColumnParser, Protocol):
    """One feature. Statistics are observed per shard and merged, so they do not depend on the number of workers."""

    name: str
    spec: Feature
    nature: Nature

    def observe(self, series: pl.Series, rows: RowContext) -> pl.DataFrame:
        """A summary of some training rows, of bounded size."""

    def merge(self, summaries: pl.DataFrame) -> pl.DataFrame:
        """Several summaries, concatenated, as one."""

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        """Set the feature's state from the summary of all training rows."""

    def code(self, values: Values) -> np.ndarray:
        """Values as their `nature` describes. The catalogue is stored in this form."""

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        """[rows, up to `shape.size`] for the network. NaN, row 0 or a last column of 1 marks a missing value."""

    @property
    def shape(self) -> InputShape: ...

    def save(self) -> SavedState: ...

    def load(self, state: SavedState) -> None: ...

    def json_schema(self) -> dict[str, Any]:
        """Of its field in a request."""
