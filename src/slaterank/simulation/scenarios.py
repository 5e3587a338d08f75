"""Shops that are not shaped like our network, each with one difficulty of real logs.

In all of them the live ranker knows something that no column holds, and logs only its rank. Shoppers judge an offer by
thresholds and interactions, which suit trees.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from slaterank.simulation.shoppers import Actions, Shoppers, Visits, sigmoid
from slaterank.simulation.world import CATEGORIES_PER_DEPARTMENT, DEAR_CATEGORY, World

_BOREDOM = 0.55  # the factor on clicks, once two of the items just above share the offer's category
_BOREDOM_SLOTS = 3
_COMPLEMENT_LOGIT = 1.2
_DEAR_LOGIT = -2.5
_CASCADE_PATIENCE = 0.92  # the share of those who have not bought that go on to the next slot


@dataclass(frozen=True)
class Scenario:
    hidden: float = 0.5  # the spread, in logits, of what only the live ranker knows
    bias: float = 0.45  # slot k is examined with probability k ** -bias
    context: Literal["none", "boredom", "complements", "cascade"] = "boredom"
    click_logit: float = -2.6
    order_logit: float = -1.0
    live_noise: float = 0.45
    varies_by_seed: bool = False

    def drawn(self, seed: int) -> "Scenario":
        """So that nothing can be tuned to one setting of a shop."""
        if not self.varies_by_seed:
            return self
        hidden, bias, noise = np.random.default_rng([seed, 3]).uniform(0.7, 1.4, 3)
        return replace(self, hidden=self.hidden * hidden, bias=self.bias * bias, live_noise=self.live_noise * noise)


SCENARIOS = {
    "hidden": Scenario(hidden=1.1, click_logit=-3.0),
    "rare-orders": Scenario(click_logit=-3.2, order_logit=-3.2),
    "rare-no-context": Scenario(context="none", click_logit=-3.2, order_logit=-3.2),
    "weak-bias": Scenario(bias=0.1),
    "strong-bias": Scenario(bias=1.0),
    "cascade": Scenario(bias=0, context="cascade"),
    "complements": Scenario(context="complements"),
    "no-context": Scenario(context="none"),
    "ragged": Scenario(varies_by_seed=True),
    "top-of-100": Scenario(hidden=0.7, click_logit=-3.0, varies_by_seed=True),
    "top-of-1000": Scenario(click_logit=-3.3, varies_by_seed=True),
    "unequal-lists": Scenario(context="none", varies_by_seed=True),
    "choosing": Scenario(context="none", click_logit=-1.3, varies_by_seed=True),
    "forced-choice": Scenario(context="none", varies_by_seed=True),
    "pick-one": Scenario(context="none", varies_by_seed=True),
    "wide-prices": Scenario(context="none", varies_by_seed=True),
    "returns": Scenario(context="none", click_logit=-2.2, varies_by_seed=True),
}


class ScenarioShoppers(Shoppers):
    def __init__(self, world: World, visits: Visits) -> None:
        super().__init__(world, visits)
        self._scenario = scenario = SCENARIOS[world.preset].drawn(world.seed)
        item = visits.item
        user = visits.user[:, None]
        discount = 1 - visits.price / world.list_price[item]
        is_dear = self._log_price > world.budget[user] + 0.4
        hidden = scenario.hidden * _fixed_noise(user, item, visits.day[:, None])
        self.interest = (
            scenario.click_logit
            + hidden
            + 0.35 * world.quality[item]
            + 0.6 * (visits.relevance > 0.7)
            + 0.5 * (discount > 0.2)
            + 0.9 * np.maximum(self.taste, 0) * (world.age[user] < 45)
            - 0.6 * is_dear * (self._rating < 4.2)
        )
        self.intent = (
            scenario.order_logit
            + 0.4 * hidden
            + 0.4 * (world.shop_service[self._shop] > 0)
            + 0.5 * world.free_shipping[item] * ~is_dear
            - 0.5 * is_dear
        )
        if world.preset == "wide-prices":
            self.intent += _DEAR_LOGIT * (self._category == DEAR_CATEGORY)

    def live_scores(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A good ranker: it knows the true rates but for some noise. It underrates the price, and ignores context."""
        log_rate = np.log(sigmoid(self.interest) * sigmoid(self.intent))
        return log_rate + 0.5 * self._log_price + rng.normal(0, self._scenario.live_noise, self.price.shape), {}

    def rates(self, offers: np.ndarray, above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pages = np.arange(len(offers))[:, None]
        slot = above.shape[1]
        context = self._scenario.context
        interest = self.interest[pages, offers]
        offer_categories = self._category[pages, offers]
        examined = np.full(offers.shape, (1.0 + slot) ** -self._scenario.bias)
        categories_above = self._category[pages, above]
        if context == "boredom":
            repeats = (categories_above[:, None, -_BOREDOM_SLOTS:] == offer_categories[..., None]).sum(axis=2)
            examined *= np.where(repeats >= 2, _BOREDOM, 1)
        elif context == "complements" and slot:
            interest = interest + _COMPLEMENT_LOGIT * (categories_above[:, -1:] == _partner(offer_categories))
        elif context == "cascade":
            buys = sigmoid(self.interest[pages, above]) * sigmoid(self.intent[pages, above])
            examined *= (_CASCADE_PATIENCE * (1 - buys)).prod(axis=1, keepdims=True)
        click = examined * sigmoid(interest)
        return click, click * sigmoid(self.intent[pages, offers])

    def outcomes(self, page: np.ndarray, rng: np.random.Generator) -> Actions:
        if self._scenario.context != "cascade":
            return super().outcomes(page, rng)
        attraction, intent = (sigmoid(np.take_along_axis(logits, page, 1)) for logits in (self.interest, self.intent))
        uniform_draws = rng.random(page.shape)
        click = uniform_draws < attraction
        order = uniform_draws < attraction * intent
        stops = order | (rng.random(page.shape) > _CASCADE_PATIENCE)
        reaches = stops.cumsum(axis=1) - stops == 0
        return {"click": click & reaches, "order": order & reaches}


class ReturningShoppers(ScenarioShoppers):
    """An order may hold several units, and may come back. Each item has a margin of its own."""

    def __init__(self, world: World, visits: Visits) -> None:
        super().__init__(world, visits)
        self._extra_units = world.extra_units[visits.item]
        self._return_rate = world.return_rate[visits.item]
        self._margin = np.round(self.price * world.margin_rate[visits.item], 2)

    def amounts(self) -> dict[str, np.ndarray]:
        revenue = self.price * (1 + self._extra_units) * (1 - self._return_rate)
        return {"gmv": self.price, "revenue": revenue, "margin": self._margin}

    def live_scores(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return super().live_scores(rng)[0], {"margin": self._margin}

    def outcomes(self, page: np.ndarray, rng: np.random.Generator) -> Actions:
        outcomes = super().outcomes(page, rng)
        price, extra_units, return_rate = (
            np.take_along_axis(by_offer, page, 1) for by_offer in (self.price, self._extra_units, self._return_rate)
        )
        paid = np.round(outcomes["order"] * price * (1 + rng.poisson(extra_units)), 2)
        return outcomes | {"paid": paid, "revenue": paid * (rng.random(page.shape) >= return_rate)}


class TiringShoppers(Shoppers):
    """They tire of a brand, and compare an offer's price with those above. The live ranker logs its score."""

    def __init__(self, world: World, visits: Visits) -> None:
        super().__init__(world, visits)
        self._brand = world.brand[visits.item]
        self._fatigue, self._comparison = np.random.default_rng([world.seed, 3]).uniform([1.0, 0.3], [1.4, 0.5])

    def live_scores(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        scores = self.interest + 0.5 * self.intent + rng.normal(0, 0.4, self.price.shape)
        return scores, {"upstream_score": np.round(scores, 4)}

    def rates(self, offers: np.ndarray, above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pages = np.arange(len(offers))[:, None]
        slot = above.shape[1]
        interest = self.interest[pages, offers]
        if slot:
            is_same_brand = self._brand[pages, above][:, None, :] == self._brand[pages, offers][:, :, None]
            repeats = is_same_brand @ 0.6 ** np.arange(slot)[::-1]
            dearer = self._log_price[pages, offers] - self._log_price[pages, above].mean(axis=1, keepdims=True)
            interest = interest - self._fatigue * repeats - self._comparison * np.tanh(dearer)
        click = (1.0 + slot) ** -0.35 * sigmoid(interest)
        return click, click * sigmoid(self.intent[pages, offers])


def _partner(category: np.ndarray) -> np.ndarray:
    """The category, of the same department, that makes this one more attractive when it stands just above."""
    department, within = np.divmod(category, CATEGORIES_PER_DEPARTMENT)
    return department * CATEGORIES_PER_DEPARTMENT + (within + 1 + department % 3) % CATEGORIES_PER_DEPARTMENT


def _fixed_noise(user: np.ndarray, item: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Standard normal, and the same whenever the truth is computed again. The mixing is SplitMix64's."""
    bits = ((user * 10_007 + item) * 1_009 + day).astype(np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0x9E3779B97F4A7C15)):
        bits = (bits ^ (bits >> shift)) * np.uint64(multiplier)
    first = ((bits >> 32) + 0.5) / 2**32
    second = (bits & 0xFFFFFFFF) / 2**32
    return np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second)
