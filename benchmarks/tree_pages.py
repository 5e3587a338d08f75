"""Building pages from trees' scores: a greedy search, with a diversity rule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from benchmarks.costs import Cost
from benchmarks.trees import Predict, Table
from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.position_bias import PositionBias
from slaterank.corrections.protocol import ChargeRule
from slaterank.decoding.backend import stacks
from slaterank.decoding.charge import FLOOR, ROUNDS
from slaterank.features.layout import Inputs, Layout
from slaterank.nn.relations import DECAYS

Logits = Callable[[np.ndarray], np.ndarray]  # the candidates placed [pages, slot] -> [pages, candidates, targets]


class Diversity(NamedTuple):
    """A fading penalty for each item above that has the same value in a column."""

    columns: tuple[str, str] = ("category", "shop_id")
    penalties: tuple[float, float] = (0.0, 0.0)
    decay: float = 1.0


NO_RULE = Diversity()


@dataclass
class Peer:
    """A click model, and one of the order after it. Together they beat one model of the order."""

    click: Predict
    order: Predict
    sees: str  # "slot", "above" or "", beside the item's own inputs
    bias: PositionBias
    tail_slope: np.ndarray = field(default_factory=lambda: np.zeros(2))
    pair_effects: PairEffects = field(default_factory=PairEffects)
    cost: Cost = field(default_factory=Cost)  # of fitting both, where that was measured

    def logits(self, x: np.ndarray, more: np.ndarray | None = None) -> np.ndarray:
        """Without `more`, for the first slot."""
        whole = np.column_stack([x, more]) if more is not None else np.pad(x, ((0, 0), (0, self.sees == "slot")))
        return np.column_stack([self.click(whole), self.order(whole if self.sees == "above" else x)])


@dataclass
class Candidates:
    """Lists of them as grids [pages, candidates], padded at the end."""

    layout: Layout
    inputs: Inputs
    x: np.ndarray  # [all candidates, the trees' inputs]
    prices: np.ndarray
    real: np.ndarray
    page_size: int

    def logits(self, peer: Peer) -> Logits:
        rank = self.layout.upstream_rank
        tail = (self.inputs.numbers[..., [rank.start]] - 1).clip(0) * peer.tail_slope if rank else 0
        flat = Inputs(*(array.reshape(len(self.x), -1) for array in self.inputs))
        categories = peer.pair_effects.categories(flat, self.layout).reshape(*self.real.shape, -1)
        alone = None if peer.sees == "above" else peer.logits(self.x)
        known = {}

        def below(page: np.ndarray) -> np.ndarray:
            logits = alone
            if logits is None and (logits := known.get(page.tobytes())) is None:
                above = Inputs(*(np.take_along_axis(array, page[..., None], 1) for array in self.inputs))
                logits = peer.logits(self.x, context(self.layout, self.inputs, above).reshape(len(self.x), -1))
                known[page.tobytes()] = logits
            pairs = peer.pair_effects.below(categories, np.take_along_axis(categories, page[..., None], 1))
            return logits.reshape(*self.real.shape, -1) + tail + pairs

        return below

    def placed(self, logits: Logits, rule: Diversity, allowed: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """The candidate in each slot, [pages, slots]."""
        names = [key.name for key in self.layout.above_keys]
        keys = self.inputs.keys[..., [names.index(name) for name in rule.columns]]
        log_amounts = np.log(amounts)
        free = allowed.copy()
        page = np.zeros((len(free), 0), int)
        for slot in range(self.page_size):
            same = keys[:, :, None] == np.take_along_axis(keys, page[..., None], 1)[:, None]
            penalty = (same @ np.array(rule.penalties)) @ rule.decay ** np.arange(slot)[::-1]
            values = log_amounts - np.logaddexp(0, -logits(page)).sum(axis=2) - penalty
            page = np.column_stack([page, np.where(free, values, -np.inf).argmax(axis=1)])
            np.put_along_axis(free, page, False, 1)
        return page

    def charged_amounts(self, logits: Logits, theta: np.ndarray, rule: ChargeRule) -> np.ndarray:
        """slaterank's charge for competition, on the trees' own probabilities."""
        rates = np.exp(-np.logaddexp(0, -logits(np.zeros((len(self.prices), 0), int))).sum(axis=2)) * self.real
        attention = theta.take(np.arange(self.page_size), mode="clip")
        amounts = self.prices
        for _ in range(ROUNDS):
            page = np.argsort(-rates * amounts, axis=1)[:, : len(attention)]
            orders = np.take_along_axis(rates, page, 1) * attention
            per_order = (orders * np.take_along_axis(self.prices, page, 1)).sum(axis=1) / orders.sum(axis=1)
            competition = np.maximum(rule.competition, rule.exclusivity * np.minimum(orders.sum(axis=1), 1))
            amounts = np.maximum(self.prices - (competition * per_order)[:, None], FLOOR * self.prices)
        return amounts


def context(layout: Layout, items: Inputs, above: Inputs) -> np.ndarray:
    """For grids [pages, n, ·] below [pages, slot, ·]: the category just above, and the relations' inputs."""
    slot = above.keys.shape[1]
    columns = [number.start for number in layout.above_numbers]
    weights = np.array(DECAYS, np.float32)[:, None] ** np.arange(slot, dtype=np.float32)[::-1]
    alike = [items.keys[:, :, None] == above.keys[:, None]]
    for vector in layout.above_vectors:
        parts = [part.dense[..., vector.columns] for part in (items, above)]
        ours, theirs = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in parts)
        alike.append((ours @ theirs.transpose(0, 2, 1))[..., None])
    means = weights / weights.sum(1, keepdims=True).clip(1) @ above.numbers[..., columns]
    differences = (items.numbers[:, :, None, columns] - means[:, None]) * (slot > 0)
    relations = np.concatenate([weights @ np.concatenate(alike, -1), differences], -1).reshape(
        *items.keys.shape[:2], -1
    )
    category = np.zeros((*items.keys.shape[:2], 1))
    if slot:
        category += above.ids[:, -1:, [layout.declared["category"].start]]
    return np.concatenate([category, relations], -1, dtype=np.float32)


def shown_context(layout: Layout, table: Table) -> np.ndarray:
    """`context` of every logged row."""
    found = None
    for stack in stacks(table.lengths, 50_000):
        grids = table.inputs.take(stack.rows)
        slots = range(stack.rows.shape[1])
        of_stack = np.hstack([context(layout, grids.take(np.s_[:, [at]]), grids.take(np.s_[:, :at])) for at in slots])
        found = np.zeros((len(table.slots), of_stack.shape[2]), np.float32) if found is None else found
        found[stack.rows[stack.real]] = of_stack[stack.real]
    return found
