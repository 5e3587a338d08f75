"""The simulated shop's items, shoppers and queries, and the latent factors behind their columns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Preset = Literal[
    "shop", "reference", "hidden", "rare-orders", "weak-bias", "strong-bias", "cascade", "complements", "no-context"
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
LAUNCH_DAYS = 400  # four in ten items arrive during this time


@dataclass(frozen=True)
class Size:
    page: int
    candidates: int
    vector: int


SIZES: dict[Preset, Size] = {"shop": Size(12, 40, 8), "reference": Size(20, 100, 128)}


class World:
    def __init__(self, preset: Preset, seed: int) -> None:
        self.preset = preset
        self.seed = seed
        self.size = SIZES.get(preset, SIZES["shop"])
        rng = np.random.default_rng([seed, 0])
        categories = len(DEPARTMENTS) * CATEGORIES_PER_DEPARTMENT

        self.category_price = rng.normal(3.2, 0.25, categories)
        self.category_phase = rng.uniform(0, 2 * np.pi, categories)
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
        self.launch = np.where(
            rng.random(ITEMS) < 0.6, -rng.integers(1, 700, ITEMS), rng.integers(LAUNCH_DAYS, size=ITEMS)
        )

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


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
