"""Counting which items people had together. A task takes some of the shoppers, from all the shards."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse

from slaterank.features.derived.cooccurrence import RECENCY
from slaterank.features.hashing import combine
from slaterank.features.kernels import find
from slaterank.io.storage import Place
from slaterank.logs.pages import page_of_rows, slots_of_rows
from slaterank.preparation.count import FOLDS
from slaterank.preparation.sequences import Sequences, read_sequences

REACH = 20  # how far apart two items of a sequence may be
MOST_PAIRS = 3_000_000  # the commonest are kept
_MOST_PAIRS_OF_A_TASK = MOST_PAIRS // FOLDS  # per part

PairCounts: TypeAlias = sparse.csr_array  # [items, items], with each pair once, above the diagonal


@dataclass
class PairJob:
    files: list[Place]
    items: np.ndarray  # sorted hashes. Other items are left out
    last_day: int
    half_life: float  # in days
    period_starts: list[int]  # a sequence's part is its day's period, or without these its fold
    skips_first_histories: bool  # an earlier model has counted those
    follows_time: bool  # no row will see the pairs of a later day


def count_pairs(job: PairJob, slices: range) -> list[PairCounts]:
    """Per part. Each item that is new to its shopper is paired with the items before it on that page."""
    sequences = Sequences.concatenate([read_sequences(file, slices) for file in job.files])
    sequence_of = page_of_rows(sequences.lengths)
    places = slots_of_rows(sequences.lengths)
    rows = find(job.items, sequences.items).astype(np.int32)
    is_counted = _is_new(sequences, sequence_of, places, job.skips_first_histories) & (rows >= 0)
    fading = 0.5 ** ((job.last_day - sequences.days) / job.half_life)
    parts = part_of(job.period_starts, sequences.units, sequences.days)

    # A guest without an id cannot be kept in one fold, and the history may hold the positives of pages in others.
    hides_history = (sequences.owners == 0) & (not job.follows_time)
    reaches = places - (sequences.history_lengths * hides_history)[sequence_of]

    counts = []
    for part in range(FOLDS):
        entries = np.flatnonzero(is_counted & (parts[sequence_of] == part))
        later, steps = (np.arange(REACH) < reaches[entries, None]).nonzero()
        later = entries[later]
        earlier = later - 1 - steps
        is_pair = (rows[earlier] >= 0) & (rows[earlier] != rows[later])
        weights = (RECENCY ** np.arange(REACH))[steps] * fading[sequence_of[later]]
        pairs = pair_matrix(rows[earlier[is_pair]], rows[later[is_pair]], weights[is_pair], len(job.items))
        counts.append(commonest(pairs, _MOST_PAIRS_OF_A_TASK))
    return counts


def part_of(period_starts: list[int], units: np.ndarray, days: np.ndarray) -> np.ndarray:
    return np.searchsorted(period_starts[1:], days, "right") if period_starts else units % FOLDS


def pair_matrix(one: np.ndarray, other: np.ndarray, weights: np.ndarray, items: int) -> PairCounts:
    cells = np.minimum(one, other), np.maximum(one, other)
    return sparse.csr_array((weights.astype(np.float32), cells), shape=(items, items))


def commonest(pairs: PairCounts, count: int = MOST_PAIRS) -> PairCounts:
    """Ties are broken at random, since a cut by the items' order would leave some items without any pair."""
    if pairs.nnz <= count:
        return pairs
    jittered = pairs.data * np.random.default_rng(0).uniform(1, 1.001, pairs.nnz)
    kept = pairs.copy()
    kept.data[jittered.argpartition(-count)[:-count]] = 0
    kept.eliminate_zeros()
    return kept.copy()  # which frees what the other pairs took


def _is_new(sequences: Sequences, sequence_of: np.ndarray, places: np.ndarray, skips_first: bool) -> np.ndarray:
    """Per entry: whether it is the one that counts, of all that the shopper's pages show of its item.

    That is one of the earliest day, with the most items before it. A guest without an id cannot be followed from page
    to page, so only the positives are known to be new.
    """
    owners = sequences.owners[sequence_of]
    is_positive = places >= sequences.history_lengths[sequence_of]
    keys = combine(owners, sequences.items)
    order = np.lexsort((~is_positive, -np.minimum(places, REACH), sequences.days[sequence_of], keys))
    is_first = np.zeros(len(keys), bool)
    is_first[order] = np.diff(keys[order], prepend=-1) != 0
    if skips_first:
        by_time = np.lexsort((sequences.history_lengths, sequences.times, sequences.owners))
        opens = by_time[np.diff(sequences.owners[by_time], prepend=-1) != 0]
        is_first &= ~np.isin(keys, keys[np.isin(sequence_of, opens) & ~is_positive])
    return np.where(owners != 0, is_first, is_positive)
