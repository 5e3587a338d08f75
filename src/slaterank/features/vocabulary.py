"""The ids of one column: on how many pages training saw each, and its embedding row."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.config import Feature
from slaterank.features.hashing import hash_ids
from slaterank.features.kernels import find
from slaterank.io.arrays import Arrays, Buffer, arrays_of, arrays_to_bytes, table_of, table_to_bytes

MISSING = 0  # the embedding row of no id, and of padding
UNKNOWN = 1  # the row that rare and unseen ids share
RESERVED = 2
UNSEEN = -1  # from `rows_of`, for an id that training never saw. The network reads it as UNKNOWN
_EVICTION_MARGIN = 2.0  # a newcomer must be so much more frequent to take a row, or rows would change hands daily


class Vocabulary:
    """Scoring needs only the index, which can be mapped from disk. The ids themselves are read when asked for."""

    def __init__(self, table: pa.Table | Buffer, index: Arrays | None = None) -> None:
        self._table = table
        self._stored_index = index

    @cached_property
    def table(self) -> pa.Table:
        """With the columns id, pages and row."""
        return self._table if isinstance(self._table, pa.Table) else table_of(self._table)

    def to_files(self) -> dict[str, Buffer]:
        hashes, rows = self._index
        table = table_to_bytes(self._table) if isinstance(self._table, pa.Table) else self._table
        return {"ids.parquet": table, "index.safetensors": arrays_to_bytes({"hashes": hashes, "rows": rows})}

    @classmethod
    def of_files(cls, files: Mapping[str, Buffer]) -> "Vocabulary":
        pq.read_schema(pa.BufferReader(files["ids.parquet"]))  # a file of another kind is refused now, and not later
        index = files.get("index.safetensors")
        return cls(files["ids.parquet"], None if index is None else arrays_of(index))

    @classmethod
    def empty(cls) -> "Vocabulary":
        return cls(pa.schema({"id": pa.large_string(), "pages": pa.float64(), "row": pa.int32()}).empty_table())

    @cached_property
    def table_size(self) -> int:
        return int(self._index[1].max(initial=UNKNOWN)) + 1

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes, and their rows. The hash 0 is the first, and the index -1 finds UNSEEN."""
        if self._stored_index:
            return self._stored_index["hashes"], self._stored_index["rows"]
        hashes = np.append(0, hash_ids(self.table["id"].to_pylist()))
        rows = np.append(MISSING, self.table["row"].to_numpy())
        order = hashes.argsort()
        return hashes[order], np.append(rows[order], UNSEEN).astype(np.int32)

    def rows_of(self, hashes: np.ndarray) -> np.ndarray:
        sorted_hashes, rows = self._index
        return rows[find(sorted_hashes, hashes)]

    def hash_of_rows(self) -> np.ndarray:
        """[table_size]: whose embedding each row holds. It is 0 for the reserved rows."""
        hashes, rows = self._index
        owners = np.zeros(self.table_size, np.int64)
        owners[rows[:-1]] = hashes
        owners[:RESERVED] = 0
        return owners

    def pages_of_rows(self) -> np.ndarray:
        """[table_size]: on how many pages each embedding row's ids were."""
        return np.bincount(self.table["row"].to_numpy(), self.table["pages"].to_numpy(), self.table_size)

    def without(self, ids: list[str]) -> "Vocabulary":
        """The embedding table keeps its size, so the row of such an id stays, under a name that nothing has."""
        table = pl.DataFrame(self.table)
        is_erased = pl.col("id").is_in(ids)
        table = table.filter(~is_erased | (pl.col("row") >= RESERVED))
        nameless = pl.when(is_erased).then(pl.format("@erased-{}", "row")).otherwise("id")
        return Vocabulary(table.with_columns(id=nameless, pages=pl.col("pages") * ~is_erased).to_arrow())

    def updated(self, counts: pl.DataFrame, spec: Feature, decay: float, recounted: bool) -> "Vocabulary":
        """Take in new `counts`, of id and pages. With `recounted`, they cover pages that were counted before.

        An id keeps its row. Once there are `max_ids` ids, earlier counts fade by `decay`, and an id that has become
        rare gives its row to a newcomer.
        """
        known = pl.DataFrame(self.table).rename({"pages": "earlier"})
        both = known.join(counts, on="id", how="full", coalesce=True).with_columns(pl.col("row").fill_null(UNKNOWN))
        capacity = max(spec.max_ids, self.table_size - RESERVED)
        earlier = pl.col("earlier") * (decay if len(both) > capacity else 1)
        both = both.with_columns(pages=(pl.max_horizontal if recounted else pl.sum_horizontal)(earlier, "pages"))
        claim = pl.col("pages") * pl.when(pl.col("row") == UNKNOWN).then(1).otherwise(_EVICTION_MARGIN)
        both = both.sort(-claim, "id").head(capacity)
        rows = both["row"].to_numpy(writable=True)
        promoted = (rows == UNKNOWN) & (both["pages"].to_numpy() >= spec.min_count)
        free_rows = np.setdiff1d(np.arange(RESERVED, self.table_size + promoted.sum()), rows)
        rows[promoted] = free_rows[: promoted.sum()]
        return Vocabulary(both.select("id", pl.col("pages").cast(pl.Float64), row=pl.Series(rows)).to_arrow())
