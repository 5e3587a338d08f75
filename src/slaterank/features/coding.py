"""One column's values as numbers, and the statistics that this takes."""

from zlib import crc32

import numpy as np

from slaterank.config import Feature
from slaterank.features.block import Ids
from slaterank.features.vocabulary import Vocabulary

ENTRY, KEY = 0, 1
_KNOTS = 65
_HUGE = 1e150  # differences of numbers within this cannot overflow
_VECTOR_CLIP = 10.0


def fit_knots(sample: np.ndarray, spec: Feature) -> list[float]:
    """Quantiles; or, for an even scale, the range without its outliers."""
    if not len(sample):
        return []
    sample = sample.clip(-_HUGE, _HUGE)
    if spec.encoding == "linear" or spec.binning == "width":
        low, high = np.quantile(sample, [0.001, 0.999], method="nearest")
        return np.unique([low, high] if low < high else [sample.min(), sample.max()]).tolist()
    return np.unique(np.quantile(sample, np.linspace(0, 1, max(_KNOTS, spec.bins + 1)), method="nearest")).tolist()


def fit_vector(sample: np.ndarray) -> tuple[list[float], float]:
    """A centre and one scale for the whole vector, so that directions and relative lengths stay."""
    sample = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
    centre = np.median(sample, axis=0)
    spreads = np.sqrt(np.square(sample - centre).mean(axis=1))
    return centre.tolist(), float(np.median(spreads[spreads > 0])) if spreads.any() else 1.0


def code_number(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """[rows] from 0 to 1; NaN is missing."""
    if len(knots) < 2:
        return np.where(np.isnan(values), np.nan, 0.5).astype(np.float32)
    return np.interp(values, knots, np.arange(len(knots)) / (len(knots) - 1)).astype(np.float32)


def code_vector(values: np.ndarray, centre: np.ndarray, scale: float) -> np.ndarray:
    """[rows, width + 1]. The last column marks a missing vector."""
    finite = np.isfinite(values)
    coded = np.empty((len(values), len(centre) + 1), np.float32)
    with np.errstate(over="ignore"):
        coded[:, :-1] = np.where(finite, (values - centre) / scale, 0).clip(-_VECTOR_CLIP, _VECTOR_CLIP)
    coded[:, -1] = ~finite.any(axis=1)
    return coded


def code_ids(ids: Ids, vocabulary: Vocabulary | None) -> np.ndarray:
    """[rows, length, 2]: each id's `ENTRY` in the vocabulary, and a `KEY` that equates ids that it lacks too."""
    table = np.zeros((len(ids.values) + 1, 2), np.int32)
    if vocabulary:
        table[1:, ENTRY] = vocabulary.entries(ids.values)
    table[1:, KEY] = [crc32(text.encode()) >> 1 or 1 for text in ids.values]
    return table.take(ids.codes, axis=0)
