"""Choosing which derived inputs a model gets, from what the log showed of its features."""

import re
from collections.abc import Callable, Container, Iterable
from itertools import permutations
from typing import Any

import numpy as np

from slaterank.corrections.pair_fitting import CATEGORIES
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.category import Category
from slaterank.features.kinds.number import Number
from slaterank.features.kinds.protocol import FeatureKind
from slaterank.features.kinds.vector import Vector
from slaterank.features.statistics import Statistics

_PAIRED_SHARE = 0.8  # of a category's pages, that its ids with pair effects must cover
_NAME = re.compile(r"[^\W\d_]{3}|[^\x00-\x7f]")
_NUMBERED = re.compile(r"\d")


def choose_derived_inputs(
    statistics: Statistics, old: Statistics, features: FeatureSet, varying: set[str], catalogue_keys: Container[str]
) -> None:
    """Fill in the lists of features. What the `old` model decided about one stands, since one day says too little."""

    def chosen(decision: list[str], candidates: Iterable[FeatureKind], fits: Callable[[Any], bool]) -> list[str]:
        decided = old.decided_features
        return [each.name for each in candidates if (each.name in decision if each.name in decided else fits(each))]

    varying = varying | set(old.varying_features)
    everything = features.all.values()
    statistics.varying_features = sorted(chosen(old.varying_features, everything, lambda each: each.name in varying))
    statistics.rate_features = [feature.name for feature in everything if feature.nature == "id"]
    listed = [name for name, feature in features.declared.items() if feature.column.key in catalogue_keys]
    statistics.catalogue_features = listed
    item_features = {*statistics.catalogue_features, *statistics.varying_features} - {features.item.name}

    def of_items(*natures: str) -> list[FeatureKind]:
        return [feature for feature in features.that_are(*natures) if feature.name in item_features]

    texts = [feature.name for feature in features.that_are("id", "set") if feature.spec.kind == "text"]
    statistics.query_features = [name for name in texts if name not in item_features]
    statistics.likeness_features = [feature.name for feature in of_items("id", "set", "vector")]
    statistics.pair_effect_features = chosen(old.pair_effect_features, of_items("id"), _has_few_ids)
    statistics.factor_features = [feature.name for feature in features.that_are("id", "set")]
    statistics.cooccurrence_features = [feature.name for feature in features.that_are("history")]
    statistics.cross_group = old.cross_group
    vectors = [feature for feature in features.declared.values() if isinstance(feature, Vector) and len(feature.centre)]
    statistics.vector_pairs = [
        (page.name, item.name)
        for page, item in permutations(vectors, 2)
        if page.name not in item_features and item.name in item_features and len(page.centre) == len(item.centre)
    ]
    searchable = [*of_items("id", "set"), *of_items("number")] if statistics.query_features else []
    if old.query_features:
        statistics.searched_features = chosen(old.searched_features, searchable, _is_searchable)
    else:
        statistics.searched_features = [feature.name for feature in searchable if _is_searchable(feature)]


def _is_searchable(feature: FeatureKind) -> bool:
    return _holds_names(feature) if isinstance(feature, Category) else _holds_years(feature)


def _holds_names(feature: Category) -> bool:
    """Whether its values are words that a query may hold, and not codes such as `shop-17`."""
    ids = feature.vocabulary.table["id"].slice(0, 1_000).to_pylist()
    names = [text for text in ids if _NAME.search(text) and (" " in text or not _NUMBERED.search(text))]
    return feature.spec.kind == "text" or 2 * len(names) > len(ids)


def _holds_years(feature: FeatureKind) -> bool:
    """A query may name a year, as in `dune 2021`."""
    knots = feature.knots[1:] if isinstance(feature, Number) else np.zeros(0)  # the lowest may stand for "unknown"
    return len(knots) > 2 and bool(((knots % 1 == 0) & (knots > 1800) & (knots < 2100)).all())


def _has_few_ids(feature: Category) -> bool:
    rows, pages = (feature.vocabulary.table[name].to_numpy() for name in ("row", "pages"))
    return bool(pages[(rows > 1) & (rows < CATEGORIES)].sum() >= _PAIRED_SHARE * pages.sum() > 0)
