"""Counts by hashed key: the label counts behind rates, and the document frequencies behind BM25."""

from dataclasses import dataclass

import numpy as np

from slaterank.features.kernels import find
from slaterank.io.arrays import Arrays


@dataclass
class CountTable:
    keys: np.ndarray  # sorted
    counts: np.ndarray  # [keys, n]

    @classmethod
    def empty(cls, columns: int) -> "CountTable":
        return cls(np.zeros(0, np.int64), np.zeros((0, columns), np.float32))

    @classmethod
    def summed(cls, keys: np.ndarray, counts: np.ndarray) -> "CountTable":
        """From keys in any order, with repeats."""
        if not len(keys):
            return cls.empty(counts.shape[1])
        order = keys.argsort(kind="stable")
        keys = keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        sums = np.add.reduceat(counts.take(order, axis=0), starts, dtype=np.float64)
        return cls(keys[starts], sums.astype(np.float32))

    def __add__(self, other: "CountTable") -> "CountTable":
        return CountTable.summed(np.append(self.keys, other.keys), np.vstack([self.counts, other.counts]))

    def __mul__(self, factor: float) -> "CountTable":
        return CountTable(self.keys, self.counts * np.float32(factor))

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        """[..., n]. A key that is absent has zeros."""
        if not len(self.keys):
            return np.zeros((*keys.shape, self.counts.shape[1]), np.float32)
        at = find(self.keys, keys)
        counts = self.counts.take(at, axis=0)
        counts[at < 0] = 0
        return counts

    def capped(self, size: int) -> "CountTable":
        """The `size` keys with the highest counts, which bounds the memory."""
        if len(self.keys) <= size:
            return self
        kept = np.sort(np.argsort(-self.counts.sum(axis=1), kind="stable")[:size])
        return CountTable(self.keys[kept], self.counts[kept])


CountTables = dict[str, CountTable]


def tables_to_arrays(tables: CountTables) -> Arrays:
    return {f"{part}/{name}": getattr(table, part) for name, table in tables.items() for part in ("keys", "counts")}


def tables_of_arrays(arrays: Arrays) -> CountTables:
    names = [name.removeprefix("keys/") for name in arrays if name.startswith("keys/")]
    return {name: CountTable(arrays[f"keys/{name}"], arrays[f"counts/{name}"]) for name in names}
