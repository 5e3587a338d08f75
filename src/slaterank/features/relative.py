"""Numbers relative to the other items of their page."""

import numpy as np


def page_ranks(numbers: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[rows, n]: the share of its page that each float32 is above, less the share that it is below. Missing gives 0.

    Of rank, z-score and distance from the mean, this moved least when a request held more items than a logged page.
    """
    known, starts = ~np.isnan(numbers), lengths.cumsum() - lengths
    bits = (np.where(known, numbers, np.inf).astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
    sortable = np.where(bits < 0, -1 - (bits & 0x7FFFFFFF), bits)  # integers in the order of the floats
    first = starts.repeat(lengths)[:, None]
    column_start = np.arange(numbers.shape[1]) * len(numbers)
    keys = (((column_start + first) << 32) + sortable).T  # column after column, so that the searches stay in cache
    pool = np.sort(keys, axis=None)
    middle = (pool.searchsorted(keys) + pool.searchsorted(keys, "right")).T - 2 * (column_start + first)
    count = np.maximum(np.add.reduceat(known, starts, dtype=np.int64), 1).repeat(lengths, axis=0)
    return (middle / count - 1) * known
