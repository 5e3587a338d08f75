"""The simulated shop's traffic, as the tables that its data team would export."""

from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from slaterank.simulation.scenarios import SCENARIOS, shoppers_of
from slaterank.simulation.shoppers import Visits
from slaterank.simulation.world import CATEGORIES_PER_DEPARTMENT, COUNTRIES, DEPARTMENTS, ITEMS, QUERIES, USERS, World

FIRST_DAY = datetime(2026, 1, 1)
_TAGS = np.array(["bold", "classic", "compact", "eco", "playful", "premium"])
_STATISTICS = 35  # further item statistics in the reference preset, which like real ones mostly repeat each other


def draw_visits(world: World, rng: np.random.Generator, day: int, pages: int) -> tuple[Visits, np.ndarray]:
    """Requests and their queries. Retrieval returns live items of the query's department, its category above all."""
    query = rng.integers(QUERIES, size=pages)
    count = world.size.candidates
    wanted = world.query_category[query]
    item = np.empty((pages, count), int)
    for department in range(len(DEPARTMENTS)):
        asking = np.flatnonzero(wanted // CATEGORIES_PER_DEPARTMENT == department)
        stock = np.flatnonzero((world.department == department) & (world.launch <= day))
        pull = np.where(world.category[stock] == wanted[asking, None], 3.0, 1.0)
        item[asking] = stock[np.argpartition(rng.exponential(size=pull.shape) / pull, count)[:, :count]]
    item.sort(axis=1)
    discount = rng.uniform(0.05, 0.4, item.shape) * (rng.random(item.shape) < 0.3)
    relevance = 0.5 + 0.2 * (world.category[item] == wanted[:, None]) + rng.normal(0, 0.15, item.shape)
    price = np.round(world.list_price[item] * (1 - discount), 2)
    user = (USERS * rng.random(pages) ** 1.5).astype(int)
    return Visits(user, np.full(pages, day), item, price, np.round(relevance.clip(0, 1), 3)), query


def traffic(
    world: World, rng: np.random.Generator, day: int, pages: int, prefix: str, logged: bool, shuffled: float = 0
) -> pl.DataFrame:
    """Logged pages with their labels, or whole candidate sets.

    They are in the live order, but for the `shuffled` share.
    """
    visits, query = draw_visits(world, rng, day, pages)
    shoppers = shoppers_of(world, visits)
    live_scores, live_columns = shoppers.live_scores(rng)
    page = np.argsort(-live_scores, axis=1)[:, : world.size.page if logged else None]
    slots = np.tile(np.arange(1, page.shape[1] + 1), (pages, 1))
    ranks = slots.copy()
    is_shuffled = np.zeros(pages, bool)
    if shuffled and logged:
        is_shuffled = rng.random(pages) < shuffled
        ranks[is_shuffled] = rng.permuted(ranks[is_shuffled], axis=1)
        page = np.take_along_axis(page, ranks - 1, 1)
    of_page = np.repeat(np.arange(pages), page.shape[1])
    rows = len(of_page)

    def offers(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, page, 1).ravel()

    def per_page(values: Any) -> pl.Series:
        return pl.Series(values).gather(of_page)

    user = visits.user
    item = offers(visits.item)
    price = offers(visits.price)
    seconds = np.sort(rng.integers(86_400, size=pages))
    spend = np.exp(world.budget[user] + rng.normal(0, 0.08, pages))
    history = pl.Series(world.history[user]).arr.to_list().list.head(pl.lit(world.history_length[user]))
    columns: dict[str, Any] = {
        "page_id": per_page([f"{prefix}-{at}" for at in range(pages)]),
        "time": per_page(np.datetime64(FIRST_DAY, "ms") + ((day * 86_400 + seconds) * 1000).astype("m8[ms]")),
        "user_id": user[of_page],
        "item_id": item,
        "country": per_page(COUNTRIES[world.country[user]]),
        "age": per_page(np.where(user % 20 == 0, np.nan, world.age[user])).fill_nan(None),
        "average_spend": np.round(spend, 2)[of_page],
        "query": per_page([f"query-{at}" for at in query]),
        "query_searches": np.round(world.query_searches[query])[of_page],
        "device": per_page(rng.choice(["android", "ios", "web"], pages)),
        "hour": (seconds // 3600)[of_page],
        "price": price,
        "discount": np.round(1 - price / world.list_price[item], 2).clip(0),
        "days_listed": day - world.launch[item],
        "relevance": offers(visits.relevance),
        "price_to_spend": np.round(price / spend[of_page], 3),
        "taste_score": np.round(offers(shoppers.taste) + rng.normal(0, 0.1, rows), 3),
        **{name: offers(values) for name, values in live_columns.items()},
        "clicked_before": history.gather(of_page),
        "user_vec": per_page((0.01 * world.taste[user] @ world.lens).astype(np.float32)),
    }
    if not logged or shuffled or world.preset in SCENARIOS:
        columns["upstream_rank"] = ranks.ravel()
    if not logged:
        return pl.DataFrame(columns)
    if shuffled:
        columns["shuffled"] = is_shuffled[of_page]
    click, order = (outcome.ravel().astype(np.int8) for outcome in shoppers.outcomes(page, rng))
    return pl.DataFrame({**columns, "position": slots.ravel(), "click": click, "order": order})


def catalogue(world: World) -> pl.DataFrame:
    rng = np.random.default_rng([world.seed, 1])
    service = world.shop_service[world.shop]
    columns: dict[str, Any] = {
        "item_id": np.arange(ITEMS),
        "category": [
            f"{DEPARTMENTS[at // CATEGORIES_PER_DEPARTMENT]}-{at % CATEGORIES_PER_DEPARTMENT}" for at in world.category
        ],
        "brand": [f"brand-{at}" for at in world.brand],
        "tags": [_TAGS[row > 0.35].tolist() for row in world.style],
        "free_shipping": world.free_shipping,
        "rating": world.rating,
        "units_sold": np.round(np.exp(6 + 1.2 * world.quality + rng.normal(0, 0.5, ITEMS))),
        "shop_id": [f"shop-{at}" for at in world.shop],
        "shop_rating": np.round(90 + 3 * service, 1),
        "shop_followers": np.round(world.shop_size[world.shop]),
        "text_vec": (20 * world.style @ world.lens).astype(np.float32),
    }
    if world.preset == "reference":
        noise = rng.normal(0, 0.5, (ITEMS, world.size.vector))
        columns["image_vec"] = (world.style @ world.image_lens + noise).astype(np.float32)
        for at in range(_STATISTICS):
            signal = rng.uniform(0, 1) * world.quality + rng.uniform(0, 0.5) * service
            columns[f"statistic_{at}"] = np.round(10.0 ** (at % 7 - 3) * np.exp(signal + rng.normal(size=ITEMS)), 6)
    return pl.DataFrame(columns)


def groups(world: World) -> dict[str, dict[str, Any]]:
    small = {"kind": "category", "dim": 4}
    declared: dict[str, dict[str, Any]] = {
        "user": {"country": small, "age": "number", "average_spend": "number"},
        "query": {"query": "category", "query_searches": "number"},
        "context": {"device": dict(small), "hour": "number"},
        "item": {
            "item_id": "category",
            "category": "category",
            "brand": "category",
            "tags": {"kind": "tags", "max_length": 6},
            "price": "number",
            "discount": "number",
            "free_shipping": "number",
        },
        "item_statistics": {"rating": "number", "units_sold": "number", "days_listed": "number"},
        "shop": {"shop_id": "category", "shop_rating": "number", "shop_followers": "number"},
        "cross": {"relevance": "number", "price_to_spend": "number", "taste_score": "number"},
        "upstream": {"upstream_ctr": "number", "upstream_cvr": "number"},
        "behaviour": {"clicked_before": {"kind": "history", "max_length": 12}},
        "vectors": {"user_vec": "vector", "text_vec": "vector"},
    }
    if world.preset in SCENARIOS:
        declared["upstream"] = {"upstream_rank": "number"}
    if world.preset == "reference":
        declared["item_statistics"] |= {f"statistic_{at}": "number" for at in range(_STATISTICS)}
        declared["vectors"]["image_vec"] = "vector"
        declared["item"]["item_id"] = {"kind": "category", "dim": 64}
        declared["query"]["query"] = {"kind": "category", "dim": 68}
    return declared
