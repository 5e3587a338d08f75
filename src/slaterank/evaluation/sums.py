"""Metrics summed per slice and per bucket of users, which is all that resampling needs. Memory stays bounded."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from slaterank.corrections.resampling import BUCKETS, resampling
from slaterank.evaluation.metrics import weight_below
from slaterank.io.external_sort import KEY, ExternalSort

ALL = 0
NO_SLICE = -1
_RUN_BYTES = 8 << 20
_MANY_TIES = 5  # rows per distinct score


class Where(NamedTuple):
    """Of each row or page: its bucket, and its slice, counted from 1."""

    bucket: np.ndarray
    slice: np.ndarray


class Ratio:
    """One sum over another."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((BUCKETS, 2)))

    def add(self, where: Where, numerators: np.ndarray, denominators: np.ndarray, whole: bool = True) -> None:
        """Where a numerator is NaN, nothing is counted. Without `whole`, only the slices are."""
        counted = ~np.isnan(numerators)
        for at in ([ALL] if whole else []) + np.unique(where.slice[where.slice > ALL]).tolist():
            chosen = counted & (where.slice == at) if at else counted
            for column, values in enumerate((numerators, denominators)):
                self._sums[at][:, column] += np.bincount(where.bucket[chosen], values[chosen], BUCKETS)

    def draws(self) -> dict[int, np.ndarray]:
        """Per slice: the value, then its `DRAWS` resampled values. All metrics share the draws, so they pair up."""
        totals = {at: resampling() @ sums for at, sums in self._sums.items()}
        return {at: total[:, 0] / np.where(total[:, 1] > 0, total[:, 1], np.nan) for at, total in totals.items()}


class PooledAuc:
    """Exact, by an external sort. It is resampled through each row's share of the pairs that it wins (DeLong)."""

    def __init__(self) -> None:
        self._sorted = ExternalSort(_RUN_BYTES)
        self._tied: list[pl.DataFrame] = []  # the sort holds all rows of one score at once, so those are summed first
        self._totals = np.zeros((1, 2))  # per slice: the weight of negatives, and of positives

    def add(self, where: Where, scores: np.ndarray, positives: np.ndarray, weights: np.ndarray) -> None:
        small = {name: values.astype(np.int16) for name, values in where._asdict().items()}
        frame = pl.DataFrame({KEY: sortable_bits(scores), **small, "positive": positives, "weight": weights})
        if frame[KEY].n_unique() * _MANY_TIES > len(frame):
            self._sorted.add(frame)
        else:
            self._tied.append(frame)
            if sum(map(len, self._tied[1:])) > len(self._tied[0]):
                self._tied = [pl.concat(self._tied).group_by(pl.exclude("weight"), maintain_order=True).sum()]
        self._totals = np.pad(self._totals, ((0, max(0, where.slice.max() + 1 - len(self._totals))), (0, 0)))
        by_class = _by_class(positives, weights)
        self._totals[ALL] += by_class.sum(axis=0)
        np.add.at(self._totals, where.slice[where.slice > ALL], by_class[where.slice > ALL])

    def draws(self) -> dict[int, np.ndarray]:
        while self._tied:
            self._sorted.add(self._tied.pop())
        negatives = Ratio()
        positives = Ratio()
        passed = np.zeros_like(self._totals)
        totals = np.where(self._totals > 0, self._totals, np.nan)
        for frame in self._sorted:
            for whole, part in ((True, frame.with_columns(slice=ALL)), (False, frame.filter(pl.col("slice") > ALL))):
                if not len(part):
                    continue
                where = Where(part["bucket"].to_numpy(), part["slice"].to_numpy())
                by_class = _by_class(part["positive"].to_numpy(), part["weight"].to_numpy())
                lower = passed[where.slice] + weight_below(where.slice, part[KEY].to_numpy(), by_class)
                shares = lower / totals[where.slice]
                positives.add(where, by_class[:, 1] * shares[:, 0], by_class[:, 1], whole)
                negatives.add(where, by_class[:, 0] * (1 - shares[:, 1]), by_class[:, 0], whole)
                np.add.at(passed, where.slice, by_class)
        other = negatives.draws()
        return {at: (draws + other[at] - other[at][0]).clip(0, 1) for at, draws in positives.draws().items()}


def sortable_bits(scores: np.ndarray) -> np.ndarray:
    """Integers in the order of the floats."""
    bits = (scores.astype(np.float64) + 0.0).view(np.int64)
    return np.where(bits < 0, -(bits & (2**63 - 1)), bits)


def interval(draws: np.ndarray) -> tuple[float | None, float | None, float | None]:
    """The value, and the ends of its 95% interval."""
    if np.isnan(draws[0]):
        return None, None, None
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return float(draws[0]), float(min(low, draws[0])), float(max(high, draws[0]))


def _by_class(positives: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.column_stack([weights * ~positives, weights * positives])


def order_cap(amounts: np.ndarray) -> float:
    """The most that one order counts for, so that it cannot decide a result: three times the 99th percentile."""
    return 3 * float(np.quantile(amounts, 0.99, method="lower")) if len(amounts) else np.inf
