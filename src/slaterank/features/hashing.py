"""Ids as 63-bit hashes, which is how they are compared, counted and looked up. 0 stands for no id."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh64_intdigest

_ODD_MULTIPLIER = 0x5851F42D4C957F2D  # of Knuth's 64-bit linear congruential generator


def hash_ids(ids: Sequence[str]) -> np.ndarray:
    """XXH64 is a fixed specification, so stored hashes stay valid under every version of its library."""
    hashes = np.fromiter(map(xxh64_intdigest, map(str.encode, ids)), np.uint64, len(ids))
    return (hashes >> 1).view(np.int64) | 1


def combine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The hash of a pair. It is 0 where `first` is."""
    return np.where(first != 0, (first * _ODD_MULTIPLIER + 2 * second) & (2**63 - 1) | 1, 0)


def distinct_runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a page mostly share one history or query. This gives each run's values, and each row's run."""
    changes = np.ones(len(rows), bool)
    changes[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    return rows[changes], changes.cumsum() - 1
