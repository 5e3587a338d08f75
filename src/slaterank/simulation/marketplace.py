"""A shop for the daily loop: variants, two surfaces, products that come and go, a sale day, guests and rare orders.

Each product has an appeal that no column holds, and the live ranker knows little beyond the columns. So a model keeps
its lead only while it learns from new days.
"""

import numpy as np

from slaterank.simulation.shoppers import Shoppers, Visits, sigmoid
from slaterank.simulation.world import World

_SALE_EVERY = 30  # days
_FIRST_SALE = 19
SALE_DISCOUNT = 0.25
_TREND_DAYS = 36  # that a category's fashion takes to come round
_SECOND_VARIANT = 0.4  # the factor on clicks, once a variant of the same product stands above
_GUESTS = 3  # one shopper in so many


def is_sale(day: np.ndarray | int) -> np.ndarray:
    return np.asarray(day) % _SALE_EVERY == _FIRST_SALE


def is_guest(user: np.ndarray) -> np.ndarray:
    return user % _GUESTS == 1


def is_cart(user: np.ndarray, day: np.ndarray) -> np.ndarray:
    """The other surface is search."""
    return (user * 7 + day) % 4 == 0


class MarketShoppers(Shoppers):
    def __init__(self, world: World, visits: Visits) -> None:
        super().__init__(world, visits)
        item = visits.item
        user = visits.user[:, None]
        day = visits.day[:, None]
        self._product = world.product[item]
        self._relevance = visits.relevance
        self._discount = 1 - visits.price / world.list_price[item]
        self._in_cart = is_cart(user, day)
        stretch = self._log_price - world.budget[user]
        trend = np.sin(2 * np.pi * day / _TREND_DAYS + world.category_phase[self._category])
        self.interest = (
            -2.9
            + 0.7 * world.appeal[item]
            + 0.3 * world.quality[item]
            + np.where(self._in_cart, 0.5, 2.0) * (visits.relevance - 0.6)
            + 0.6 * self.taste
            + 0.8 * self._discount
            + 0.3 * trend
            + 0.2 * is_sale(day)
        )
        self.intent = (
            -3.5
            + 0.3 * world.appeal[item]
            + 0.3 * world.free_shipping[item]
            - np.where(self._in_cart, 0.8, 0.4) * stretch
            + 0.7 * is_sale(day)
        )

    def live_scores(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        known = 2.0 * self._relevance + 1.0 * self._rating + 0.8 * self._discount + 0.3 * self._log_price
        return known + rng.normal(0, 0.25, self.price.shape), {}

    def rates(self, offers: np.ndarray, above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pages = np.arange(len(offers))[:, None]
        examined = (1.0 + above.shape[1]) ** -np.where(self._in_cart, 0.6, 0.4)
        is_repeat = (self._product[pages, above][:, None, :] == self._product[pages, offers][..., None]).any(axis=2)
        click = examined * np.where(is_repeat, _SECOND_VARIANT, 1) * sigmoid(self.interest[pages, offers])
        return click, click * sigmoid(self.intent[pages, offers])
