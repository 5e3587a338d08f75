"""Numbers relative to the other items of their page."""

import os
import numpy as np


def relative(numbers: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[rows, n]: each number's quantile, less the mean of its page. A missing one gives 0."""
    starts, known = lengths.cumsum() - lengths, ~np.isnan(numbers)
    values = np.where(known, numbers, 0).astype(np.float64)
    count = np.maximum(np.add.reduceat(known, starts, dtype=np.int64), 1)
    mean = np.add.reduceat(values, starts) / count
    centred = (values - mean.repeat(lengths, axis=0)) * known
    form = os.environ.get("REL", "centred")
    if form == "z":
        return centred / (np.sqrt(np.add.reduceat(centred**2, starts) / count).repeat(lengths, axis=0) + 1e-3)
    if form == "rank":
        out = np.zeros_like(values)
        for s, n in zip(starts, lengths):
            v = numbers[s : s + n]
            out[s : s + n] = ((v[:, None] > v[None]).sum(1) - (v[:, None] < v[None]).sum(1)) / n
        return out
    return centred
