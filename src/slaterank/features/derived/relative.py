"""An item relative to the other candidates of its page: the rank of each number, and its likeness to them."""

import numpy as np

from slaterank.features.catalogue import View
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.kernels import mean_cosine, page_ranks, shared_share
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import UpstreamRank
from slaterank.features.statistics import Statistics
from slaterank.logs.pages import page_starts

_FEEDBACK_SHARPNESS = 8  # a candidate that covers a tenth less of the query counts about half as much


class Relative:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        numbers = [feature for feature in features.that_are("number") if feature.name in statistics.varying_features]
        numbers = [feature for feature in numbers if not isinstance(feature, UpstreamRank)]  # it is a rank already
        likened = [feature for feature in features.declared.values() if feature.name in statistics.likeness_features]
        self._numbers = np.flatnonzero([feature in numbers for feature in features.that_are("number")])
        self._likened = [(View.of(feature), feature.nature) for feature in likened]
        self.fields = [DerivedField("@relative", feature.name, 1) for feature in (*numbers, *likened)]
        self.views: list[View] = []

    def compute(self, context: Context) -> list[np.ndarray]:
        rows = context.rows
        weights = np.ones(rows.count) if context.reference is None else context.reference
        columns = [page_ranks(context.numbers[self._numbers], rows.lengths, weights)] if len(self._numbers) else []
        for view, nature in self._likened:
            likeness = mean_cosine if nature == "vector" else shared_share
            columns.append(likeness(rows[view], rows.lengths, weights))
        return columns


class Feedback:
    """Pseudo-relevance feedback: likeness to the candidates that match the query best, such as a film's sequels."""

    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        has_query = any(name in features.declared for name in statistics.query_features)
        searched = statistics.searched_features if has_query else []
        names = [name for name in searched if name in statistics.likeness_features and name in features.declared]
        self._likened = [View.of(features.declared[name]) for name in names]
        self.fields = [DerivedField("@relative", f"{name} ~ best matches", 1) for name in names]
        self.views: list[View] = []

    def compute(self, context: Context) -> list[np.ndarray]:
        assert context.query_coverage is not None
        rows = context.rows
        coverage = context.query_coverage
        best = np.maximum.reduceat(coverage, page_starts(rows.lengths)).repeat(rows.lengths)
        weights = np.exp(_FEEDBACK_SHARPNESS * (coverage - best))
        return [shared_share(rows[view], rows.lengths, weights) for view in self._likened]
