"""Typed columns as plain NumPy: the one form that the encoder takes, from a file or from a request."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank.io.cast import vector_width
from slaterank.io.schema import Column


@dataclass
class Ids:
    """Ids or lists. `codes` [rows, length] counts from 1 into `values`; 0 is no id. Histories are newest first."""

    values: list[str]
    codes: np.ndarray
    given: np.ndarray  # [rows]: not null, although a list may be empty


@dataclass
class Block:
    """Whole pages. Columns go by `Column.key`; one that is left out is missing in every row. NaN is missing too."""

    lengths: np.ndarray
    ids: dict[str, Ids]
    floats: dict[str, np.ndarray]  # [rows] for a number, [rows, width] for a vector

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())


def from_frame(frame: pl.DataFrame, lengths: np.ndarray, columns: Sequence[Column]) -> Block:
    block = Block(lengths, {}, {})
    for column in columns:
        series = frame.get_column(column.key, default=None)
        if series is None or series.null_count() == len(series):
            continue
        series = series.rechunk()
        match column.type:
            case "id":
                values, codes = _factorize(series.to_arrow())
                block.ids[column.key] = Ids(values, codes[:, None], codes > 0)
            case "tags" | "history":
                block.ids[column.key] = _lists(series, column)
            case "number":
                block.floats[column.key] = series.to_numpy()
            case "vector":
                block.floats[column.key] = vectors(series)
    return block


def vectors(series: pl.Series) -> np.ndarray:
    matrix = np.full((len(series), vector_width(series)), np.nan, np.float32)
    if matrix.size:
        flat = series.rechunk().to_arrow().flatten().to_numpy(zero_copy_only=False)
        matrix[series.is_not_null().to_numpy()] = flat.reshape(-1, matrix.shape[1])
    return matrix


def _factorize(texts: pa.Array) -> tuple[list[str], np.ndarray]:
    coded = texts.dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.fill_null(-1).to_numpy() + 1


def _lists(series: pl.Series, column: Column) -> Ids:
    assert column.size
    values, flat = _factorize(series.to_arrow().flatten())
    lengths = series.list.len().fill_null(0).to_numpy().astype(np.int64)[:, None]
    ends = lengths.cumsum()[:, None]
    steps = np.arange(np.clip(lengths.max(), 1, column.size))
    at = ends - 1 - steps if column.type == "history" else ends - lengths + steps
    codes = np.append(flat, 0)[np.where(steps < lengths, at, -1)]
    return Ids(values, codes, series.is_not_null().to_numpy())
