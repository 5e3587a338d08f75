"""An item relative to the other candidates of its page: the rank of each number, and its likeness to them."""

import numpy as np

from slaterank.features.catalogue import CodedRows, View
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.kernels import mean_cosine, page_ranks, shared_share
from slaterank.features.kernels.reference import SMALLEST_WEIGHT
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import UpstreamRank
from slaterank.features.statistics import ShownOrder, Statistics
from slaterank.logs.pages import page_of_rows, page_starts

_LOGISTIC_SCALE = 1.7  # a logistic curve of this slope is close to the normal distribution's
_FEEDBACK_SHARPNESS = 8  # a candidate that covers a tenth less of the query counts about half as much


class Relative:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        numbers = [feature for feature in features.that_are("number") if feature.name in statistics.varying]
        numbers = [feature for feature in numbers if not isinstance(feature, UpstreamRank)]  # it is a rank already
        likened = [feature for feature in features.declared.values() if feature.name in statistics.likened]
        self._numbers = [View.of(feature) for feature in numbers]
        self._likened = [(View.of(feature), feature.nature) for feature in likened]
        self.fields = [DerivedField("@relative", feature.name, 1) for feature in (*numbers, *likened)]
        self.views: list[View] = []

    def compute(self, context: Context) -> list[np.ndarray]:
        rows = context.rows
        weights = np.ones(rows.count) if context.reference is None else context.reference
        columns = (
            [page_ranks(np.array([rows[view] for view in self._numbers]), rows.lengths, weights)]
            if self._numbers
            else []
        )
        for view, nature in self._likened:
            likeness = mean_cosine if nature == "vector" else shared_share
            columns.append(likeness(rows[view], rows.lengths, weights))
        return columns


class Feedback:
    """Pseudo-relevance feedback: likeness to the candidates that match the query best, such as a film's sequels."""

    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        has_query = any(name in features.declared for name in statistics.queries)
        names = [
            name
            for name in statistics.searched
            if name in statistics.likened and name in features.declared and has_query
        ]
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


class RegressedWeights:
    """The reference weights of a model of format 2, which keeps its scores. Later ones have a `RankPrior`."""

    def __init__(self, features: FeatureSet, shown: ShownOrder | None) -> None:
        slopes = {name: slope for name, slope in shown.weights.items() if name in features.declared} if shown else {}
        self._shown = shown
        self._slopes = np.array(list(slopes.values()))
        self._views = [View.of(features.declared[name]) for name in slopes]

    def __call__(self, rows: CodedRows) -> np.ndarray | None:
        shown = self._shown
        if shown is None or not self._views or rows.lengths.max() <= shown.length:
            return None
        numbers = np.array([rows[view] for view in self._views])
        predicted_slots = self._slopes @ np.where(np.isnan(numbers), 0.5, numbers)
        ordered = predicted_slots[np.lexsort((predicted_slots, page_of_rows(rows.lengths)))]
        last_shown = ordered[page_starts(rows.lengths) + np.minimum(rows.lengths, shown.length) - 1]
        excess = _LOGISTIC_SCALE * (predicted_slots - last_shown.repeat(rows.lengths)) / shown.noise
        weights = np.maximum(1 / (1 + np.exp(np.minimum(excess, 30))), SMALLEST_WEIGHT)
        return np.where((rows.lengths > shown.length).repeat(rows.lengths), weights, 1)
