"""All the metrics of one ranker, gathered chunk by chunk."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from slaterank.evaluation.metrics import NDCG, auc_per_page, log_loss, ndcg_per_page
from slaterank.evaluation.sums import NO_SLICE, PooledAuc, Ratio, Where
from slaterank.logs.pages import page_starts

LIFT = "lift"
METRICS = ("auc", "gauc", "page_auc", "logloss", "calibration", NDCG)
Draws = dict[tuple[str, str, str], np.ndarray]  # (label, metric, slice): the value, then its resampled values


@dataclass
class Outcomes:
    """Labels, weights and slices of a chunk of pages."""

    lengths: np.ndarray
    weights: np.ndarray
    rows: Where
    gains: dict[str, np.ndarray]  # per label, and for gmv

    def __post_init__(self) -> None:
        self.starts = page_starts(self.lengths)
        low, high = (end.reduceat(self.rows.slice, self.starts) for end in (np.minimum, np.maximum))
        self.pages = Where(self.rows.bucket[self.starts], np.where(low == high, low, NO_SLICE))
        self.impressions = np.add.reduceat(self.weights, self.starts)
        self.page_weights = self.impressions / self.lengths


class Scorecard:
    def __init__(self) -> None:
        self._ratios: dict[tuple[str, str], Ratio] = defaultdict(Ratio)
        self._aucs: dict[tuple[str, str], PooledAuc] = defaultdict(PooledAuc)

    def add_probabilities(self, outcomes: Outcomes, label: str, probabilities: np.ndarray) -> None:
        positives = outcomes.gains[label] > 0
        weights = outcomes.weights
        self.add_scores(outcomes, label, probabilities, 1 - np.multiply.reduceat(1 - probabilities, outcomes.starts))
        self._ratios[label, "logloss"].add(outcomes.rows, log_loss(probabilities, positives) * weights, weights)
        self._ratios[label, "calibration"].add(outcomes.rows, probabilities * weights, positives * weights)

    def add_scores(self, outcomes: Outcomes, label: str, scores: np.ndarray, page_scores: np.ndarray) -> None:
        positives = outcomes.gains[label] > 0
        weights = outcomes.weights
        self._aucs[label, "auc"].add(outcomes.rows, scores, positives, weights)
        any_positive = np.logical_or.reduceat(positives, outcomes.starts)
        self._aucs[label, "page_auc"].add(outcomes.pages, page_scores, any_positive, outcomes.page_weights)
        within = auc_per_page(scores, positives, weights, outcomes.lengths)
        self._ratios[label, "gauc"].add(outcomes.pages, within * outcomes.impressions, outcomes.impressions)

    def add_reranked(self, outcomes: Outcomes, label: str, slots: np.ndarray, ties: np.ndarray | None = None) -> None:
        scores = ndcg_per_page(slots, outcomes.gains[label], outcomes.lengths, ties)
        self._ratios[label, NDCG].add(outcomes.pages, scores * outcomes.page_weights, outcomes.page_weights)

    def draws(self, slices: list[str]) -> Draws:
        found = {key: ratio.draws() for key, ratio in self._ratios.items()}
        found |= {key: area.draws() for key, area in self._aucs.items()}
        labels = dict.fromkeys(label for label, _ in found)
        return {
            (label, metric, slices[at]): found[label, metric].get(at, np.array([np.nan]))
            for at in range(len(slices))
            for label in labels
            for metric in METRICS
            if (label, metric) in found
        }
