"""Tree peers for the simulated shops. They get slaterank's inputs, and whatever slaterank fits after its training.

That is the position bias, the prior on the upstream rank with its slope, the pair effects and the competition charge.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.common import tuning_candidates
from benchmarks.costs import Cost, called_apart
from benchmarks.tree_pages import NO_RULE, Candidates, Diversity, Logits, Peer, shown_context
from benchmarks.trees import Features, Grid, Predict, Table, Task, lightgbm, xgboost
from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.pair_fitting import fit_pairs_and_repeats
from slaterank.corrections.position_bias import PositionBias
from slaterank.corrections.protocol import ChargeRule
from slaterank.corrections.rank_prior import fit_tail_slope, slope_of_top_ranks
from slaterank.corrections.scored_log import ScoredRows
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Inputs
from slaterank.logs.pages import page_starts
from slaterank.preparation.prepared import Prepared
from slaterank.simulation.truth import Truth
from slaterank.simulation.world import World

_GRID = Grid(depths=(3, 5), leaf_rows=(100, 1_000), rate=0.08)
_CONTEXT_GRID = Grid(depths=(3, 5), leaf_rows=(500,), rate=0.08)
LARGE_GRID = Grid(depths=(3, 5), leaf_rows=(500,), rate=0.1)
_TUNING_REQUESTS = 400
_RULE_COLUMNS = {"fatigue": ("brand", "category")}
_PENALTIES = list(product((0.05, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0), (0, 0.1, 0.25)))
_DECAYS = (0.5, 0.7, 0.9)
_ORDER_GAINS = (3, 7, 15)  # LambdaMART's, by the tercile of the price. A click gains 1


Fit = Callable[[Task, Task], Predict]


class Fitted(NamedTuple):
    predict: Predict
    cost: Cost | None = None  # if it was fitted in a process of its own


class Variant(NamedTuple):
    peer: Peer
    pages: pl.DataFrame
    rule: Diversity = NO_RULE


class Requests(Candidates):
    """A simulated shop's, with their truth."""

    def __init__(self, shop: Path | World, encoder: Encoder, features: Features, candidates: pl.DataFrame) -> None:
        table = Table.of_source(encoder, candidates, shown=False)
        self.truth = Truth(shop, candidates)
        offers = table.ids.join(candidates, ["page_id", "item_id"], maintain_order="left")
        ranks = offers["upstream_rank"].to_numpy()
        places = np.arange(table.lengths.max())
        by_rank = np.lexsort((ranks, table.page))
        rows = by_rank[page_starts(table.lengths)[:, None] + np.minimum(places, table.lengths[:, None] - 1)]

        x = features.engineered(table)[rows.ravel()]
        prices = offers["price"].to_numpy()[rows]
        real = places < table.lengths[:, None]
        super().__init__(encoder.layout, table.inputs.take(rows), x, prices, real, self.truth.page_size)
        self.ids = table.ids[rows.ravel()]
        self.raw = features.raw(table)[rows.ravel()]
        self.is_on_live_page = ranks[rows] <= self.page_size

    def pages(
        self, logits: Logits, rule: Diversity = NO_RULE, live_page_only: bool = False, amounts: np.ndarray | None = None
    ) -> pl.DataFrame:
        allowed = self.real & (self.is_on_live_page | (not live_page_only))
        return self._table(self.placed(logits, rule, allowed, self.prices if amounts is None else amounts))

    def sorted_pages(self, scores: np.ndarray) -> pl.DataFrame:
        order = np.argsort(-np.where(self.real, scores.reshape(self.real.shape), -np.inf), axis=1)
        return self._table(order[:, : self.page_size])

    def _table(self, page: np.ndarray) -> pl.DataFrame:
        rows = page + np.arange(len(page))[:, None] * self.real.shape[1]
        ranks = np.tile(np.arange(page.shape[1]) + 1, len(page))
        return self.truth.on_page(self.ids[rows.ravel()].with_columns(rank=ranks))


class TreePeers:
    """`encoder` and `theta` are those of slaterank's model of the same log. None of its weights is used."""

    def __init__(self, shop: Path | World, data: Prepared, encoder: Encoder, theta: np.ndarray, seed: int = 0) -> None:
        self._shop = shop
        self._encoder = encoder
        self._theta = theta
        self._seed = seed
        self._last_day = len(data.days)
        self._parts = Table.train_and_valid(data)
        self.features = Features(encoder.layout, self._parts[0])
        self._xs = [self.features.engineered(part) for part in self._parts]

    def requests(self, candidates: pl.DataFrame) -> Requests:
        return Requests(self._shop, self._encoder, self.features, candidates)

    def peers(
        self, with_context: bool, with_xgboost: bool = False, grid: Grid = _GRID, is_large: bool = False
    ) -> Iterator[tuple[str, Peer]]:
        """If the log `is_large`, only those with the measured position bias, each fitted in a process of its own."""
        categorical = self.features.categorical()
        falling = self.features.rank_column
        boosted = partial(lightgbm, categorical=categorical, grid=grid, seed=self._seed, falling=falling)
        order = self._order_model(boosted, self._xs, is_large)
        slots = [part.slots[:, None].astype(np.float32) for part in self._parts]
        if len(self._theta) > 1:
            yield "LightGBM with θ", self._peer(boosted, order, self._theta)
        if not is_large:
            yield "LightGBM with the slot", self._peer(boosted, order, np.ones(1), "slot", slots)
        if self._encoder.layout.upstream_rank and not is_large:
            yield "LightGBM", self._peer(boosted, order, np.ones(1))
        if with_xgboost:
            other = partial(xgboost, grid=_GRID, seed=self._seed)
            order = self._order_model(other, self._xs)
            yield "XGBoost with the slot", self._peer(other, order, np.ones(1), "slot", slots)
        if with_context:
            above = [shown_context(self._encoder.layout, part) for part in self._parts]
            with_above = [*categorical, self._xs[0].shape[1]]
            told = partial(boosted, categorical=with_above, grid=grid if is_large else _CONTEXT_GRID)
            xs = list(map(np.column_stack, zip(self._xs, above, strict=True)))
            order = self._order_model(told, xs, is_large)
            del xs
            yield "LightGBM told the items above", self._peer(told, order, self._theta, "above", above)

    def lambdamart(self, requests: Requests) -> pl.DataFrame:
        """What a team has today: graded labels, and the log's and the catalogue's columns as they are.

        Each page's rows are shuffled. LightGBM's NDCG breaks ties by their order, and so would stop at the first tree.
        """
        tasks = []
        for part in self._parts:
            price_levels = part.inputs.numbers[:, self._encoder.layout.declared["price"].start]
            order_gains = np.take(_ORDER_GAINS, (len(_ORDER_GAINS) * price_levels).astype(int), mode="clip")
            gains = np.where(part.positives[:, 1], order_gains, part.positives[:, 0])
            rows = np.lexsort((np.random.default_rng(0).random(len(gains)), part.page))
            tasks.append(Task(self.features.raw(part)[rows], gains[rows], part.lengths))
        return requests.sorted_pages(lightgbm(*tasks, self.features.categorical(), _GRID, self._seed)(requests.raw))

    def variants(
        self, test: Requests, preset: str, has_context: bool, charge: ChargeRule, large_grid: Grid | None = None
    ) -> dict[str, Variant]:
        """Where shoppers tire of repeats, each peer also gets a rule that is tuned on the true GMV."""
        columns = _RULE_COLUMNS.get(preset, NO_RULE.columns)
        tuning = self.requests(tuning_candidates(self._shop, self._last_day, _TUNING_REQUESTS))
        all_rules = [Diversity(columns, penalties, decay) for penalties, decay in product(_PENALTIES, _DECAYS)]
        near_the_last = all_rules
        found = {}
        for name, peer in self.peers(has_context, preset == "shop", large_grid or _GRID, bool(large_grid)):
            logits = test.logits(peer)
            found[name] = Variant(peer, test.pages(logits))
            if any(charge):
                amounts = test.charged_amounts(logits, self._theta, charge)
                found[f"{name}, charged"] = Variant(peer, test.pages(logits, amounts=amounts))
            if self._encoder.layout.upstream_rank and peer.sees != "above":
                found[f"{name}, on the live page's items"] = Variant(peer, test.pages(logits, live_page_only=True))
            if has_context:
                # Trees that see the items above are scored anew for each rule, so theirs is sought near the last best.
                rules = near_the_last if peer.sees == "above" else all_rules
                tuned = tuning.logits(peer)
                best = max(rules, key=lambda rule: tuning.truth.expected(tuning.pages(tuned, rule))["gmv"].mean())
                found[f"{name}, and a tuned rule"] = Variant(peer, test.pages(logits, best), best)
                weaker = [tuple(share * np.array(best.penalties)) for share in (0.15, 0.3, 0.5, 0.75, 1)]
                near_the_last = [best._replace(penalties=penalties) for penalties in weaker]
        return found

    def _order_model(self, fit: Fit, xs: list[np.ndarray], is_apart: bool = False) -> Fitted:
        clicked = [part.positives[:, 0] for part in self._parts]
        tasks = [Task(x[rows], part.positives[rows, 1]) for x, part, rows in zip(xs, self._parts, clicked, strict=True)]
        return _fitted(fit, tasks, is_apart)

    def _peer(
        self, fit: Fit, order: Fitted, theta: np.ndarray, sees: str = "", more: list[np.ndarray] | None = None
    ) -> Peer:
        tasks = []
        for at, (x, part) in enumerate(zip(self._xs, self._parts, strict=True)):
            examination = theta.take(part.slots, mode="clip") if len(theta) > 1 else None
            tasks.append(Task(np.column_stack([x, more[at]]) if more else x, part.positives[:, 0], None, examination))
        click = _fitted(fit, tasks, is_apart=order.cost is not None)
        del tasks
        peer = Peer(click.predict, order.predict, sees, PositionBias(np.zeros((1, 2)), theta))
        if order.cost:
            peer.cost = click.cost.then(order.cost)

        layout = self._encoder.layout
        examples = self._parts[0].examples
        rows = ScoredRows.of(layout, examples, peer.logits(self._xs[0], more[0] if more else None), peer.bias)
        if self._encoder.statistics.rank_prior:

            def logits_of(inputs: Inputs) -> np.ndarray:
                x = self.features.engineered(Table(inputs, np.array([len(inputs.ids)])))
                return peer.logits(x, more[0][: len(x)] if sees == "above" else None)

            of_top_ranks = slope_of_top_ranks(self._encoder, examples, logits_of)
            peer.tail_slope, _ = fit_tail_slope(self._encoder, rows, np.zeros(2), of_top_ranks, EarlierSums())
        peer.pair_effects = PairEffects(*fit_pairs_and_repeats(layout, rows, EarlierSums())[:2])
        return peer


def _fitted(fit: Fit, tasks: list[Task], is_apart: bool) -> Fitted:
    return Fitted(*called_apart(partial(fit, *tasks))) if is_apart else Fitted(fit(*tasks))
