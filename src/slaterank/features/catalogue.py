"""The catalogue as the encoder uses it: coded once per view, gathered by id, and mapped from disk when it is large."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.features.block import Block, ColumnParser, Values, is_given
from slaterank.features.hashing import distinct_runs, hash_ids
from slaterank.features.kernels import find
from slaterank.features.kinds.protocol import FeatureKind
from slaterank.io.arrays import Arrays, Buffer, table_of, table_to_bytes
from slaterank.io.formats.raw import find_name
from slaterank.io.typed import vector_width

UNLISTED = -1  # the last row of every coded array, where everything is missing
_HASHES = "@hashes"
_ROWS = "@rows"


@dataclass(frozen=True)
class View:
    """One way to code a column, such as a number's quantiles, or a title's trigrams."""

    name: str
    parser: ColumnParser
    code: Callable[[Values], np.ndarray]

    @classmethod
    def of(cls, feature: FeatureKind) -> "View":
        return cls(f"coded:{feature.name}", feature, feature.code)


class Catalogue:
    """A table whose first column is the item id, and whose columns are named by `Column.key`."""

    def __init__(self, table: pa.Table | Buffer, arrays: Arrays | None = None) -> None:
        """A table as Parquet bytes is read a column at a time, and only if a column is asked for."""
        self._table = table
        self._arrays = dict(arrays or {})
        self._columns: dict[str, pa.Array] = {}
        self._key_of_name: dict[str, str] = {}
        schema = table.schema if isinstance(table, pa.Table) else pq.read_schema(pa.BufferReader(table))
        self.item_key: str = schema.names[0]
        self.keys: dict[str, None] = dict.fromkeys(schema.names[1:])

    def uncoded(self) -> "Catalogue":
        """The same items, for an encoder with other statistics."""
        return Catalogue(self._table)

    def to_bytes(self) -> Buffer:
        return table_to_bytes(self._table) if isinstance(self._table, pa.Table) else self._table

    def coded_arrays(self, views: list[View]) -> Arrays:
        coded = {view.name: self.coded(view) for view in views if view.parser.column.key in self.keys}
        return coded | dict(zip((_HASHES, _ROWS), self._index, strict=True))

    @property
    def hashes(self) -> np.ndarray:
        """Of its items' ids, sorted."""
        return self._index[0]

    def rows_of(self, hashes: np.ndarray) -> np.ndarray:
        sorted_hashes, rows = self._index
        return rows[find(sorted_hashes, hashes)]

    def coded(self, view: View) -> np.ndarray:
        if view.name not in self._arrays:
            column = self._read(view.parser.column.key)
            with_missing_row = pa.concat_arrays([column, pa.nulls(1, column.type)])
            self._arrays[view.name] = view.code(view.parser.from_array(with_missing_row))
        return self._arrays[view.name]

    def column(self, key: str) -> pa.Array:
        if key not in self._columns:
            self._columns[key] = self._read(key)
        return self._columns[key]

    def vector_widths(self) -> dict[str, int]:
        widths = {key: vector_width(pl.Series(self._read(key))) for key in self.keys if key.startswith("vector:")}
        return {key: width for key, width in widths.items() if width}

    def key_of(self, name: str) -> str | None:
        """The column of this name, whichever type it was read as, and however its header was spelled."""
        if name not in self._key_of_name:
            keys = {key.partition(":")[2]: key for key in reversed(self.keys) if not key.startswith("vector")}
            if not (found := find_name(name, list(keys))):
                return None
            self._key_of_name[name] = keys[found]
        return self._key_of_name[name]

    def take(self, key: str, rows: np.ndarray) -> pa.Array:
        return self.column(key).take(pa.array(rows, mask=rows == UNLISTED))

    def fill(self, series: pl.Series, rows: np.ndarray) -> pl.Series:
        """A log's column, with the catalogue's value wherever the log has none."""
        if series.name not in self.keys or not series.null_count():
            return series
        listed = pl.Series(series.name, self.take(series.name, rows))
        return listed if series.null_count() == len(series) else pl.select(pl.coalesce(series, listed)).to_series()

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted id hashes and their rows. Unlike a dict, they can be mapped from disk and shared."""
        if _HASHES in self._arrays:
            return self._arrays[_HASHES], self._arrays[_ROWS]
        hashes = hash_ids(self._read(self.item_key).to_pylist())
        order = hashes.argsort()
        return hashes[order], np.append(order, UNLISTED).astype(np.int32)

    def _read(self, key: str) -> pa.Array:
        table = self._table if isinstance(self._table, pa.Table) else table_of(self._table, [key])
        return table[key].combine_chunks()


class CodedRows:
    """A block's columns in any view. The block's own value wins, and the catalogue fills the rest."""

    def __init__(self, block: Block, item: FeatureKind, catalogue: Catalogue | None) -> None:
        self.block = block
        self.catalogue = catalogue
        self.lengths = block.lengths
        self.count = block.rows
        self.item_hashes = item.code(block.columns[item.column.key])
        self._coded = {View.of(item).name: self.item_hashes}
        self.catalogue_rows = self.find(self.item_hashes[:, 0])

    def find(self, hashes: np.ndarray) -> np.ndarray:
        return self.catalogue.rows_of(hashes) if self.catalogue else np.full(hashes.shape, UNLISTED)

    def compact(self, view: View) -> np.ndarray:
        """One row per row of the block, or a single row that holds for all."""
        if view.name not in self._coded:
            self._coded[view.name] = self._resolve(view)
        return self._coded[view.name]

    def __getitem__(self, view: View) -> np.ndarray:
        coded = self.compact(view)
        return coded if len(coded) == self.count else coded.repeat(self.count, axis=0)

    def runs(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """As `distinct_runs`."""
        coded = self.compact(view)
        return (coded, np.zeros(self.count, int)) if len(coded) == 1 else distinct_runs(coded)

    def _resolve(self, view: View) -> np.ndarray:
        key = view.parser.column.key
        given_column = self.block.columns.get(key)
        if self.catalogue is None or key not in self.catalogue.keys:
            return view.code(view.parser.from_cells([None]) if given_column is None else given_column)
        if given_column is not None and (given := is_given(given_column)).all():
            return view.code(given_column)
        listed = self.catalogue.coded(view).take(self.catalogue_rows, axis=0)
        if given_column is None or not given.any():
            return listed
        coded = view.code(given_column)
        if coded.ndim > 1:  # lists are as wide as their longest, which differs between the two
            width = max(coded.shape[1], listed.shape[1])
            coded, listed = (np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in (coded, listed))
        listed[given] = coded[given]
        return listed
