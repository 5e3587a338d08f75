"""Choosing the best candidate for one slot."""

import numpy as np

TIE = 1e-6  # relative; closer values than this differ by rounding alone


def best(values: np.ndarray) -> np.ndarray:
    """[paths, n], with -inf for whoever is not allowed -> [paths]. Ties go to the first, which has the smaller id."""
    top = values.max(axis=1, keepdims=True)
    return (values >= top - TIE * np.abs(top)).argmax(axis=1)
