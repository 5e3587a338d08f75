"""Tree peers for the simulated shops. They get slaterank's inputs, and whatever slaterank fits after its training.

That is the position bias, the prior on the upstream rank with its slope, the pair effects and the competition charge.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import tuning_candidates
from benchmarks.trees import Features, Grid, Predict, Table, Task, lightgbm, xgboost
from slaterank.decoding.backend import stacks
from slaterank.decoding.pair_effects import PairEffects
from slaterank.decoding.scorer import PositionBias
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.pages import page_starts
from slaterank.model.ranker import Ranker
from slaterank.nn.relations import DECAYS
from slaterank.preparation.prepared import Prepared
from slaterank.simulation.truth import Truth
from slaterank.training.pair_effects import fit_pair_effects
from slaterank.training.rank_prior import fit_tail_slope, slope_of_top_ranks
from slaterank.training.residuals import ScoredRows

_GRID = Grid(depths=(3, 5), leaf_rows=(100, 1_000), rate=0.08)
_TUNING_REQUESTS = 400
_CONSIDERED = 120  # of a longer list, the live ranker's best
_RULE_COLUMNS = {"fatigue": ("brand", "category")}  # elsewhere the category and the seller
_RULES = list(product((0.05, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0), (0, 0.1, 0.25), (0.5, 0.7, 0.9)))  # penalties, and decay
_NO_RULE = (0.0, 0.0, 1.0)

Logits = Callable[[np.ndarray], np.ndarray]  # the candidates placed [pages, slot] -> [pages, candidates, targets]


@dataclass
class Peer:
    """A click model, and one of the order after it. Together they beat one model of the order."""

    click: Predict
    order: Predict
    sees: str  # "slot", "above" or "", beside the item's own inputs
    bias: PositionBias
    tail_slope: np.ndarray = field(default_factory=lambda: np.zeros(2))
    pair_effects: PairEffects = field(default_factory=PairEffects)

    def logits(self, x: np.ndarray, more: np.ndarray | None = None) -> np.ndarray:
        """Without `more`, for the first slot."""
        whole = np.column_stack([x, more]) if more is not None else np.pad(x, ((0, 0), (0, self.sees == "slot")))
        return np.column_stack([self.click(whole), self.order(whole if self.sees == "above" else x)])


class Requests:
    """Candidate lists as grids [pages, candidates], padded at the end."""

    def __init__(self, folder: Path, encoder: Encoder, features: Features, candidates: pl.DataFrame) -> None:
        table = Table.of_source(encoder, candidates, shown=False)
        self.truth = Truth(folder, candidates)
        self.layout = encoder.layout
        offers = table.ids.join(candidates, ["page_id", "item_id"], maintain_order="left")
        ranks = offers["upstream_rank"].to_numpy()
        places = np.arange(min(table.lengths.max(), _CONSIDERED))
        by_rank = np.lexsort((ranks, table.page))
        rows = by_rank[page_starts(table.lengths)[:, None] + np.minimum(places, table.lengths[:, None] - 1)]

        self.real = places < table.lengths[:, None]
        self.ids = table.ids[rows.ravel()]
        self.inputs = table.inputs.take(rows)
        self.x = features.engineered(table)[rows.ravel()]
        self.prices = offers["price"].to_numpy()[rows]
        self.is_on_live_page = ranks[rows] <= self.truth.page_size

    def logits(self, peer: Peer) -> Logits:
        rank = self.layout.upstream_rank
        tail = (self.inputs.numbers[..., [rank.start]] - 1).clip(0) * peer.tail_slope if rank else 0
        flat = Inputs(*(array.reshape(len(self.x), -1) for array in self.inputs))
        categories = peer.pair_effects.categories(flat, self.layout).reshape(*self.real.shape, -1)
        alone = None if peer.sees == "above" else peer.logits(self.x)
        known = {}

        def below(page: np.ndarray) -> np.ndarray:
            own = alone
            if own is None and (own := known.get(page.tobytes())) is None:
                above = Inputs(*(np.take_along_axis(array, page[..., None], 1) for array in self.inputs))
                own = peer.logits(self.x, context(self.layout, self.inputs, above).reshape(len(self.x), -1))
                known[page.tobytes()] = own
            pairs = peer.pair_effects.below(categories, np.take_along_axis(categories, page[..., None], 1))
            return own.reshape(*self.real.shape, -1) + tail + pairs

        return below

    def pages(
        self,
        logits: Logits,
        rule: tuple[float, float, float] = _NO_RULE,
        rule_columns: tuple[str, str] = ("category", "shop_id"),
        live_page_only: bool = False,
        amounts: np.ndarray | None = None,
    ) -> pl.DataFrame:
        """A greedy search. The rule is a fading penalty for each item above that has the same value in a column."""
        *penalties, decay = rule
        names = [own.name for own in self.layout.above_keys]
        keys = self.inputs.keys[..., [names.index(name) for name in rule_columns]]
        log_amounts = np.log(self.prices if amounts is None else amounts)
        free = self.real & (self.is_on_live_page | (not live_page_only))
        page = np.zeros((len(free), 0), int)
        for slot in range(self.truth.page_size):
            same = keys[:, :, None] == np.take_along_axis(keys, page[..., None], 1)[:, None]
            penalty = (same @ np.array(penalties)) @ decay ** np.arange(slot)[::-1]
            values = log_amounts - np.logaddexp(0, -logits(page)).sum(axis=2) - penalty
            page = np.column_stack([page, np.where(free, values, -np.inf).argmax(axis=1)])
            np.put_along_axis(free, page, False, 1)
        rows = page + np.arange(len(page))[:, None] * free.shape[1]
        ranks = np.tile(np.arange(page.shape[1]) + 1, len(page))
        return self.truth.on_page(self.ids[rows.ravel()].with_columns(rank=ranks))


def context(layout: Layout, own: Inputs, above: Inputs) -> np.ndarray:
    """For grids [pages, n, ·] below [pages, slot, ·]: the category just above, and the relations' inputs."""
    slot = above.keys.shape[1]
    columns = [own.start for own in layout.above_numbers]
    weights = np.array(DECAYS, np.float32)[:, None] ** np.arange(slot, dtype=np.float32)[::-1]
    alike = [own.keys[:, :, None] == above.keys[:, None]]
    for vector in layout.above_vectors:
        parts = [part.dense[..., vector.columns] for part in (own, above)]
        ours, theirs = (part / np.linalg.norm(part, axis=-1, keepdims=True) for part in parts)
        alike.append((ours @ theirs.transpose(0, 2, 1))[..., None])
    means = weights / weights.sum(1, keepdims=True).clip(1) @ above.numbers[..., columns]
    differences = (own.numbers[:, :, None, columns] - means[:, None]) * (slot > 0)
    relations = np.concatenate([weights @ np.concatenate(alike, -1), differences], -1).reshape(*own.keys.shape[:2], -1)
    category = np.zeros((*own.keys.shape[:2], 1))
    if slot:
        category += above.ids[:, -1:, [layout.declared["category"].start]]
    return np.concatenate([category, relations], -1, dtype=np.float32)


def shown_context(layout: Layout, table: Table) -> np.ndarray:
    """`context` of every logged row."""
    found = None
    for stack in stacks(table.lengths, 50_000):
        grids = table.inputs.take(stack.rows)
        slots = range(stack.rows.shape[1])
        own = np.hstack([context(layout, grids.take(np.s_[:, [at]]), grids.take(np.s_[:, :at])) for at in slots])
        found = np.zeros((len(table.slots), own.shape[2]), np.float32) if found is None else found
        found[stack.rows[stack.real]] = own[stack.real]
    return found


class TreePeers:
    """`ranker` is slaterank's model of the same log. Its encoder and its position bias are used, but no weight."""

    def __init__(self, folder: Path, data: Prepared, ranker: Ranker, seed: int = 0) -> None:
        self._folder = folder
        self._encoder = ranker.encoder
        self._theta = ranker.position_bias.examination
        self._seed = seed
        self._last_day = len(data.days)
        self._parts = Table.train_and_valid(data)
        self._features = Features(ranker.encoder.layout, self._parts[0])
        self._xs = [self._features.engineered(part) for part in self._parts]

    def requests(self, candidates: pl.DataFrame) -> Requests:
        return Requests(self._folder, self._encoder, self._features, candidates)

    def peers(self, with_context: bool = True, with_xgboost: bool = False) -> Iterator[tuple[str, Peer]]:
        categorical = self._features.categorical()
        boosted = partial(
            lightgbm, categorical=categorical, grid=_GRID, seed=self._seed, falling=self._features.rank_column
        )
        order = self._order_model(boosted, self._xs)
        slots = [part.slots[:, None].astype(np.float32) for part in self._parts]
        if len(self._theta) > 1:
            yield "LightGBM with θ", self._peer(boosted, order, self._theta)
        yield "LightGBM with the slot", self._peer(boosted, order, np.ones(1), "slot", slots)
        if self._encoder.layout.upstream_rank:
            yield "LightGBM", self._peer(boosted, order, np.ones(1))
        if with_xgboost:
            other = partial(xgboost, grid=_GRID, seed=self._seed)
            yield (
                "XGBoost with the slot",
                self._peer(other, self._order_model(other, self._xs), np.ones(1), "slot", slots),
            )
        if with_context:
            above = [shown_context(self._encoder.layout, part) for part in self._parts]
            told = partial(boosted, categorical=[*categorical, self._xs[0].shape[1]], grid=Grid((3, 5), (500,), 0.08))
            order = self._order_model(told, list(map(np.column_stack, zip(self._xs, above, strict=True))))
            yield "LightGBM told the items above", self._peer(told, order, self._theta, "above", above)

    def pages(self, candidates: pl.DataFrame, preset: str, has_context: bool) -> dict[str, pl.DataFrame]:
        """Each peer's pages. Where shoppers tire of repeats, also under a rule that is tuned on the true GMV."""
        test = self.requests(candidates)
        tuning = self.requests(tuning_candidates(self._folder, self._last_day, _TUNING_REQUESTS))
        columns = _RULE_COLUMNS.get(preset, ("category", "shop_id"))
        results = {}
        for name, peer in self.peers(has_context, with_xgboost=preset == "shop"):
            logits = test.logits(peer)
            results[name] = test.pages(logits)
            if peer.sees == "above":
                continue
            if self._encoder.layout.upstream_rank:
                results[f"{name}, on the live page's items"] = test.pages(logits, live_page_only=True)
            if has_context:
                tuned = tuning.logits(peer)
                earned = [tuning.truth.expected(tuning.pages(tuned, rule, columns))["gmv"].mean() for rule in _RULES]
                results[f"{name}, and a tuned rule"] = test.pages(logits, _RULES[np.argmax(earned)], columns)
        return results

    def _order_model(self, fit: Callable[[Task, Task], Predict], xs: list[np.ndarray]) -> Predict:
        clicked = [part.positives[:, 0] for part in self._parts]
        return fit(
            *(Task(x[rows], part.positives[rows, 1]) for x, part, rows in zip(xs, self._parts, clicked, strict=True))
        )

    def _peer(
        self,
        fit: Callable[[Task, Task], Predict],
        order: Predict,
        theta: np.ndarray,
        sees: str = "",
        more: list[np.ndarray] | None = None,
    ) -> Peer:
        tasks = []
        for at, (x, part) in enumerate(zip(self._xs, self._parts, strict=True)):
            examination = theta.take(part.slots, mode="clip") if len(theta) > 1 else None
            tasks.append(Task(np.column_stack([x, more[at]]) if more else x, part.positives[:, 0], None, examination))
        peer = Peer(fit(*tasks), order, sees, PositionBias(np.zeros((1, 2)), theta))

        layout = self._encoder.layout
        examples = self._parts[0].examples
        rows = ScoredRows.of(layout, examples, peer.logits(self._xs[0], more[0] if more else None))
        if self._encoder.statistics.rank_prior:

            def logits_of(inputs: Inputs) -> np.ndarray:
                x = self._features.engineered(Table(inputs, np.array([len(inputs.ids)])))
                return peer.logits(x, more[0][: len(x)] if sees == "above" else None)

            of_top_ranks = slope_of_top_ranks(self._encoder, examples, logits_of)
            peer.tail_slope, _ = fit_tail_slope(self._encoder, peer.bias, rows, np.zeros(2), of_top_ranks, {}, 0)
        peer.pair_effects, _ = fit_pair_effects(layout, peer.bias, rows, {}, 0)
        return peer
