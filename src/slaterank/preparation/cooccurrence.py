"""Item vectors from the pair counts: those that the model keeps, and those for rows that must not see their labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from scipy import linalg, sparse

from slaterank.features.derived.cooccurrence import PAIRS, VECTORS, pair_keys
from slaterank.features.derived.counts import CountTable, CountTables, tables_to_arrays
from slaterank.features.kernels import find
from slaterank.io.arrays import arrays_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.io.progress import track
from slaterank.io.storage import Place
from slaterank.preparation.count import FOLDS, Counted
from slaterank.preparation.pair_counts import PairCounts, PairJob, commonest, count_pairs, pair_matrix, part_of
from slaterank.preparation.sequences import SLICES
from slaterank.preparation.workspace import Workspace
from slaterank.workers import Workers

MOST_ITEMS = 300_000  # the commonest get vectors
RANK = 64
EARLIER = FOLDS  # as a source: the tables of the model that training continues from
_ENTRIES_OF_A_TASK = 500_000  # of sequences. Of a log with more than all the slices take, the latest shards count
_SMOOTHING = 10  # added to each item's total, so that a rare item's one pair does not look like a strong tie
_SPARE_DIRECTIONS = 16  # of the randomised SVD (arXiv 0909.4061)
_POWER_ITERATIONS = 5
_NO_ITEM = 2**63 - 1  # the key of the vectors' last row


class Sources(BaseModel):
    """Which tables a row of this log may see. Each source is a file beside the label counts."""

    period_starts: list[int] = []  # with these a row sees the earlier periods, and without them the other folds
    earlier_from: int | None = None  # on a warm start, rows of this day and later see the earlier model's tables

    def of_training_rows(self, units: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Pages that came late cannot see the earlier model's tables, since later histories hold their positives."""
        parts = part_of(self.period_starts, units, days)
        return parts if self.earlier_from is None else np.where(days >= self.earlier_from, EARLIER, parts)

    def of_validation_rows(self, units: np.ndarray) -> np.ndarray | None:
        """Training histories may hold their positives too, unless they come later. None stands for the model's own."""
        if self.earlier_from is not None:
            return np.full(len(units), EARLIER)
        return None if self.period_starts else units % FOLDS


def source_file(workspace: Workspace, key: str, source: int) -> Place:
    return workspace.file("rates", key, f"cooccurrence-{source}.safetensors")


@dataclass
class CooccurrenceFit:
    workspace: Workspace
    counted: list[Counted]
    days: list[int]
    by_period: bool  # and else by fold
    half_life: float
    earlier: CountTables  # of the model that training continues from, if it has vectors
    earlier_last_day: int | None
    decay: float  # what those still count for
    replays: bool  # some of these pages are among those that they have counted

    @property
    def sources(self) -> Sources:
        periods = np.array_split(self.days, min(FOLDS, len(self.days))) if self.by_period else []
        earlier_from = min(self.days) if self.earlier_last_day is None else self.earlier_last_day
        starts = [int(period[0]) for period in periods]
        return Sources(period_starts=starts, earlier_from=earlier_from if self._continues else None)

    def run(self, key: str, item_counts: CountTable, workers: Workers) -> CountTables:
        """Write the sources, and return the tables that the model keeps."""
        items = self._commonest_items(item_counts)
        parts = self._count(items, workers)
        for source, tables in self._source_tables(items, parts):
            write_bytes(source_file(self.workspace, key, source), arrays_to_bytes(tables_to_arrays(tables)))

        pairs = sum(parts[1:], parts[0])
        if not self._continues:
            pairs *= 1 - 1 / FOLDS  # to the size that training saw
        if self.earlier:
            earlier_pairs = _pairs_of(self.earlier, items) * self.decay
            pairs = pairs.maximum(earlier_pairs) if self.replays else pairs + earlier_pairs
        return _tables_of(items, pairs)

    @property
    def _continues(self) -> bool:
        return bool(self.earlier) and not self.replays

    @property
    def _all_see_earlier(self) -> bool:
        return self._continues and (self.earlier_last_day is None or self.earlier_last_day <= self.days[0])

    def _commonest_items(self, item_counts: CountTable) -> np.ndarray:
        if self.earlier:
            earlier_items = self.earlier[VECTORS].keys[:-1]
            totals = _totals(_pairs_of(self.earlier, earlier_items))
            is_paired = totals > 0
            item_counts += CountTable(earlier_items[is_paired], totals[is_paired, None]) * self.decay
        return item_counts.capped(MOST_ITEMS).keys

    def _count(self, items: np.ndarray, workers: Workers) -> list[PairCounts]:
        latest_first = [shard for shard in reversed(self.counted) if shard.sequence_entries]
        entries = np.cumsum([0, *(shard.sequence_entries for shard in latest_first)])
        shards = latest_first[: entries.searchsorted(SLICES * _ENTRIES_OF_A_TASK)]
        files = [self.workspace.file("counts", shard.key, "sequences.arrow") for shard in reversed(shards)]
        tasks = min(SLICES, -(-entries[len(shards)] // _ENTRIES_OF_A_TASK))
        slices = [range(first, SLICES, tasks) for first in range(tasks)]
        periods = self.sources.period_starts
        follows_time = bool(periods) or self._all_see_earlier
        job = PairJob(files, items, self.days[-1], self.half_life, periods, self._continues, follows_time)

        parts = [PairCounts((len(items), len(items)), dtype=np.float32)] * FOLDS
        for of_task in track(workers.map(count_pairs, job, slices), "preparing: pairs", tasks):
            parts = [commonest(total + new) for total, new in zip(parts, of_task, strict=True)]
        return parts

    def _source_tables(self, items: np.ndarray, parts: list[PairCounts]) -> Iterator[tuple[int, CountTables]]:
        sources = self.sources
        if sources.earlier_from is not None:
            yield EARLIER, self.earlier
        if self._all_see_earlier:
            return
        for at, first_day in enumerate(sources.period_starts):
            as_of_then = 2 ** ((self.days[-1] - first_day) / self.half_life)
            yield at, _tables_of(items, sum(parts[:at], parts[at] * 0) * as_of_then)
        for at in range(0 if sources.period_starts else FOLDS):
            others = parts[:at] + parts[at + 1 :]
            yield at, _tables_of(items, sum(others[1:], others[0]))


def _tables_of(items: np.ndarray, pairs: PairCounts) -> CountTables:
    pairs = commonest(pairs)
    pairs.eliminate_zeros()
    pairs.sort_indices()
    vectors = np.zeros((len(items) + 1, RANK + 1), np.float32)
    if pairs.nnz:
        found = _item_vectors(pairs)
        vectors[:-1, : found.shape[1]] = found
    vectors[:, -1] = ~vectors.any(axis=1)
    cells = pairs.tocoo()
    keys = pair_keys(cells.row.astype(np.int64), cells.col.astype(np.int64))
    return {
        VECTORS: CountTable(np.append(items, _NO_ITEM), vectors),
        PAIRS: CountTable(keys, cells.data[:, None].astype(np.float32)),
    }


def _item_vectors(pairs: PairCounts) -> np.ndarray:
    """[items, up to RANK]: a truncated SVD of the normalised counts, scaled by the singular values, in unit rows."""
    scales = sparse.diags_array((_totals(pairs) + _SMOOTHING) ** -0.5)
    matrix = (scales @ (pairs + pairs.T) @ scales).astype(np.float32).tocsr()
    directions = min(RANK + _SPARE_DIRECTIONS, matrix.shape[0])
    basis = np.random.default_rng(0).standard_normal((matrix.shape[0], directions), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis, _ = linalg.lu(matrix @ (matrix @ basis), permute_l=True, check_finite=False)
    basis, _ = linalg.qr(basis, mode="economic", check_finite=False)
    projected = matrix @ basis
    _, axes = np.linalg.eigh(projected.T @ projected)
    vectors = projected @ axes[:, : -RANK - 1 : -1]
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, lengths, out=np.zeros_like(vectors), where=lengths > 0)


def _totals(pairs: PairCounts) -> np.ndarray:
    return np.asarray(pairs.sum(axis=0) + pairs.sum(axis=1), np.float32)


def _pairs_of(tables: CountTables, items: np.ndarray) -> PairCounts:
    """A model's pair counts, over these items."""
    new_rows = find(items, tables[VECTORS].keys)
    keys = tables[PAIRS].keys
    one = new_rows[keys >> 32]
    other = new_rows[keys & 0xFFFFFFFF]
    is_kept = (one >= 0) & (other >= 0)
    return pair_matrix(one[is_kept], other[is_kept], tables[PAIRS].counts[is_kept, 0], len(items))
