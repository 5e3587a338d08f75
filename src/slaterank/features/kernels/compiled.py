"""The kernels of `reference.py`, through `loops.c`, which takes contiguous arrays and writes into the last."""

from typing import Any

import numpy as np
from numpy import ascontiguousarray as contiguous

from slaterank.features.kernels import loops  # type: ignore[attr-defined]
from slaterank.features.kernels.reference import ReadFields


def find(sorted_hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    indexes = np.empty(wanted.shape, np.int64)
    loops.find(contiguous(sorted_hashes, np.int64), contiguous(wanted, np.int64), indexes)
    return indexes


def interpolate(values: np.ndarray, knots: np.ndarray, counts: np.ndarray) -> np.ndarray:
    results = np.empty(values.shape, np.float32)
    loops.interpolate(contiguous(values, np.float64), contiguous(knots, np.float64), counts, results)
    return results


def add_row_hashes(array: np.ndarray, columns: np.ndarray, multipliers: np.ndarray, hashes: np.ndarray) -> None:
    loops.add_row_hashes(contiguous(array), columns, multipliers, hashes)


def read_fields(items: list[dict[str, Any]], wanted: dict[str, int]) -> ReadFields:
    found = ReadFields(np.full((len(wanted), len(items)), np.nan), np.ones(len(wanted), bool), set())
    loops.read_fields(items, wanted, *found)
    return found


def to_float16(floats: np.ndarray) -> np.ndarray:
    halves = np.empty(floats.shape, np.float16)
    loops.to_float16(contiguous(floats, np.float32), halves)
    return halves


def page_ranks(numbers: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    ranks = np.empty(numbers.shape, np.float32)
    loops.page_ranks(contiguous(numbers, np.float32), contiguous(lengths, np.int64), weights.astype(np.float32), ranks)
    return ranks.T


def shared_share(hashes: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    shares = np.empty(len(hashes), np.float32)
    loops.shared_share(contiguous(hashes, np.int64), *_pages(lengths, weights), shares)
    return shares


def mean_cosine(vectors: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    cosines = np.empty(len(vectors), np.float32)
    loops.mean_cosine(contiguous(vectors, np.float32), *_pages(lengths, weights), cosines)
    return cosines


def history_overlap(
    hashes: np.ndarray, catalogue: np.ndarray, past_rows: np.ndarray, of_row: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    overlaps = np.empty((len(hashes), 2), np.float32)
    arrays = (contiguous(array, np.int64) for array in (hashes, catalogue, past_rows, of_row, lengths))
    loops.history_overlap(*arrays, overlaps)
    return overlaps


def history_cosines(
    vectors: np.ndarray, catalogue: np.ndarray, past_rows: np.ndarray, of_row: np.ndarray
) -> np.ndarray:
    cosines = np.empty((len(vectors), 3), np.float32)
    floats = contiguous(vectors, np.float32), contiguous(catalogue, np.float32)
    loops.history_cosines(*floats, contiguous(past_rows, np.int64), contiguous(of_row, np.int64), cosines)
    return cosines


def _pages(lengths: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return contiguous(lengths, np.int64), contiguous(weights, np.float64)
