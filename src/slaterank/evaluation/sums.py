"""Metrics summed per slice and per bucket of users, which is all that resampling needs. Memory stays bounded."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl

from slaterank.evaluation.metrics import below
from slaterank.io.spool import KEY, Spool

BUCKETS, DRAWS = 2_048, 1_000
ALL, NO_SLICE = 0, -1
_RUN_BYTES, _MANY_TIES = 8 << 20, 5


class Where(NamedTuple):
    """Of each row or page: its bucket, and its slice, counted from 1."""

    bucket: np.ndarray
    slice: np.ndarray


class Ratio:
    """One sum over another."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros((BUCKETS, 2)))

    def add(self, where: Where, above: np.ndarray, under: np.ndarray, whole: bool = True) -> None:
        """Where `above` is NaN, nothing is counted. Without `whole`, only the slices are."""
        counted = ~np.isnan(above)
        for at in ([ALL] if whole else []) + np.unique(where.slice[where.slice > ALL]).tolist():
            chosen = counted & (where.slice == at) if at else counted
            for column, values in enumerate((above, under)):
                self._sums[at][:, column] += np.bincount(where.bucket[chosen], values[chosen], BUCKETS)

    def draws(self) -> dict[int, np.ndarray]:
        """Per slice: the value, then its `DRAWS` resampled values. All metrics share the draws, so they pair up."""
        totals = {at: _resampling() @ sums for at, sums in self._sums.items()}
        return {at: total[:, 0] / np.where(total[:, 1] > 0, total[:, 1], np.nan) for at, total in totals.items()}


class PooledAuc:
    """Exact, by an external sort. It is resampled through each row's share of the pairs that it wins (DeLong)."""

    def __init__(self) -> None:
        self._spool = Spool(_RUN_BYTES)
        self._tied: list[pl.DataFrame] = []  # the spool holds all rows of one score at once, so those are summed first
        self._totals = np.zeros((1, 2))  # per slice: the weight of negatives, and of positives

    def add(self, where: Where, predicted: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> None:
        key = (predicted.astype(np.float64) + 0.0).view(np.int64)  # the bits of a positive float sort as it does
        small = {name: values.astype(np.int16) for name, values in where._asdict().items()}
        frame = pl.DataFrame({KEY: key, **small, "is_positive": is_positive, "weight": weights})
        if frame[KEY].n_unique() * _MANY_TIES > len(frame):
            self._spool.add(frame)
        elif sum(map(len, (tied := [*self._tied, frame])[1:])) > len(tied[0]):
            self._tied = [pl.concat(tied).group_by(pl.exclude("weight"), maintain_order=True).sum()]
        else:
            self._tied = tied
        self._totals = np.pad(self._totals, ((0, max(0, where.slice.max() + 1 - len(self._totals))), (0, 0)))
        sided = _sided(is_positive, weights)
        self._totals[ALL] += sided.sum(axis=0)
        np.add.at(self._totals, where.slice[where.slice > ALL], sided[where.slice > ALL])

    def draws(self) -> dict[int, np.ndarray]:
        while self._tied:
            self._spool.add(self._tied.pop())
        negatives, positives, passed = Ratio(), Ratio(), np.zeros_like(self._totals)
        totals = np.where(self._totals > 0, self._totals, np.nan)
        for frame in self._spool:
            for whole, part in ((True, frame.with_columns(slice=ALL)), (False, frame.filter(pl.col("slice") > ALL))):
                if not len(part):
                    continue
                where = Where(part["bucket"].to_numpy(), part["slice"].to_numpy())
                sided = _sided(part["is_positive"].to_numpy(), part["weight"].to_numpy())
                shares = (passed[where.slice] + below(where.slice, part[KEY].to_numpy(), sided)) / totals[where.slice]
                positives.add(where, sided[:, 1] * shares[:, 0], sided[:, 1], whole)
                negatives.add(where, sided[:, 0] * (1 - shares[:, 1]), sided[:, 0], whole)
                np.add.at(passed, where.slice, sided)
        other = negatives.draws()
        return {at: (draws + other[at] - other[at][0]).clip(0, 1) for at, draws in positives.draws().items()}


def interval(draws: np.ndarray) -> tuple[float | None, float | None, float | None]:
    """The value, and the ends of its 95% interval."""
    if np.isnan(draws[0]):
        return None, None, None
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return float(draws[0]), float(min(low, draws[0])), float(max(high, draws[0]))


def _sided(is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.column_stack([weights * ~is_positive, weights * is_positive])


@cache
def _resampling() -> np.ndarray:
    """[1 + DRAWS, BUCKETS]: how often each draw takes each bucket. The first takes all of them once."""
    return np.vstack([np.ones(BUCKETS), np.random.default_rng(0).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, DRAWS)])
