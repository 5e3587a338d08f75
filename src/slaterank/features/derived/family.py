"""What every family of derived inputs provides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from slaterank.features.catalogue import CodedRows, View
from slaterank.features.derived.counts import CountTables

# In training: co-occurrence tables, each with the rows whose own labels it leaves out.
CooccurrenceSources = Sequence[tuple[CountTables, np.ndarray | slice]]


@dataclass(frozen=True)
class DerivedField:
    group: str
    name: str
    size: int


@dataclass
class Context:
    """What the families share while one block is encoded."""

    rows: CodedRows
    numbers: np.ndarray  # coded, [numbers, rows], in the order of `Numbers`
    counts: CountTables  # label counts, the document frequencies of terms, and co-occurrence
    periods: np.ndarray | None  # in training, each row's day or fold, whose own labels its rates leave out
    reference: np.ndarray | None  # each row's weight as a point of comparison for its page; None is 1
    cooccurrence: CooccurrenceSources = ()
    text_scores: list[np.ndarray] = field(default_factory=list)  # left by `TextMatches` for `TextGaps`
    query_coverage: np.ndarray | None = None  # and for `Feedback`


class Family(Protocol):
    fields: list[DerivedField]
    views: list[View]  # that it reads, besides the features' own

    def compute(self, context: Context) -> list[np.ndarray]:
        """Arrays [rows] or [rows, n], whose columns are those of `fields` in order."""
