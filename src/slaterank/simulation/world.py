"""The simulated shop's items, shoppers and queries, and the latent factors behind their columns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Preset = Literal[
    "shop",
    "reference",
    "hidden",
    "rare-orders",
    "rare-no-context",
    "weak-bias",
    "strong-bias",
    "cascade",
    "complements",
    "no-context",
    "ragged",
    "top-of-100",
    "top-of-1000",
    "unequal-lists",
    "fatigue",
    "choosing",
    "forced-choice",
    "pick-one",
    "wide-prices",
    "returns",
    "marketplace",
    "tastes",
]

COUNTRIES = np.array(["ID", "MY", "PH", "SG", "TH", "VN"])
DEPARTMENTS = np.array(["beauty", "electronics", "fashion", "grocery", "home", "sport"])
CATEGORIES_PER_DEPARTMENT = 6
ITEMS = 6_000
USERS = 20_000
QUERIES = 120
SHOPS = 150
BRANDS = 200
STYLE = 6
VARIANTS = 3  # of each product in the marketplace
_LIFE_DAYS = 24  # for which such a product is on offer
_RETURN_DAYS = 96  # after which it comes back
LAUNCH_DAYS = 400  # four in ten items arrive during this time


@dataclass(frozen=True)
class Size:
    """`page` and `candidates` are the most. Where a least is given, each request has a number between the two."""

    page: int
    candidates: int
    vector: int = 8
    shortest_page: int | None = None
    fewest_candidates: int | None = None
    scrolled: float = 0  # the share of logged pages that go on to the end of the list, or to `LONGEST_SCROLL`


LONGEST_SCROLL = 100
SIZES: dict[Preset, Size] = {
    "shop": Size(12, 40),
    "reference": Size(20, 100, vector=128),
    "ragged": Size(24, 80, shortest_page=8, scrolled=0.0005),
    "top-of-100": Size(20, 100, scrolled=0.0005),
    "top-of-1000": Size(20, 1_000, scrolled=0.0005),
    "unequal-lists": Size(16, 150, fewest_candidates=10),
    "fatigue": Size(10, 30),
    "forced-choice": Size(10, 10),
    "marketplace": Size(12, 48),
}
DEAR_CATEGORY = 0  # in `wide-prices` it costs so many times its department's price, and is seldom ordered
_DEAR_FACTOR = 50
_FEW_BRANDS = 4  # per department, in the shop whose shoppers tire of them


class World:
    def __init__(self, preset: Preset, seed: int) -> None:
        self.preset = preset
        self.seed = seed
        self.size = SIZES.get(preset, SIZES["shop"])
        rng = np.random.default_rng([seed, 0])
        categories = len(DEPARTMENTS) * CATEGORIES_PER_DEPARTMENT

        self.category_price = rng.normal(3.2, 0.25, categories)
        self.category_phase = rng.uniform(0, 2 * np.pi, categories)
        if preset == "wide-prices":  # each department has a scale of its own, from about 8 to about 1,200
            self.category_price += np.repeat(np.linspace(-1.1, 3.9, len(DEPARTMENTS)), CATEGORIES_PER_DEPARTMENT)
            self.category_price[DEAR_CATEGORY] += np.log(_DEAR_FACTOR)
        self.shop_service = rng.normal(size=SHOPS)
        self.shop_size = rng.lognormal(8, 1.5, SHOPS)
        self.country_clicks, self.country_orders = rng.normal(0, 0.15, (2, len(COUNTRIES)))

        self.category = rng.integers(categories, size=ITEMS)
        self.department = self.category // CATEGORIES_PER_DEPARTMENT
        self.brand = (self.category * 5 + rng.integers(8, size=ITEMS)) % BRANDS
        self.shop = (self.department * 25 + (25 * rng.random(ITEMS) ** 2).astype(int)) % SHOPS
        self.quality = rng.normal(size=ITEMS)
        self.rating = np.round(np.clip(4.1 + 0.3 * (self.quality + rng.normal(0, 0.25, ITEMS)), 1, 5), 2)
        self.list_price = np.exp(self.category_price[self.category] + rng.normal(0, 0.55, ITEMS))
        self.free_shipping = rng.random(ITEMS) < 0.35
        self.style = _unit(rng.normal(size=(ITEMS, STYLE)))
        is_on_offer = rng.random(ITEMS) < 0.6
        self.launch = np.where(is_on_offer, -rng.integers(1, 700, ITEMS), rng.integers(LAUNCH_DAYS, size=ITEMS))

        self.country = rng.choice(len(COUNTRIES), USERS, p=[0.3, 0.14, 0.16, 0.08, 0.17, 0.15])
        self.age = rng.integers(18, 66, USERS)
        self.budget = 3.2 + 0.008 * (self.age - 40) + rng.normal(0, 0.35, USERS)
        self.taste = _unit(rng.normal(size=(USERS, STYLE)))
        old = np.flatnonzero(self.launch < 0)[rng.integers((self.launch < 0).sum(), size=(USERS, 12, 8))]
        liking = np.einsum("uhcs,us->uhc", self.style.astype(np.float32)[old], self.taste.astype(np.float32))
        self.history = np.take_along_axis(old, liking.argmax(-1)[..., None], -1)[..., 0]
        self.history_length = np.minimum(rng.poisson(8, USERS) * (rng.random(USERS) > 0.1), 12)

        self.query_category = rng.integers(categories, size=QUERIES)
        self.query_searches = rng.lognormal(9, 1, QUERIES)

        # What the shop's embedding models make of style and taste. Drawn last, since their size is the preset's.
        self.lens = np.linalg.qr(rng.normal(size=(self.size.vector, STYLE)))[0].T
        self.image_lens = rng.normal(size=(STYLE, self.size.vector))
        if preset == "fatigue":
            self.brand = self.department * _FEW_BRANDS + (_FEW_BRANDS * rng.random(ITEMS) ** 1.5).astype(int)

        # Some categories sell in threes, and some mostly come back. A few items are sold at a loss.
        self.extra_units = np.where(rng.random(categories) < 0.25, 2.0, 0.1)[self.category]
        returns = rng.normal(-1.8, 1.1, categories)[self.category] + 0.5 * self.style[:, 0] + rng.normal(0, 0.4, ITEMS)
        self.return_rate = 1 / (1 + np.exp(-returns))
        self.margin_rate = rng.normal(0.2, 0.14, ITEMS)
        self.product = np.arange(ITEMS) // VARIANTS
        self.appeal = rng.normal(size=ITEMS)[self.product]
        if preset == "marketplace":
            first_variant = self.product * VARIANTS
            for name in ("category", "department", "brand", "shop", "quality", "rating", "list_price", "style"):
                setattr(self, name, getattr(self, name)[first_variant])
            self.launch = -rng.integers(_RETURN_DAYS, size=ITEMS)[self.product]

    def days_listed(self, day: int) -> np.ndarray:
        """[items]. It is negative for one that is not on offer."""
        days = day - self.launch
        if self.preset != "marketplace":
            return days
        return np.where(days % _RETURN_DAYS < _LIFE_DAYS, days % _RETURN_DAYS, -1)

    def page_sizes(self, user: np.ndarray, day: np.ndarray) -> np.ndarray:
        """The slots that each request shows."""
        shortest = self.size.shortest_page or self.size.page
        return shortest + (user * 7_919 + day * 104_729) % (self.size.page - shortest + 1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
