"""Ours: a logit for each pair of categories, one above the other. `training/pair_effects.py` estimates them.

Complements, such as a case below a phone, are a few cells of a large table. Gradient descent through embeddings
hardly finds them. The table is also cheap enough to apply to every candidate, so a shortlist misses no complement.
"""

from dataclasses import dataclass, field

import numpy as np

from slaterank.features.layout import Inputs, Layout

REACH = 3  # slots above that count
CATEGORIES = 256  # embedding rows per column that have pair effects. Rows are given out by frequency


@dataclass
class PairEffects:
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # per column, [distance - 1, above, own, targets]

    def categories(self, inputs: Inputs, layout: Layout) -> np.ndarray:
        """[rows, tables]: each row's index into each table. Index 0 has no effects."""
        rows = inputs.ids[:, [layout.declared[name].start for name in self.tables]]
        return np.where(rows < np.array([table.shape[1] for table in self.tables.values()], int), rows, 0)

    def below(self, own: np.ndarray, above: np.ndarray) -> np.ndarray:
        """Categories [paths, n, tables] below [paths, placed, tables] -> logits [paths, n, targets]"""
        nearest_first = above[:, : -REACH - 1 : -1, None]
        distances = np.arange(nearest_first.shape[1])[:, None]
        parts = (
            table[distances, nearest_first[..., at], own[:, None, :, at]].sum(axis=1)
            for at, table in enumerate(self.tables.values())
        )
        return sum(parts, np.zeros((*own.shape[:2], 1), np.float32))

    def shown(self, categories: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """[rows, tables] of whole pages -> logits [rows, targets]"""
        logits = np.zeros((len(slots), 1), np.float32)
        for at, table in enumerate(self.tables.values()):
            for distance in range(1, REACH + 1):
                above = np.where(slots >= distance, np.roll(categories[:, at], distance), 0)
                logits = logits + table[distance - 1, above, categories[:, at]]
        return logits
