"""What every family of derived inputs provides."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from slaterank.features.catalogue import CodedRows, View
from slaterank.features.derived.counts import CountTables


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
    counts: CountTables  # label counts, and the document frequencies of terms
    periods: np.ndarray | None  # in training, each row's day or fold, whose own labels its rates leave out
    reference: np.ndarray | None  # each row's weight as a point of comparison for its page; None is 1
    text_scores: list[np.ndarray] = field(default_factory=list)  # left by `TextMatches` for `TextGaps`
    query_coverage: np.ndarray | None = None  # and for `Feedback`


class Family(Protocol):
    fields: list[DerivedField]
    views: list[View]  # that it reads, besides the features' own

    def compute(self, context: Context) -> list[np.ndarray]:
        """Arrays [rows] or [rows, n], whose columns are those of `fields` in order."""
