"""Ours: logits for an item's categories, given those just above it. `training/pair_effects.py` estimates them.

Complements, such as a case below a phone, are a few cells of a large table of pairs. Fatigue is a small table of
repeats: of which items above share the item's brand, say. Gradient descent hardly finds either within the few epochs
that a log bears. The tables are also cheap enough to apply to every candidate, so a shortlist misses neither effect.
"""

from dataclasses import dataclass, field

import numpy as np

from slaterank.features.layout import Inputs, Layout

REACH = 3  # slots above that count
CATEGORIES = 256  # embedding rows per column that have pair effects. Rows are given out by frequency


@dataclass
class PairEffects:
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # per column, [distance - 1, above, own, targets]
    repeats: dict[str, np.ndarray] = field(default_factory=dict)  # per column, [`repeat_patterns`, targets]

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
            for distance in range(1, REACH + 1):
                above = np.where(slots >= distance, np.roll(categories[:, at], distance), 0)
                logits = logits + table[distance - 1, above, categories[:, at]]
        for at, table in enumerate(self.repeats.values(), len(self.tables)):
            logits = logits + table[repeat_patterns(categories[:, at], slots)]
        return logits


def repeat_patterns(keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Per row of whole pages, a number whose n-th bit says that the item n + 1 slots above has the same key."""
    patterns = np.zeros(len(keys), np.int64)
    for distance in range(1, REACH + 1):
        is_repeat = (slots >= distance) & (keys != 0) & (keys == np.roll(keys, distance))
        patterns |= is_repeat << (distance - 1)
    return patterns
