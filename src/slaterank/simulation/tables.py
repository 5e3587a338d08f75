"""The simulated shop's traffic, as the tables that its data team would export."""

from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from slaterank.simulation import marketplace, tastes
from slaterank.simulation.choice import ChoosingShoppers, ForcedChoice, PickingShoppers
from slaterank.simulation.scenarios import SCENARIOS, ReturningShoppers, ScenarioShoppers, TiringShoppers
from slaterank.simulation.shoppers import Shoppers, Visits
from slaterank.simulation.world import (
    CATEGORIES_PER_DEPARTMENT,
    COUNTRIES,
    DEPARTMENTS,
    ITEMS,
    LONGEST_SCROLL,
    QUERIES,
    USERS,
    World,
)

FIRST_DAY = datetime(2026, 1, 1)
_TAGS = np.array(["bold", "classic", "compact", "eco", "playful", "premium"])
_STATISTICS = 35  # further item statistics in the reference preset, which like real ones mostly repeat each other


_SHOPPERS: dict[str, type[Shoppers]] = dict.fromkeys(SCENARIOS, ScenarioShoppers) | {
    "fatigue": TiringShoppers,
    "choosing": ChoosingShoppers,
    "forced-choice": ForcedChoice,
    "pick-one": PickingShoppers,
    "returns": ReturningShoppers,
    "marketplace": marketplace.MarketShoppers,
    "tastes": tastes.TastefulShoppers,
}
_LARGEST_DEPARTMENT_LIST = 200  # a longer list of candidates is filled from the other departments


def logs_its_rank(preset: str) -> bool:
    return preset in SCENARIOS or preset in ("marketplace", "tastes")


def shoppers_of(world: World, visits: Visits) -> Shoppers:
    return _SHOPPERS.get(world.preset, Shoppers)(world, visits)


def draw_visits(world: World, rng: np.random.Generator, day: int, pages: int) -> tuple[Visits, np.ndarray]:
    """Requests and their queries. Retrieval returns live items of the query's department, its category above all."""
    query = rng.integers(QUERIES, size=pages)
    count = world.size.candidates
    wanted = world.query_category[query]
    item = np.empty((pages, count), int)
    for department in range(len(DEPARTMENTS)):
        asking = np.flatnonzero(wanted // CATEGORIES_PER_DEPARTMENT == department)
        is_eligible = (world.department == department) | (count > _LARGEST_DEPARTMENT_LIST)
        stock = np.flatnonzero(is_eligible & (world.days_listed(day) >= 0))
        pull = np.where(world.category[stock] == wanted[asking, None], 3.0, 1.0)
        item[asking] = stock[np.argpartition(rng.exponential(size=pull.shape) / pull, count)[:, :count]]
    if world.preset == "tastes":
        return _visits_with_tastes(world, rng, day, item, wanted), query
    item.sort(axis=1)
    discount = rng.uniform(0.05, 0.4, item.shape) * (rng.random(item.shape) < 0.3)
    if world.preset == "marketplace" and marketplace.is_sale(day):
        discount = discount.clip(marketplace.SALE_DISCOUNT)
    relevance = 0.5 + 0.2 * (world.category[item] == wanted[:, None]) + rng.normal(0, 0.15, item.shape)
    price = np.round(world.list_price[item] * (1 - discount), 2)
    user = (USERS * rng.random(pages) ** 1.5).astype(int)
    is_offered = None
    if fewest := world.size.fewest_candidates:
        counts = np.exp(rng.uniform(np.log(fewest), np.log(count), (pages, 1))).round()
        is_offered = rng.permuted(np.arange(count) < counts, axis=1)
    return Visits(user, np.full(pages, day), item, price, np.round(relevance.clip(0, 1), 3), is_offered), query


def _visits_with_tastes(
    world: World, rng: np.random.Generator, day: int, item: np.ndarray, wanted: np.ndarray
) -> Visits:
    """Here the relevance does not know the query's category."""
    user = (USERS * rng.random(len(item)) ** 1.5).astype(int)
    item = np.sort(tastes.with_accessories(world, item, user, day), axis=1)
    discount = rng.uniform(0.05, 0.4, item.shape) * (rng.random(item.shape) < 0.3)
    price = np.round(world.list_price[item] * (1 - discount), 2)
    relevance = np.round(rng.normal(0.5, 0.15, item.shape).clip(0, 1), 3)
    return Visits(user, np.full(len(item), day), item, price, relevance, wanted_category=wanted)


def _lengths(world: World, visits: Visits, offered: np.ndarray, logged: bool, rng: np.random.Generator) -> np.ndarray:
    """Each request's rows: all its candidates, or those that were shown."""
    if not logged:
        return offered
    lengths = world.page_sizes(visits.user, visits.day)
    if world.size.scrolled:
        lengths[rng.random(len(lengths)) < world.size.scrolled] = LONGEST_SCROLL
    return np.minimum(lengths, offered)


def _shuffled_ranks(ranks: np.ndarray, is_row: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each page's rows in a random order, with its padding still at the end."""
    permuted = rng.permuted(ranks, axis=1)
    is_padding = ~np.take_along_axis(is_row, permuted - 1, 1)
    return np.take_along_axis(permuted, is_padding.argsort(axis=1, kind="stable"), 1)


def traffic(
    world: World, rng: np.random.Generator, day: int, pages: int, prefix: str, logged: bool, shuffled: float = 0
) -> pl.DataFrame:
    """Logged pages with their labels, or whole candidate sets.

    They are in the live order, but for the `shuffled` share.
    """
    visits, query = draw_visits(world, rng, day, pages)
    shoppers = shoppers_of(world, visits)
    live_scores, live_columns = shoppers.live_scores(rng)
    lengths = _lengths(world, visits, shoppers.is_offered.sum(axis=1), logged, rng)
    page = np.argsort(np.where(shoppers.is_offered, -live_scores, np.inf), axis=1)[:, : lengths.max()]
    slots = np.tile(np.arange(1, page.shape[1] + 1), (pages, 1))
    is_row = slots <= lengths[:, None]
    ranks = slots.copy()
    is_shuffled = np.zeros(pages, bool)
    if shuffled and logged:
        is_shuffled = rng.random(pages) < shuffled
        ranks[is_shuffled] = _shuffled_ranks(ranks[is_shuffled], is_row[is_shuffled], rng)
        page = np.take_along_axis(page, ranks - 1, 1)
    of_page = np.repeat(np.arange(pages), lengths)
    rows = len(of_page)

    def offers(values: np.ndarray) -> np.ndarray:
        return np.take_along_axis(values, page, 1)[is_row]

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
        "days_listed": world.days_listed(day)[item],
        "relevance": offers(visits.relevance),
        "price_to_spend": np.round(price / spend[of_page], 3),
        "taste_score": np.round(offers(shoppers.taste) + rng.normal(0, 0.1, rows), 3),
        **{name: offers(values) for name, values in live_columns.items()},
        "clicked_before": history.gather(of_page),
        "user_vec": per_page((0.01 * world.taste[user] @ world.lens).astype(np.float32)),
    }
    if world.preset == "marketplace":
        columns["visitor_id"] = columns["user_id"]
        columns["user_id"] = pl.Series(columns["user_id"]).set(pl.Series(marketplace.is_guest(user)[of_page]), None)
        columns["surface"] = per_page(np.where(marketplace.is_cart(user, visits.day), "cart", "search"))
    if world.preset == "tastes":
        columns |= {name: per_page(values) for name, values in tastes.page_columns(world, visits, rng).items()}
        del columns["taste_score"], columns["query_searches"]
    if not logged or shuffled or logs_its_rank(world.preset):
        columns["upstream_rank"] = ranks[is_row]
    if not logged:
        return pl.DataFrame(columns)
    if shuffled:
        columns["shuffled"] = is_shuffled[of_page]
    outcomes = {name: outcome[is_row] for name, outcome in shoppers.outcomes(page, rng).items() if name != "paid"}
    flags: Any = {name: pl.Int8 for name, outcome in outcomes.items() if outcome.dtype == bool}
    return pl.DataFrame({**columns, "position": slots[is_row], **outcomes}).cast(flags)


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
    if world.preset == "marketplace":
        columns["product_id"] = [f"product-{at}" for at in world.product]
    if world.preset == "tastes":
        columns |= tastes.item_columns(world)
        del columns["text_vec"]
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
    if logs_its_rank(world.preset):
        declared["upstream"] = {"upstream_rank": "number"}
    if world.preset == "marketplace":
        declared["context"]["surface"] = dict(small)
        declared["item"]["product_id"] = "category"
    if world.preset == "tastes":
        declared["user"]["region"] = "category"
        declared["query"] = {"query": {"kind": "text", "max_length": 4}}
        declared["item"]["ships_from"] = dict(small)
        declared["vectors"] = {"user_vec": "vector", "item_vec": "vector"}
        del declared["cross"]["taste_score"]
    if world.preset == "fatigue":
        declared["upstream"] = {"upstream_score": "number"}
    if world.preset == "reference":
        declared["item_statistics"] |= {f"statistic_{at}": "number" for at in range(_STATISTICS)}
        declared["vectors"]["image_vec"] = "vector"
        declared["item"]["item_id"] = {"kind": "category", "dim": 64}
        declared["query"]["query"] = {"kind": "category", "dim": 68}
    return declared
