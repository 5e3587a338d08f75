"""The ids of one column: how often training saw each, its embedding row, and its label tallies."""

from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np
import polars as pl

from slaterank.config import Feature
from slaterank.features.block import Ids

MISSING, UNKNOWN, RESERVED = 0, 1, 2


@dataclass
class Vocabulary:
    """Arrays go by entry: `MISSING`, `UNKNOWN`, then one per id. A rare id has an entry, but shares `UNKNOWN`'s row."""

    ids: pl.Series
    pages: np.ndarray
    rows: np.ndarray
    tallies: np.ndarray  # [entries, 1 + labels]: impressions, then the positives of each label

    @classmethod
    def empty(cls, labels: int) -> "Vocabulary":
        pages, rows = np.zeros(RESERVED, np.int64), np.arange(RESERVED, dtype=np.int32)
        return cls(pl.Series("id", [], pl.String), pages, rows, np.zeros((RESERVED, 1 + labels), np.float32))

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> "Vocabulary":
        arrays = (frame[name].to_numpy(writable=True) for name in ("pages", "row", "tallies"))
        return cls(frame["id"].slice(RESERVED), *arrays)

    def to_frame(self) -> pl.DataFrame:
        ids = pl.concat([pl.Series([None] * RESERVED, dtype=pl.String), self.ids])
        return pl.DataFrame({"id": ids, "pages": self.pages, "row": self.rows, "tallies": self.tallies})

    @property
    def table_size(self) -> int:
        return int(self.rows.max()) + 1

    @cached_property
    def _entries(self) -> dict[str, int]:
        return {text: entry for entry, text in enumerate(self.ids.to_list(), RESERVED)}

    def entries(self, ids: list[str]) -> np.ndarray:
        return np.fromiter(map(self._entries.get, ids, repeat(UNKNOWN)), np.int32, len(ids))

    def grown(self, counts: pl.DataFrame, spec: Feature, again: bool) -> "Vocabulary":
        """Take in new counts. Ids that have a row keep it. With `again`, the counts cover pages already counted."""
        both = self.to_frame().slice(RESERVED).join(counts, on="id", how="full", coalesce=True)
        pages = (pl.max_horizontal if again else pl.sum_horizontal)("pages", "new")
        both = both.with_columns(pages.alias("pages"), pl.col("row").fill_null(UNKNOWN))
        both = both.sort(pl.col("row") == UNKNOWN, -pl.col("pages"), "id")
        both = both.head(max(spec.max_ids, self.table_size - RESERVED))
        rows = both["row"].to_numpy(writable=True)
        promoted = (rows == UNKNOWN) & (both["pages"].to_numpy() >= spec.min_count)
        rows[promoted] = self.table_size + np.arange(promoted.sum())
        tallies = np.zeros((RESERVED + len(both), self.tallies.shape[1]), np.float32)
        tallies[RESERVED:][both["tallies"].is_not_null().to_numpy()] = both["tallies"].drop_nulls().to_numpy()
        pages_seen = np.append(self.pages[:RESERVED], both["pages"].to_numpy())
        return Vocabulary(both["id"], pages_seen, np.append(self.rows[:RESERVED], rows), tallies)


class Counter:
    """Counts the pages that each id is on. Past twice its cap it forgets the rarest, which bounds its memory."""

    def __init__(self, cap: int) -> None:
        self._cap = max(2 * cap, 100_000)
        self._parts = [pl.DataFrame(schema={"id": pl.String, "new": pl.Int64})]

    def add(self, ids: Ids, page_of_row: np.ndarray) -> None:
        size = len(ids.values) + 1
        pairs = np.sort((page_of_row[:, None] * size + ids.codes)[ids.codes > 0])
        pages = np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % size, minlength=size)[1:]
        self._parts.append(pl.DataFrame({"id": pl.Series(ids.values, dtype=pl.String), "new": pages}))
        if sum(map(len, self._parts[1:])) > max(len(self._parts[0]), 100_000):
            self._parts = [self.counts()]

    def counts(self) -> pl.DataFrame:
        counts = pl.concat(self._parts).group_by("id").sum()
        return counts.sort(-pl.col("new"), "id").head(self._cap) if len(counts) > self._cap else counts
