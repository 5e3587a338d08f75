"""Counts and smoothed label rates of ids, and of queries and their words with the item.

A training row must not see its own label here. `preparation/rates.py` gives it the counts of earlier days, or of
other folds, under keys that are combined with the row's period.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from slaterank.features.catalogue import CodedRows, View
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.hashing import combine
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import FeatureKind
from slaterank.features.statistics import Statistics

_PRIOR_POSITIVES = 3.0  # an id's rate is smoothed with so many positives at the overall rate
_PAIR_PRIOR_POSITIVES = 0.5  # pairs are seen far less often, and differ far more
_QUERY_WORDS = 8
_PAIR_CAPACITY = 2_000_000


@dataclass(frozen=True)
class RateKey:
    name: str
    feature: str
    keys: Callable[[CodedRows], np.ndarray]  # hashes [rows, n]; 0 is none
    capacity: int
    is_pair: bool = False


def rate_keys(features: FeatureSet, rated: list[str], queries: list[str]) -> list[RateKey]:
    keys = [
        RateKey(feature.name, feature.name, partial(_ids, feature), feature.spec.max_ids)
        for feature in features.all.values()
        if feature.name in rated
    ]
    for query in (features.declared[name] for name in queries if name in features.declared):
        if features.item.name in rated:
            keys.append(RateKey(f"{query.name} × item", query.name, partial(_query_pairs, query), _PAIR_CAPACITY, True))
            word_pairs = partial(_word_pairs, query)
            keys.append(RateKey(f"{query.name} words × item", query.name, word_pairs, _PAIR_CAPACITY, True))
    return keys


class Rates:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        self.keys = rate_keys(features, statistics.rate_features, statistics.query_features)
        self._priors = np.array(statistics.priors, np.float32)
        targets = len(self._priors)
        self.fields = [DerivedField("@rates", key.name, 1 + targets * (3 if key.is_pair else 1)) for key in self.keys]
        self.views: list[View] = []

    def compute(self, context: Context) -> list[np.ndarray]:
        """`rate_keys` lists the single ids first. They go at once, for speed."""
        id_counts = []
        pair_columns = []
        for key in self.keys:
            hashes = key.keys(context.rows)
            wanted = hashes if context.periods is None else combine(hashes, context.periods[:, None])
            counts = context.counts[key.name][wanted]
            if key.is_pair:
                pair_columns += self._pair_inputs(counts, hashes != 0)
            else:
                id_counts.append(counts[:, 0].T)
        return [self._id_inputs(np.array(id_counts)), *pair_columns] if id_counts else pair_columns

    def _id_inputs(self, counts: np.ndarray) -> np.ndarray:
        """[keys, 1 + targets, rows] -> [rows, keys × (1 + targets)]: the log count, and each target's log lift."""
        impressions = counts[:, :1]
        positives = counts[:, 1:]
        lifts = _log_lift(positives, impressions * self._priors[:, None], _PRIOR_POSITIVES)
        return np.concatenate([np.log1p(impressions), lifts], axis=1).reshape(-1, counts.shape[2]).T

    def _pair_inputs(self, counts: np.ndarray, given: np.ndarray) -> list[np.ndarray]:
        """Over a row's pairs: the mean log count, then each target's mean log lift, largest rise and largest fall."""
        size = np.maximum(given.sum(axis=1, keepdims=True), 1)
        lifts = _log_lift(counts[..., 1:], counts[..., :1] * self._priors, _PAIR_PRIOR_POSITIVES)
        impressions = np.log1p(counts[..., 0]).sum(axis=1, keepdims=True) / size
        return [impressions, lifts.sum(axis=1) / size, lifts.max(axis=1, initial=0), lifts.min(axis=1, initial=0)]


def _log_lift(positives: np.ndarray, expected: np.ndarray, smoothing: float) -> np.ndarray:
    return np.log((positives + smoothing) / (expected + smoothing))


def _ids(feature: FeatureKind, rows: CodedRows) -> np.ndarray:
    return rows[View.of(feature)]


def _word_pairs(query: FeatureKind, rows: CodedRows) -> np.ndarray:
    return combine(rows[View.of(query)][:, :_QUERY_WORDS], rows.item_hashes)


def _query_pairs(query: FeatureKind, rows: CodedRows) -> np.ndarray:
    """Queries with the same words are one query, in whatever order."""
    return combine(np.bitwise_xor.reduce(rows[View.of(query)], axis=1, keepdims=True), rows.item_hashes)
