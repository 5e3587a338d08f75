"""A shop whose tastes are in no column: they show only in how ids, histories, words and vectors combine.

Three are of low rank, and three are not. The live ranker knows the ordinary effects alone. Shoppers also tire of a
category and of a seller, as in `shop`.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl

from slaterank.simulation.shoppers import Shoppers, Visits, sigmoid
from slaterank.simulation.world import CATEGORIES_PER_DEPARTMENT, COUNTRIES, DEPARTMENTS, ITEMS, SHOPS, USERS, World

_REGIONS = 40
_REGION_RANK = 3
_TOWER_WIDTH = 48
_COMMUNITIES = 20  # of items that the same people like, whatever their category
_OWN_SHARE = 0.7  # of a history, that is of the shopper's community
_ACCESSORIES = 2  # of each item, from its own department
_ACCESSORY_SHARE = 0.2  # of a history, that is an accessory of the item before it
_RECENT = 3  # items of a history, whose accessories are wanted
_SYNONYMS = 6  # words for each category, which no item's columns hold
_FILLERS = np.array(["best", "new", "cheap", "gift", "small", "sale", "top", "original"])
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aiou"]
_SPREAD = 0.5  # in logits, of each taste that has a degree
_LOCAL_LOGIT = 1.0  # of an item that ships from the shopper's country
_COMMUNITY_LOGIT = 1.5
_ACCESSORY_LOGIT = 1.8
_QUERY_LOGIT = 0.9
_INTENT_SHARE = 0.3  # of the tastes' logit, that also raises the order after the click


class Tastes:
    """This shop's latent factors. They have random numbers of their own, so that other presets stay as they are."""

    def __init__(self, world: World) -> None:
        rng = np.random.default_rng([world.seed, 7])
        self.region = rng.integers(_REGIONS, size=USERS)
        by_region = rng.normal(size=(_REGIONS, _REGION_RANK))
        self.region_likes_shop = by_region @ rng.normal(size=(_REGION_RANK, SHOPS)) / np.sqrt(_REGION_RANK)
        self.ships_from = rng.integers(len(COUNTRIES), size=ITEMS)
        self.user_tower = rng.normal(size=(USERS, _TOWER_WIDTH)).astype(np.float32) / _TOWER_WIDTH**0.5
        self.item_tower = rng.normal(size=(ITEMS, _TOWER_WIDTH)).astype(np.float32)
        self.user_community = rng.integers(_COMMUNITIES, size=USERS)
        self.item_community = rng.integers(_COMMUNITIES, size=ITEMS)
        drawn_accessories = [_of_the_same(world.department, world.department, rng) for _ in range(_ACCESSORIES)]
        self.accessories = np.column_stack(drawn_accessories)
        self.history = self._histories(world.history.shape[1], rng)
        self.history_length = world.history_length

        words = [first + second for first in _SYLLABLES for second in _SYLLABLES]
        categories = len(DEPARTMENTS) * CATEGORIES_PER_DEPARTMENT
        self.words = rng.choice(words, (categories, _SYNONYMS), replace=False)
        self.category_of_word = {word: category for category, own in enumerate(self.words.tolist()) for word in own}

    def recent_accessories(self, user: np.ndarray) -> np.ndarray:
        """[users, n]: those of the latest items of each history, or -1."""
        places = self.history_length[user, None] - 1 - np.arange(_RECENT)
        accessories = self.accessories[self.history[user[:, None], places]]
        return np.where(places[..., None] >= 0, accessories, -1).reshape(len(user), -1)

    def _histories(self, length: int, rng: np.random.Generator) -> np.ndarray:
        history = np.zeros((USERS, length), int)
        for at in range(length):
            liked = _of_the_same(self.item_community, self.user_community, rng)
            history[:, at] = np.where(rng.random(USERS) < _OWN_SHARE, liked, rng.integers(ITEMS, size=USERS))
            if at:
                accessory = self.accessories[history[:, at - 1], rng.integers(_ACCESSORIES, size=USERS)]
                history[:, at] = np.where(rng.random(USERS) < _ACCESSORY_SHARE, accessory, history[:, at])
        return history


@lru_cache(maxsize=2)
def tastes_of(world: World) -> Tastes:
    return Tastes(world)


class TastefulShoppers(Shoppers):
    def __init__(self, world: World, visits: Visits) -> None:
        super().__init__(world, visits)
        assert visits.wanted_category is not None
        tastes = tastes_of(world)
        item = visits.item
        user = visits.user[:, None]
        is_accessory = (tastes.recent_accessories(visits.user)[:, None, :] == item[..., None]).any(axis=2)
        self.effects = {
            "a region's taste among sellers": _SPREAD * tastes.region_likes_shop[tastes.region[user], self._shop],
            "ships from my country": _LOCAL_LOGIT * (tastes.ships_from[item] == world.country[user]),
            "a user's vector times the item's": _SPREAD * (tastes.item_tower[item] * tastes.user_tower[user]).sum(-1),
            "items that the same people like": _COMMUNITY_LOGIT
            * (tastes.item_community[item] == tastes.user_community[user]),
            "accessories": _ACCESSORY_LOGIT * is_accessory,
            "query words that mean a category": _QUERY_LOGIT * (self._category == visits.wanted_category[:, None]),
        }
        discount = 1 - visits.price / world.list_price[item]
        stretch = self._log_price - world.budget[user]
        self._ordinary_interest = (
            -2.6 + 0.45 * world.quality[item] + 1.6 * (visits.relevance - 0.5) + 1.2 * discount - 0.15 * stretch**2
        )
        self._ordinary_intent = self.intent - 0.4
        liking = sum(self.effects.values())
        self.interest = self._ordinary_interest + liking
        self.intent = self._ordinary_intent + _INTENT_SHARE * liking

    def live_scores(self, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        log_rate = np.log(sigmoid(self._ordinary_interest) * sigmoid(self._ordinary_intent))
        return log_rate + 0.5 * self._log_price + rng.normal(0, 0.45, self.price.shape), {}


def with_accessories(world: World, item: np.ndarray, user: np.ndarray, day: int) -> np.ndarray:
    """Retrieval [pages, candidates] also finds the accessories on offer in the query's department."""
    item = item.copy()
    for place, accessory in enumerate(tastes_of(world).recent_accessories(user).T):
        is_offered = (accessory >= 0) & (world.days_listed(day)[accessory] >= 0)
        is_added = is_offered & (world.department[accessory] == world.department[item[:, 0]])
        is_added &= ~(item == accessory[:, None]).any(axis=1)
        item[is_added, place] = accessory[is_added]
    return item


def page_columns(world: World, visits: Visits, rng: np.random.Generator) -> dict[str, pl.Series]:
    """A query is a filler and one of its category's words."""
    tastes = tastes_of(world)
    user = visits.user
    words = tastes.words[visits.wanted_category, rng.integers(_SYNONYMS, size=len(user))]
    return {
        "region": pl.Series([f"region-{at}" for at in tastes.region[user]]),
        "query": pl.Series(rng.choice(_FILLERS, len(user))) + " " + pl.Series(words),
        "clicked_before": pl.Series(tastes.history[user]).arr.to_list().list.head(pl.lit(tastes.history_length[user])),
        "user_vec": pl.Series(tastes.user_tower[user]),
    }


def item_columns(world: World) -> dict[str, Any]:
    tastes = tastes_of(world)
    return {"ships_from": COUNTRIES[tastes.ships_from], "item_vec": tastes.item_tower}


def wanted_categories(world: World, queries: pl.Series) -> np.ndarray:
    return queries.str.split(" ").list.last().replace_strict(tastes_of(world).category_of_word).to_numpy()


def _of_the_same(item_groups: np.ndarray, wanted_groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random item of each wanted group."""
    sizes = np.bincount(item_groups)
    starts = sizes.cumsum() - sizes
    return item_groups.argsort(kind="stable")[starts[wanted_groups] + rng.integers(sizes[wanted_groups])]
