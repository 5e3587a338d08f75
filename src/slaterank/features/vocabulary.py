"""The ids of one column: on how many pages training saw each, and its embedding row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank.config import Feature
from slaterank.features.hashing import hash_ids
from slaterank.features.kernels import find

MISSING = 0  # the embedding row of no id, and of padding
UNKNOWN = 1  # the row that rare and unseen ids share
RESERVED = 2
UNSEEN = -1  # from `rows_of`, for an id that training never saw. The network reads it as UNKNOWN
_EVICTION_MARGIN = 2.0  # a newcomer must be so much more frequent to take a row, or rows would change hands daily


@dataclass
class Vocabulary:
    table: pa.Table  # id, pages, row

    @classmethod
    def empty(cls) -> "Vocabulary":
        return cls(pa.schema({"id": pa.large_string(), "pages": pa.float64(), "row": pa.int32()}).empty_table())

    @cached_property
    def table_size(self) -> int:
        return int(self.table["row"].to_numpy().max(initial=UNKNOWN)) + 1

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted hashes, and their rows. The hash 0 is the first, and the index -1 finds UNSEEN."""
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
