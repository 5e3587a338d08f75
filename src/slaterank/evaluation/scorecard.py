"""All the metrics of one ranker, gathered chunk by chunk."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from slaterank.evaluation.metrics import NDCG, auc_per_page, log_loss, ndcg_per_page
from slaterank.evaluation.sums import NO_SLICE, PooledAuc, Ratio, Where

METRICS = ("auc", "gauc", "page_auc", "logloss", "calibration", NDCG)
Draws = dict[tuple[str, str, str], np.ndarray]  # (label, metric, slice): the value, then its resampled values


@dataclass
class Chunk:
    """What is known of some pages before any ranker has spoken."""

    lengths: np.ndarray
    weights: np.ndarray
    rows: Where
    gains: dict[str, np.ndarray]  # per label, and for gmv

    def __post_init__(self) -> None:
        self.starts = self.lengths.cumsum() - self.lengths
        low, high = (end.reduceat(self.rows.slice, self.starts) for end in (np.minimum, np.maximum))
        self.pages = Where(self.rows.bucket[self.starts], np.where(low == high, low, NO_SLICE))
        self.impressions = np.add.reduceat(self.weights, self.starts)
        self.page_weights = self.impressions / self.lengths


class Scorecard:
    def __init__(self) -> None:
        self._ratios: dict[tuple[str, str], Ratio] = defaultdict(Ratio)
        self._aucs: dict[tuple[str, str], PooledAuc] = defaultdict(PooledAuc)

    def add_shown(self, chunk: Chunk, label: str, predicted: np.ndarray) -> None:
        is_positive, weights = chunk.gains[label] > 0, chunk.weights
        self._aucs[label, "auc"].add(chunk.rows, predicted, is_positive, weights)
        any_chance = 1 - np.multiply.reduceat(1 - predicted, chunk.starts)
        any_happened = np.logical_or.reduceat(is_positive, chunk.starts)
        self._aucs[label, "page_auc"].add(chunk.pages, any_chance, any_happened, chunk.page_weights)
        within = auc_per_page(predicted, is_positive, weights, chunk.lengths)
        self._ratios[label, "gauc"].add(chunk.pages, within * chunk.impressions, chunk.impressions)
        self._ratios[label, "logloss"].add(chunk.rows, log_loss(predicted, is_positive) * weights, weights)
        self._ratios[label, "calibration"].add(chunk.rows, predicted * weights, is_positive * weights)

    def add_reranked(self, chunk: Chunk, label: str, slots: np.ndarray) -> None:
        scores = ndcg_per_page(slots, chunk.gains[label], chunk.lengths)
        self._ratios[label, NDCG].add(chunk.pages, scores * chunk.page_weights, chunk.page_weights)

    def draws(self, slices: list[str]) -> Draws:
        found = {key: ratio.draws() for key, ratio in self._ratios.items()}
        found |= {key: area.draws() for key, area in self._aucs.items()}
        labels = dict.fromkeys(label for label, _ in found)
        return {
            (label, metric, slices[at]): found[label, metric].get(at, np.array([np.nan]))
            for at in sorted(range(len(slices)), key=lambda at: (at > 0, slices[at]))
            for label in labels
            for metric in METRICS
            if (label, metric) in found
        }
