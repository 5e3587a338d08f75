"""What page building asks of a network, and how pages are stacked for it."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from slaterank.features.layout import Inputs

_PAIRS, _ROWS = 200_000, 2_048  # of one stack; they bound the memory of attention and of activations


class Backend(Protocol):
    cache_width: int
    alone: bool  # one page per call, because the rows of a call affect each other's rounding

    def encode(self, inputs: Inputs) -> np.ndarray:
        """[rows, ·] -> states [rows, state]"""

    def shown(self, states: np.ndarray) -> np.ndarray:
        """[pages, slots, state] -> logits [pages, slots, labels]"""

    def step(self, states: np.ndarray, cache: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[pages, candidates, state] below [pages, placed, cache_width] -> logits, and each one's cache entry"""


def stacks(lengths: np.ndarray, alone: bool = False, copies: int = 1) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pages of similar length, as rows [pages, longest] and which of those are real. Padding repeats the last row."""
    starts, order, at = lengths.cumsum() - lengths, np.argsort(-lengths, kind="stable"), 0
    while at < len(order):
        longest = int(lengths[order[at]])
        room = 1 if alone else max(1, min(_PAIRS // longest**2, _ROWS // longest) // copies)
        pages = order[at : at + room]
        pages = pages[2 * lengths[pages] >= longest]
        at += len(pages)
        slots, ends = np.arange(longest), lengths[pages, None]
        yield starts[pages, None] + np.minimum(slots, ends - 1), slots < ends


def encode_stack(engine: Backend, inputs: Inputs, rows: np.ndarray, real: np.ndarray) -> np.ndarray:
    """[pages, longest, state], with each real row encoded once."""
    states = engine.encode(inputs.take(rows[real]))
    return states.reshape(*rows.shape, -1) if real.all() else states[real.cumsum().reshape(rows.shape) - 1]


def probabilities(logits: np.ndarray, funnel: bool) -> np.ndarray:
    each = 1 / (1 + np.exp(-logits.astype(np.float64).clip(-30, 30)))
    return each.cumprod(axis=-1) if funnel else each


def score_shown(engine: Backend, inputs: Inputs, lengths: np.ndarray, funnel: bool) -> np.ndarray:
    """[rows, labels]: probabilities for pages in the order given."""
    parts, placed = [], []
    for rows, real in stacks(lengths, engine.alone):
        parts.append(engine.shown(encode_stack(engine, inputs, rows, real))[real])
        placed.append(rows[real])
    return probabilities(np.concatenate(parts)[np.argsort(np.concatenate(placed))], funnel)
