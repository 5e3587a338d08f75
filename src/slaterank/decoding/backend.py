"""What page building asks of a network. The named arrays mirror those of `nn/network.py`."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from slaterank.features.layout import Inputs, Layout
from slaterank.logs.pages import page_starts

STACK_ROWS = 2_048  # of one call; it bounds the memory of activations
_PAIRS_PER_ROW = 100  # and this, that of attention and relations


class ItemStates(NamedTuple):
    """What is known of items before they have a slot, [rows, ·]."""

    vector: np.ndarray
    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    out_gate: np.ndarray
    pair_features: np.ndarray
    pointwise: np.ndarray

    def take(self, rows: np.ndarray) -> "ItemStates":
        return ItemStates(*(array[rows] for array in self))


class KVCache(NamedTuple):
    """Of placed items, [paths, slots, ·]. A path is one partial page."""

    keys: np.ndarray
    values: np.ndarray
    pair_features: np.ndarray

    @classmethod
    def allocate(cls, paths: int, slots: int, widths: tuple[int, ...]) -> "KVCache":
        return cls(*(np.empty((paths, slots, width), np.float32) for width in widths))

    def take(self, *index: np.ndarray | slice) -> "KVCache":
        return KVCache(self.keys[index], self.values[index], self.pair_features[index])

    def write(self, slot: int, entries: "KVCache") -> None:
        for array, entry in zip(self, entries, strict=True):
            array[:, slot] = entry


class Backend(Protocol):
    """Its logits are of relevance, without position bias."""

    name: str
    cache_widths: tuple[int, ...]
    one_page_per_call: bool  # because the rows of a call affect each other's rounding

    def encode(self, inputs: Inputs) -> ItemStates: ...

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        """Pages of `rows` [pages, slots] -> logits [pages, slots, targets]"""

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        """Candidates `rows` [paths, n] below the cache -> logits [paths, n, targets], and their cache entries"""


class Stack(NamedTuple):
    """Pages of similar length, side by side. Padding repeats a page's last row."""

    pages: np.ndarray  # [pages]
    rows: np.ndarray  # [pages, longest]
    real: np.ndarray  # [pages, longest]

    @property
    def packed_rows(self) -> np.ndarray:
        """[pages, longest]: each cell's index among the real ones."""
        return self.real.cumsum().reshape(self.real.shape) - 1


def stacks(lengths: np.ndarray, max_rows: int = STACK_ROWS) -> Iterator[Stack]:
    starts = page_starts(lengths)
    order = np.argsort(-lengths, kind="stable")
    at = 0
    while at < len(order):
        longest = int(lengths[order[at]])
        room = max(1, max_rows // longest * _PAIRS_PER_ROW // max(longest, _PAIRS_PER_ROW))
        pages = order[at : at + room]
        pages = pages[2 * lengths[pages] >= longest]  # so that at most half of a stack is padding
        at += len(pages)
        slots = np.arange(longest)
        ends = lengths[pages, None]
        yield Stack(pages, starts[pages, None] + np.minimum(slots, ends - 1), slots < ends)


def cache_widths(layout: Layout) -> tuple[int, ...]:
    model = layout.config.model
    pair_features = len(layout.above_keys) + sum(field.size for field in (*layout.above_numbers, *layout.above_vectors))
    return max(1, model.layers * model.width), max(1, model.layers * model.width), max(1, pair_features)


def shown_by_steps(backend: Backend, states: ItemStates, rows: np.ndarray) -> np.ndarray:
    """`shown`, one slot at a time. Its memory grows with the page's length, and not with the square of it."""
    cache = KVCache.allocate(rows.shape[0], rows.shape[1], backend.cache_widths)
    logits = []
    for slot in range(rows.shape[1]):
        slot_logits, entries = backend.step(states, rows[:, slot : slot + 1], cache.take(np.s_[:], np.s_[:slot]))
        cache.write(slot, KVCache(*(entry[:, 0] for entry in entries)))
        logits.append(slot_logits)
    return np.concatenate(logits, axis=1)
