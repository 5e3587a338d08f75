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
from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.pair_fitting import fit_pairs_and_repeats
from slaterank.corrections.position_bias import PositionBias
from slaterank.corrections.protocol import ChargeRule
from slaterank.corrections.rank_prior import fit_tail_slope, slope_of_top_ranks
from slaterank.corrections.scored_log import ScoredRows
from slaterank.decoding.backend import stacks
from slaterank.decoding.charge import FLOOR, ROUNDS
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.pages import page_starts
from slaterank.nn.relations import DECAYS
from slaterank.preparation.prepared import Prepared
from slaterank.simulation.truth import Truth
from slaterank.simulation.world import World

_GRID = Grid(depths=(3, 5), leaf_rows=(100, 1_000), rate=0.08)
LARGE_GRID = Grid(depths=(3, 5), leaf_rows=(500,), rate=0.1)
_TUNING_REQUESTS = 400
_RULE_COLUMNS = {"fatigue": ("brand", "category")}  # elsewhere the category and the seller
_RULES = list(product((0.05, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0), (0, 0.1, 0.25), (0.5, 0.7, 0.9)))  # penalties, and decay
_ORDER_GAINS = (3, 7, 15)  # LambdaMART's, by the tercile of the price. A click gains 1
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

    def __init__(self, shop: Path | World, encoder: Encoder, features: Features, candidates: pl.DataFrame) -> None:
        table = Table.of_source(encoder, candidates, shown=False)
        self.truth = Truth(shop, candidates)
        self.layout = encoder.layout
        offers = table.ids.join(candidates, ["page_id", "item_id"], maintain_order="left")
        ranks = offers["upstream_rank"].to_numpy()
        places = np.arange(table.lengths.max())
        by_rank = np.lexsort((ranks, table.page))
        rows = by_rank[page_starts(table.lengths)[:, None] + np.minimum(places, table.lengths[:, None] - 1)]

        self.real = places < table.lengths[:, None]
        self.ids = table.ids[rows.ravel()]
        self.inputs = table.inputs.take(rows)
        self.x = features.engineered(table)[rows.ravel()]
        self.raw = features.raw(table)[rows.ravel()]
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
            logits = alone
            if logits is None and (logits := known.get(page.tobytes())) is None:
                above = Inputs(*(np.take_along_axis(array, page[..., None], 1) for array in self.inputs))
                logits = peer.logits(self.x, context(self.layout, self.inputs, above).reshape(len(self.x), -1))
                known[page.tobytes()] = logits
            pairs = peer.pair_effects.below(categories, np.take_along_axis(categories, page[..., None], 1))
            return logits.reshape(*self.real.shape, -1) + tail + pairs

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
        names = [key.name for key in self.layout.above_keys]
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
        return self._table(page)

    def sorted_pages(self, scores: np.ndarray) -> pl.DataFrame:
        order = np.argsort(-np.where(self.real, scores.reshape(self.real.shape), -np.inf), axis=1)
        return self._table(order[:, : self.truth.page_size])

    def charged_amounts(self, logits: Logits, theta: np.ndarray, rule: ChargeRule) -> np.ndarray:
        """slaterank's charge for competition, on the trees' own probabilities."""
        rates = np.exp(-np.logaddexp(0, -logits(np.zeros((len(self.prices), 0), int))).sum(axis=2)) * self.real
        attention = theta.take(np.arange(self.truth.page_size), mode="clip")
        amounts = self.prices
        for _ in range(ROUNDS):
            page = np.argsort(-rates * amounts, axis=1)[:, : len(attention)]
            orders = np.take_along_axis(rates, page, 1) * attention
            per_order = (orders * np.take_along_axis(self.prices, page, 1)).sum(axis=1) / orders.sum(axis=1)
            competition = np.maximum(rule.competition, rule.exclusivity * np.minimum(orders.sum(axis=1), 1))
            amounts = np.maximum(self.prices - (competition * per_order)[:, None], FLOOR * self.prices)
        return amounts

    def _table(self, page: np.ndarray) -> pl.DataFrame:
        rows = page + np.arange(len(page))[:, None] * self.real.shape[1]
        ranks = np.tile(np.arange(page.shape[1]) + 1, len(page))
        return self.truth.on_page(self.ids[rows.ravel()].with_columns(rank=ranks))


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


class TreePeers:
    """`encoder` and `theta` are those of slaterank's model of the same log. None of its weights is used."""

    def __init__(self, shop: Path | World, data: Prepared, encoder: Encoder, theta: np.ndarray, seed: int = 0) -> None:
        self._shop = shop
        self._encoder = encoder
        self._theta = theta
        self._seed = seed
        self._last_day = len(data.days)
        self._parts = Table.train_and_valid(data)
        self._features = Features(encoder.layout, self._parts[0])
        self._xs = [self._features.engineered(part) for part in self._parts]

    def requests(self, candidates: pl.DataFrame) -> Requests:
        return Requests(self._shop, self._encoder, self._features, candidates)

    def peers(
        self, with_context: bool = True, with_xgboost: bool = False, grid: Grid = _GRID, only_with_theta: bool = False
    ) -> Iterator[tuple[str, Peer]]:
        categorical = self._features.categorical()
        boosted = partial(
            lightgbm, categorical=categorical, grid=grid, seed=self._seed, falling=self._features.rank_column
        )
        order = self._order_model(boosted, self._xs)
        slots = [part.slots[:, None].astype(np.float32) for part in self._parts]
        if len(self._theta) > 1:
            yield "LightGBM with θ", self._peer(boosted, order, self._theta)
        if not only_with_theta:
            yield "LightGBM with the slot", self._peer(boosted, order, np.ones(1), "slot", slots)
        if self._encoder.layout.upstream_rank and not only_with_theta:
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
            tasks.append(Task(self._features.raw(part)[rows], gains[rows], part.lengths))
        return requests.sorted_pages(lightgbm(*tasks, self._features.categorical(), _GRID, self._seed)(requests.raw))

    def pages(
        self, test: Requests, preset: str, has_context: bool, charge: ChargeRule, is_large: bool = False
    ) -> dict[str, pl.DataFrame]:
        """Each variant's pages. Where shoppers tire of repeats, also under a rule that is tuned on the true GMV.

        A log that `is_large` gets a smaller grid, and only the variants that are given the measured position bias.
        """
        columns = _RULE_COLUMNS.get(preset, ("category", "shop_id"))
        tuning = self.requests(tuning_candidates(self._shop, self._last_day, _TUNING_REQUESTS))
        results = {}
        rules = _RULES
        for name, peer in self.peers(
            has_context, preset == "shop", LARGE_GRID if is_large else _GRID, only_with_theta=is_large
        ):
            logits = test.logits(peer)
            results[name] = test.pages(logits)
            if any(charge):
                amounts = test.charged_amounts(logits, self._theta, charge)
                results[f"{name}, charged"] = test.pages(logits, amounts=amounts)
            if self._encoder.layout.upstream_rank and peer.sees != "above":
                results[f"{name}, on the live page's items"] = test.pages(logits, live_page_only=True)
            if has_context:
                tuned = tuning.logits(peer)
                tried = rules if peer.sees == "above" else _RULES
                earned = [tuning.truth.expected(tuning.pages(tuned, rule, columns))["gmv"].mean() for rule in tried]
                first, second, decay = best = tried[np.argmax(earned)]
                results[f"{name}, and a tuned rule"] = test.pages(logits, best, columns)
                # Trees that see the items above are scored anew for each rule, so theirs is sought near this one.
                rules = [(share * first, share * second, decay) for share in (0.15, 0.3, 0.5, 0.75, 1)]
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
        rows = ScoredRows.of(layout, examples, peer.logits(self._xs[0], more[0] if more else None), peer.bias)
        if self._encoder.statistics.rank_prior:

            def logits_of(inputs: Inputs) -> np.ndarray:
                x = self._features.engineered(Table(inputs, np.array([len(inputs.ids)])))
                return peer.logits(x, more[0][: len(x)] if sees == "above" else None)

            of_top_ranks = slope_of_top_ranks(self._encoder, examples, logits_of)
            peer.tail_slope, _ = fit_tail_slope(self._encoder, rows, np.zeros(2), of_top_ranks, EarlierSums())
        peer.pair_effects = PairEffects(*fit_pairs_and_repeats(layout, rows, EarlierSums())[:2])
        return peer
