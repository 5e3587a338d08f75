"""The kernels in NumPy. They define the results, and `loops.c` is tested against them."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from slaterank.logs.pages import page_of_rows, page_starts

SMALLEST_WEIGHT = 1e-3  # of a candidate as a point of comparison, so that a page's weights never sum to 0


def find(sorted_hashes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of each wanted hash, or -1."""
    if not len(sorted_hashes):
        return np.full(wanted.shape, -1)
    at = np.minimum(sorted_hashes.searchsorted(wanted), len(sorted_hashes) - 1)
    return np.where(sorted_hashes[at] == wanted, at, -1)


def interpolate(values: np.ndarray, knots: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[n, rows] -> float32 from 0 to 1, linearly between the first `counts` [n] of the ascending `knots` [n, ·].

    With fewer than two knots it is a half. NaN stays NaN.
    """
    results = np.where(np.isnan(values), np.nan, 0.5).astype(np.float32)
    for at in np.flatnonzero(counts > 1):
        results[at] = np.interp(values[at], knots[at, : counts[at]], np.linspace(0, 1, counts[at]))
    return results


def add_row_hashes(array: np.ndarray, columns: np.ndarray, multipliers: np.ndarray, hashes: np.ndarray) -> None:
    """Add a hash of some columns' bits to `hashes` [rows]. The array's elements have four bytes."""
    hashes += np.einsum("ij,j->i", array.take(columns, axis=1).view(np.int32), multipliers)


class ReadFields(NamedTuple):
    numbers: np.ndarray  # [wanted, items], with NaN for a value that is absent, null or not finite
    are_plain: np.ndarray  # [wanted]. Where some item has another kind of value, such as a text, `numbers` is void
    names: set[str]  # of all the items' fields


def read_fields(items: list[dict[str, Any]], wanted: dict[str, int]) -> ReadFields:
    """Numbers are most of a large request, so they are read in one pass. `wanted` counts their names from 0."""
    found = ReadFields(np.full((len(wanted), len(items)), np.nan), np.zeros(len(wanted), bool), set().union(*items))
    for name, at in wanted.items():
        given = [item.get(name) for item in items]
        if set(map(type, given)) <= {float, int, bool, type(None)}:
            with suppress(OverflowError):
                found.numbers[at] = np.array(given, np.float64)
                found.are_plain[at] = True
    found.numbers[np.isinf(found.numbers)] = np.nan
    return found


def to_float16(floats: np.ndarray) -> np.ndarray:
    return floats.astype(np.float16)


def page_ranks(numbers: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Float32 [n, rows] from 0 to 1 -> [rows, n]: the share of its page that each is above, less the share below.

    Missing gives 0. Of rank, z-score and distance from the mean, the rank moves least with the number of candidates.
    """
    known = ~np.isnan(numbers)
    starts = page_starts(lengths)
    sortable = np.where(known, numbers, np.float32(2)).view(np.int32)  # the bits of positive floats sort as they do
    keys = page_of_rows(lengths) << 32 | sortable
    order = (keys.argsort(axis=1) + np.arange(len(numbers))[:, None] * numbers.shape[1]).ravel()
    counted = weights * known
    running = np.append(0, counted.ravel()[order].cumsum())
    sorted_keys = keys.ravel()[order]
    opens_tie = np.append(True, sorted_keys[1:] != sorted_keys[:-1])
    opens_tie[:: numbers.shape[1]] = True
    bounds = running[np.append(np.flatnonzero(opens_tie), len(order))]
    twice_middle = np.empty(len(order))
    twice_middle[order] = (bounds[:-1] + bounds[1:])[opens_tie.cumsum() - 1]
    before_page = running[:-1].reshape(numbers.shape)[:, starts].repeat(lengths, axis=1)
    total = np.maximum(np.add.reduceat(counted, starts, axis=1), 1e-9).repeat(lengths, axis=1)
    return (((twice_middle.reshape(numbers.shape) - 2 * before_page) / total - 1) * known).T


def shared_share(hashes: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The root of the share of the other candidates that have a value of the row's, averaged over its values."""
    rows, at = hashes.nonzero()
    value = np.unique(page_of_rows(lengths)[rows] << 32 | _short(hashes[rows, at]), return_inverse=True)[1]
    others = np.bincount(value, weights[rows])[value] - weights[rows]
    mean = np.bincount(rows, others, len(hashes)) / np.maximum(np.bincount(rows, minlength=len(hashes)), 1)
    return np.sqrt(np.where(mean > 1e-9, mean, 0) / _others_weight(lengths, weights))


def mean_cosine(vectors: np.ndarray, lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each row's vector with the other candidates'. A vector's last column flags it as missing."""
    squared_norms = np.einsum("ij,ij->i", vectors, vectors)
    scales = ((1 - vectors[:, -1]) / np.sqrt(squared_norms + 1e-6)).astype(np.float32)
    shares = (scales * weights).astype(np.float32)
    totals = np.empty(len(vectors), np.float32)
    for start, length in zip(page_starts(lengths).tolist(), lengths.tolist(), strict=True):
        page = slice(start, start + length)
        totals[page] = vectors[page] @ (shares[page] @ vectors[page])
    with_others = scales * (totals - shares * squared_norms)
    return np.where(lengths.repeat(lengths) > 1, with_others / _others_weight(lengths, weights), 0)


def history_overlap(
    hashes: np.ndarray, catalogue: np.ndarray, past_rows: np.ndarray, of_row: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """[rows, 2]: the share of a row's ids that its history has, and the root of their mean frequency there.

    Row r's history is the `catalogue` rows `past_rows[of_row[r]]`, and has `lengths[r]` items. `of_row` ascends.
    """
    past = catalogue[past_rows]
    pool = np.sort((np.arange(len(past))[:, None, None] << 32 | _short(past))[past != 0])
    given = hashes != 0
    wanted = (of_row[:, None] << 32 | _short(hashes))[given]
    counts = np.zeros(hashes.shape, np.float32)
    counts[given] = pool.searchsorted(wanted, "right") - pool.searchsorted(wanted)
    size = np.maximum(given.sum(axis=1), 1)
    frequency = counts.sum(axis=1) / size / np.maximum(lengths, 1)
    return np.column_stack([(counts > 0).sum(axis=1) / size, np.sqrt(frequency)])


def history_cosines(
    vectors: np.ndarray, catalogue: np.ndarray, past_rows: np.ndarray, of_row: np.ndarray
) -> np.ndarray:
    """[rows, 3]: a row's mean and largest cosine with its history's vectors, and that with the newest."""
    cosines = np.zeros((len(vectors), past_rows.shape[1]), np.float32)
    squared_norms = np.ones(past_rows.shape, np.float32)
    known = catalogue[past_rows, -1] == 0
    bounds = np.searchsorted(of_row, np.arange(len(past_rows) + 1)).tolist()
    for at in np.flatnonzero(known.any(axis=1)).tolist():
        rows = slice(bounds[at], bounds[at + 1])
        past = catalogue[past_rows[at]]
        cosines[rows] = vectors[rows] @ past.T
        squared_norms[at] = np.einsum("ij,ij->i", past, past)
    known = known[of_row] & (vectors[:, -1:] == 0)
    own_squared_norms = np.einsum("ij,ij->i", vectors, vectors)[:, None]
    cosines *= known / np.sqrt(squared_norms[of_row] * own_squared_norms + 1e-6)
    best = np.where(known, cosines, -1).max(axis=1) * known.any(axis=1)
    return np.column_stack([cosines.sum(axis=1) / np.maximum(known.sum(axis=1), 1), best, cosines[:, 0]])


def _others_weight(lengths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.maximum(np.add.reduceat(weights, page_starts(lengths)).repeat(lengths) - weights, SMALLEST_WEIGHT)


def _short(hashes: np.ndarray) -> np.ndarray:
    """31 bits of each hash, which leaves room in an int64 for a page number."""
    return hashes >> 32
