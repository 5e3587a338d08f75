"""Label counts for training rows that leave out the rows' own labels, and the counts that the model keeps."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

from slaterank.features.derived.counts import CountTable, CountTables
from slaterank.features.derived.rates import RateKey
from slaterank.features.hashing import combine
from slaterank.preparation.count import FOLDS, ShardCounts

Piece = tuple[int, CountTable]  # a period, and one shard's counts in it


class Ledger(Protocol):
    """The counts of one rate key, as the shards go by in order."""

    def preview(self, period: int, counts: CountTable) -> None:
        """Called for all pieces, before any is read."""

    def read_and_add(self, period: int, counts: CountTable) -> np.ndarray:
        """What rows of this period may know of the keys in `counts`."""

    def final(self) -> CountTable: ...


class EarlierDays:
    """A row sees the counts of strictly earlier days, which fade with age."""

    def __init__(self, start: CountTable, capacity: int, half_life: float, last_day: int | None) -> None:
        self._closed = start
        self._capacity = capacity
        self._half_life = half_life
        self._last_day = last_day
        self._open_day: int | None = None
        self._open: list[CountTable] = []

    def preview(self, period: int, counts: CountTable) -> None:
        """Days need no second pass."""

    def read_and_add(self, period: int, counts: CountTable) -> np.ndarray:
        if period != self._open_day:
            self._close_day()
            self._open_day = period
        self._open = _gathered([*self._open, counts])
        return self._closed[counts.keys]

    def final(self) -> CountTable:
        self._close_day()
        return self._closed

    def _close_day(self) -> None:
        if self._open_day is None:
            return
        days_on = 0 if self._last_day is None else self._open_day - self._last_day  # below 0 for pages that came late
        today = sum(self._open[1:], self._open[0]) * 0.5 ** (max(-days_on, 0) / self._half_life)
        self._closed = (self._closed * 0.5 ** (max(days_on, 0) / self._half_life) + today).capped(self._capacity)
        self._last_day = self._open_day - min(days_on, 0)
        self._open_day = None
        self._open = []


class OtherFolds:
    """A row sees the counts of the other folds. Leaving out only its own page would let the rate reveal its label."""

    def __init__(self, start: CountTable, capacity: int) -> None:
        self._start = start
        self._capacity = capacity
        self._folds: dict[int, list[CountTable]] = defaultdict(list)

    def preview(self, period: int, counts: CountTable) -> None:
        self._folds[period] = [table.capped(self._capacity) for table in _gathered([*self._folds[period], counts])]

    def read_and_add(self, period: int, counts: CountTable) -> np.ndarray:
        others = (table for fold, tables in self._folds.items() if fold != period for table in tables)
        return sum((table[counts.keys] for table in others), self._start[counts.keys])

    def final(self) -> CountTable:
        """Scoring uses every fold, shrunk to the size that training saw."""
        tables = (table * (1 - 1 / FOLDS) for fold in sorted(self._folds) for table in self._folds[fold])
        return sum(tables, self._start).capped(self._capacity)


def leak_free_counts(
    shards: Callable[[], Iterable[ShardCounts]], ledgers: dict[str, Ledger], unseen_only: bool = False
) -> Iterator[CountTables]:
    """Per shard, tables whose keys are combined with the period. Afterwards each ledger has its `final` counts."""
    if any(isinstance(ledger, OtherFolds) for ledger in ledgers.values()):
        for shard in shards():
            for name, ledger in ledgers.items():
                for period, counts in _pieces(shard, name, unseen_only):
                    ledger.preview(period, counts)
    for shard in shards():
        tables = {}
        for name, ledger in ledgers.items():
            pieces = _pieces(shard, name, unseen_only)
            keys = [combine(counts.keys, np.array(period)) for period, counts in pieces]
            known = [ledger.read_and_add(period, counts) for period, counts in pieces]
            if pieces:
                tables[name] = CountTable.summed(np.concatenate(keys), np.vstack(known))
        yield tables


def new_ledger(key: RateKey, start: CountTable, by_day: bool, half_life: float, last_day: int | None) -> Ledger:
    return EarlierDays(start, key.capacity, half_life, last_day) if by_day else OtherFolds(start, key.capacity)


def _pieces(shard: ShardCounts, name: str, unseen_only: bool) -> list[Piece]:
    by_period: dict[int, CountTable] = {}
    for (key_name, period, is_seen), table in sorted(shard.rates.items(), key=lambda entry: entry[0]):
        if key_name == name and not (is_seen and unseen_only):
            by_period[period] = by_period[period] + table if period in by_period else table
    return list(by_period.items())


def _gathered(tables: list[CountTable]) -> list[CountTable]:
    """Tables are summed once the newer is as large as the older, so the total cost stays near linear."""
    while len(tables) > 1 and 2 * len(tables[-1].keys) >= len(tables[-2].keys):
        tables = [*tables[:-2], tables[-2] + tables[-1]]
    return tables
