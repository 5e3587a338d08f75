"""Another ranker's order under the same rules: the `upstream` arm, and a column of scores as a baseline."""

from dataclasses import replace

import numpy as np

from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.position_bias import PositionBias
from slaterank.decoding.backend import ItemStates, KVCache
from slaterank.decoding.decode import Search
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.rules.forms import UNPINNED
from slaterank.decoding.scorer import RowFactors, Scorer
from slaterank.decoding.search import Candidates, Placed, build_pages
from slaterank.features.layout import Inputs, Layout


class _Indifferent:
    """A backend to which all items are alike, so that the value weights alone decide."""

    name = "given order"
    cache_widths: tuple[int, ...] = (0, 0, 0)
    one_page_per_call = False

    def __init__(self, targets: int) -> None:
        self._targets = targets

    def encode(self, inputs: Inputs) -> ItemStates:
        return ItemStates(*[np.zeros((len(inputs.ids), self._targets), np.float32)] * len(ItemStates._fields))

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return states.pointwise[rows]

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        return states.pointwise[rows], KVCache.allocate(len(rows), rows.shape[1], self.cache_widths)


def build_in_order(layout: Layout, candidates: Candidates, places: np.ndarray, page_size: int | None) -> Placed:
    """`places` [rows] is each row's place in the other ranker's list, from 0. A boost acts on one over its rank."""
    targets = len(layout.targets)
    constraints = candidates.constraints
    if len(candidates.lengths) == 1 and not constraints.rules and (constraints.pinned_slots == UNPINNED).all():
        return _sorted_page(constraints, places, page_size, targets)
    scorer = Scorer(_Indifferent(targets), layout, PositionBias(np.zeros((1, targets)), np.ones(1)), PairEffects())
    weights = np.zeros((len(places), targets))
    weights[:, 0] = candidates.constraints.boosts / (places + 1)
    by_place = replace(candidates, value_weights=weights, charge=None, factors=RowFactors())
    return build_pages(scorer, by_place, Search(page_size, depth=1))


def _sorted_page(constraints: Constraints, places: np.ndarray, page_size: int | None, targets: int) -> Placed:
    """Where no rule constrains the order, no search is needed."""
    eligible = np.flatnonzero(~constraints.excluded)
    rows = eligible[np.argsort(-constraints.boosts[eligible] / (places[eligible] + 1), kind="stable")][:page_size]
    zeros = np.zeros((len(rows), targets))
    never = np.zeros(len(rows), bool)
    return Placed(rows, np.arange(len(rows)), zeros, zeros, zeros, np.full(len(rows), None, object), never, never)
