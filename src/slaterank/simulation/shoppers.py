"""How simulated shoppers click and order: the truth that models are graded against."""

from dataclasses import dataclass

import numpy as np

from slaterank.simulation.world import World

Actions = dict[str, np.ndarray]  # per column of the log, [pages, slots]


@dataclass
class Visits:
    """Requests [pages] and the offers in them [pages, candidates]."""

    user: np.ndarray
    day: np.ndarray
    item: np.ndarray
    price: np.ndarray
    relevance: np.ndarray
    is_offered: np.ndarray | None = None  # false for the padding of lists that are shorter than others
    wanted_category: np.ndarray | None = None  # [pages]: what the query means


class Shoppers:
    """A shopper looks at lower slots less often, and judges an offer against those above it in four ways.

    - A category that was just seen is less interesting.
    - So is a seller that was.
    - Dearer items above make an offer look like a bargain.
    - An offer is beaten when one above is of its category, cheaper and better rated. No single column shows this.
    """

    def __init__(self, world: World, visits: Visits) -> None:
        w = world
        item = visits.item
        user = visits.user[:, None]
        self.price = visits.price
        self.is_offered = np.ones(item.shape, bool) if visits.is_offered is None else visits.is_offered
        self._log_price = np.log(visits.price)
        self._category = w.category[item]
        self._shop = w.shop[item]
        self._rating = w.rating[item]
        self.taste = (w.style[item] * w.taste[user]).sum(-1)
        remembered = np.arange(w.history.shape[1]) < w.history_length[user][..., None]
        revisit = ((w.history[user] == item[..., None]) & remembered).any(-1)
        trend = np.sin(2 * np.pi * visits.day[:, None] / 120 + w.category_phase[self._category])
        discount = 1 - visits.price / w.list_price[item]
        stretch = self._log_price - w.budget[user]
        self.interest = (
            -1.5
            + w.country_clicks[w.country[user]]
            + 0.45 * w.quality[item]
            + 1.6 * (visits.relevance - 0.6)
            + 0.7 * self.taste
            + 1.2 * discount
            + 0.8 * revisit
            + 0.12 * trend
            - 0.15 * stretch**2
        )
        self.intent = (
            -0.9
            + w.country_orders[w.country[user]]
            + 0.3 * w.quality[item]
            + 0.25 * w.shop_service[self._shop]
            + 0.3 * w.free_shipping[item]
            - 0.35 * stretch
        )

    def rates(self, offers: np.ndarray, above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """P(click) and P(order) of `offers` [pages, n] in the slot below `above` [pages, slot]. Both are indices."""
        pages = np.arange(len(offers))[:, None]
        slot = above.shape[1]
        interest = self.interest[pages, offers]
        intent = self.intent[pages, offers]
        if slot:

            def gap(values: np.ndarray) -> np.ndarray:
                return values[pages, above][:, None, :] - values[pages, offers][:, :, None]

            decay = 0.7 ** np.arange(slot)[::-1]
            alike = gap(self._category) == 0
            dearer = gap(self._log_price)
            beaten = (alike & (dearer < 0) & (gap(self._rating) > 0)).any(-1)
            interest = interest - 0.55 * (alike @ decay) - 0.3 * ((gap(self._shop) == 0) @ decay)
            intent = intent + 0.25 * np.tanh(dearer.mean(-1)) - 0.35 * beaten
        click = (1 + 0.15 * slot) ** -0.8 * sigmoid(interest)
        return click, click * sigmoid(intent)

    def shown(self, page: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """P(click) and P(order) of every slot of `page` [pages, slots]."""
        slots = [self.rates(page[:, [slot]], page[:, :slot]) for slot in range(page.shape[1])]
        return np.hstack([click for click, _ in slots]), np.hstack([order for _, order in slots])

    def outcomes(self, page: np.ndarray, rng: np.random.Generator) -> Actions:
        """Clicks and orders, drawn for `page` [pages, slots]."""
        click, order = self.shown(page)
        uniform_draws = rng.random(page.shape)
        return {"click": uniform_draws < click, "order": uniform_draws < order}

    def amounts(self) -> dict[str, np.ndarray]:
        """What an order of each offer [pages, candidates] is expected to bring."""
        return {"gmv": self.price}

    def live_scores(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """What the live ranker sorts by [pages, candidates], and the columns that it logs."""
        click_score = self.interest + rng.normal(0, 0.6, self.price.shape)
        order_score = self.intent + rng.normal(0, 0.5, self.price.shape)
        scores = click_score + 0.6 * order_score + 0.6 * self._log_price + 0.8 * rng.gumbel(size=self.price.shape)
        logged = {
            "upstream_ctr": np.round(0.1 * sigmoid(click_score), 5),
            "upstream_cvr": np.round(0.01 * sigmoid(order_score), 6),
        }
        return scores, logged

    def expected(self, page: np.ndarray, is_shown: np.ndarray | bool = True) -> dict[str, np.ndarray]:
        """True expected clicks, orders and money per page. `is_shown` is false below the end of a shorter page."""
        click, order = (rates * is_shown for rates in self.shown(page))
        money = {
            name: (order * np.take_along_axis(amounts, page, 1)).sum(1) for name, amounts in self.amounts().items()
        }
        return {"clicks": click.sum(1), "orders": order.sum(1), **money}

    def sorted_page(self, size: int) -> np.ndarray:
        """The page by true stand-alone GMV: the best that a ranker blind to context can aim at."""
        return np.argsort(-self._gmv(np.zeros((len(self.price), 0), int)), axis=1, kind="stable")[:, :size]

    def greedy_page(self, size: int) -> np.ndarray:
        """The page that takes, slot by slot, the offer with the highest true GMV given those above."""
        page = np.zeros((len(self.price), 0), int)
        for _ in range(size):
            gmv = self._gmv(page)
            np.put_along_axis(gmv, page, -1, 1)
            page = np.column_stack([page, gmv.argmax(1)])
        return page

    def _gmv(self, above: np.ndarray) -> np.ndarray:
        offers = np.broadcast_to(np.arange(self.price.shape[1]), self.price.shape)
        return self.price * self.rates(offers, above)[1] * self.is_offered


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))
