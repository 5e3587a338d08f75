"""Scoring held-out pages during training, and deciding which weights are better."""

from dataclasses import dataclass

import numpy as np

from slaterank.config import Config
from slaterank.decoding.backend import Backend, score_shown
from slaterank.decoding.search import Search
from slaterank.evaluation.metrics import NDCG, auc, log_loss, ndcg_per_page, reranked_slots
from slaterank.features.encoder import Encoded
from slaterank.model.tables import Gaps
from slaterank.training.store import Store

_ROWS, _RERANKED_ROWS, _PAGES_AT_ONCE = 100_000, 30_000, 256


_CLOSE = 0.02


@dataclass
class Quality:
    """Of the last label."""

    logloss: float
    auc: float
    ndcgs: np.ndarray  # per page that has a positive

    def beats(self, other: "Quality") -> bool:
        """By re-ranked NDCG where that differs by over two standard errors and log loss hardly does; else by that."""
        gains = self.ndcgs - other.ndcgs
        close = abs(self.logloss - other.logloss) < _CLOSE * other.logloss
        if close and len(gains) >= 30 and abs(gains.mean()) > 2 * gains.std() / np.sqrt(len(gains)):
            return bool(gains.mean() > 0)
        return self.logloss < other.logloss

    def figures(self) -> dict[str, float | None]:
        figures = {"logloss": self.logloss, "auc": self.auc, NDCG: self.ndcgs.mean() if len(self.ndcgs) else np.nan}
        return {name: None if np.isnan(value) else float(value) for name, value in figures.items()}


def measure(engine: Backend, store: Store, pages: np.ndarray, config: Config, rerank: bool = True) -> Quality:
    """On a fixed sample of `pages`, which keeps the cost of validation bounded."""
    rng, funnel = np.random.default_rng(0), config.model.funnel
    pages = rng.permutation(pages)
    pages = pages[store.lengths[pages].cumsum() <= _ROWS]
    shown, ndcgs, room = [], [np.zeros(0)], _RERANKED_ROWS * rerank
    for some in np.array_split(pages, -(-len(pages) // _PAGES_AT_ONCE)):
        inputs, lengths, labels, weights = store.read(some)
        shown.append((score_shown(engine, inputs, lengths, funnel)[:, -1], labels[:, -1], weights))
        page = np.repeat(np.arange(len(lengths)), lengths)
        judged = np.bincount(page, labels[:, -1]) > 0
        if room > 0 and judged.any():
            order = np.lexsort((rng.random(len(page)), page))[judged[page]]
            encoded = Encoded(inputs, lengths[judged], np.zeros(labels.shape), np.zeros((len(page), 0)), Gaps())
            slots = reranked_slots(engine, encoded, order, Search(funnel), labels.shape[1] - 1)
            ndcgs.append(ndcg_per_page(slots, labels[:, -1].astype(float), lengths)[judged])
            room -= len(order)
    predicted, is_positive, weights = map(np.concatenate, zip(*shown, strict=True))
    loss = (log_loss(predicted, is_positive) * weights).sum() / max(weights.sum(), 1e-30)
    return Quality(float(loss), auc(predicted, is_positive, weights), np.concatenate(ndcgs))
