"""Ours: logits for an item's categories, given those just above it. `pair_fitting.py` estimates them.

Complements, such as a case below a phone, are a few cells of a large table of pairs. Fatigue is a small table of
repeats: of which items above share the item's brand, say. Gradient descent hardly finds either within the few epochs
that a log bears. The tables are also cheap enough to apply to every candidate, so a shortlist misses neither effect.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.pair_fitting import REACH, fit_pairs_and_repeats, pair_logits, repeat_patterns
from slaterank.corrections.protocol import Correction
from slaterank.corrections.scored_log import ScoredLog
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays


@dataclass
class PairEffects(Correction):
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # per column, [distance - 1, above, own, targets]
    repeats: dict[str, np.ndarray] = field(default_factory=dict)  # per column, [`repeat_patterns`, targets]

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        layout = log.encoder.layout
        if not layout.above_keys or log.encoder.statistics.order_leaks:
            return cls(), {}
        tables, repeats, sums = fit_pairs_and_repeats(layout, log.rows, earlier)
        return cls(tables, repeats), sums

    def to_arrays(self) -> dict[str, Arrays]:
        return {"pair-effects": self.tables, "repeat-effects": self.repeats}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> Self:
        return cls(dict(sorted(read("pair-effects").items())), dict(sorted(read("repeat-effects").items())))

    def categories(self, inputs: Inputs, layout: Layout) -> np.ndarray:
        """[rows, tables + repeats]: each row's index into each table, and then its keys. A 0 has no effects."""
        rows = inputs.ids[:, [layout.declared[name].start for name in self.tables]]
        rows = np.where(rows < np.array([table.shape[1] for table in self.tables.values()], int), rows, 0)
        keys = inputs.keys[:, [layout.above_keys.index(layout.declared[name]) for name in self.repeats]]
        return np.hstack([rows, keys.astype(np.int64)])

    def below(self, categories: np.ndarray, above: np.ndarray) -> np.ndarray:
        """Categories [paths, n, ·] below [paths, placed, ·] -> logits [paths, n, targets]"""
        nearest_first = above[:, : -REACH - 1 : -1, None]
        distances = np.arange(nearest_first.shape[1])[:, None]
        logits = np.zeros((*categories.shape[:2], 1), np.float32)
        for at, table in enumerate(self.tables.values()):
            logits = logits + table[distances, nearest_first[..., at], categories[:, None, :, at]].sum(axis=1)
        for at, table in enumerate(self.repeats.values(), len(self.tables)):
            is_repeat = (nearest_first[..., at] == categories[:, None, :, at]) & (categories[:, None, :, at] != 0)
            logits = logits + table[(is_repeat << distances).sum(axis=1)]
        return logits

    def shown(self, categories: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """[rows, ·] of whole pages -> logits [rows, targets]"""
        logits = np.zeros((len(slots), 1), np.float32)
        for at, table in enumerate(self.tables.values()):
            logits = logits + pair_logits(table, categories[:, at], slots)
        for at, table in enumerate(self.repeats.values(), len(self.tables)):
            logits = logits + table[repeat_patterns(categories[:, at], slots)]
        return logits
