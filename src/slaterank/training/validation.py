"""Scoring held-out pages during training, and deciding which weights are better."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slaterank.decoding.decode import Search
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.scorer import RowFactors, Scorer
from slaterank.decoding.search import Candidates, build_pages
from slaterank.evaluation.metrics import NDCG, TOP, log_loss, ndcg_per_page, reranked_slots, slots_by_score
from slaterank.features.layout import Examples
from slaterank.logs.pages import page_of_rows
from slaterank.preparation.shards import Chunk, ShardReader
from slaterank.training.processes import ProcessGroup

_CHUNKS_AT_ONCE = 8
_AUC_BINS = 8_192  # AUC comes from a histogram of logits, so its memory is bounded
_LOGIT_RANGE = 16
_PAGE_BUCKETS = 1_024
_CLOSE = 0.02  # log losses within this share of each other leave the decision to NDCG
_FEWEST_PAGES = 30


@dataclass
class Quality:
    """Sums for the last label, which add up over chunks and processes."""

    histogram: np.ndarray  # [bins, 2]: the weight of negatives, and of positives
    loss: float
    ndcgs: np.ndarray  # [2, buckets]: the sum of NDCGs, and the number of pages with a positive

    @classmethod
    def empty(cls) -> "Quality":
        return cls(np.zeros((_AUC_BINS, 2)), 0.0, np.zeros((2, _PAGE_BUCKETS)))

    def __add__(self, other: "Quality") -> "Quality":
        return Quality(self.histogram + other.histogram, self.loss + other.loss, self.ndcgs + other.ndcgs)

    def add_shown(self, probabilities: np.ndarray, positives: np.ndarray, weights: np.ndarray) -> None:
        clipped = probabilities.clip(1e-15, 1 - 1e-15)
        bins = ((np.log(clipped / (1 - clipped)) / _LOGIT_RANGE + 1) / 2 * _AUC_BINS).astype(int).clip(0, _AUC_BINS - 1)
        self.histogram += np.bincount(2 * bins + positives, weights, 2 * _AUC_BINS).reshape(-1, 2)
        self.loss += float((log_loss(probabilities, positives) * weights).sum())

    @property
    def logloss(self) -> float:
        return self.loss / max(float(self.histogram.sum()), 1e-30)

    def figures(self) -> dict[str, float | None]:
        negatives, positives = self.histogram.T
        pairs = negatives.sum() * positives.sum()
        pages = self.ndcgs[1].sum()
        return {
            "logloss": self.logloss,
            "auc": float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None,
            NDCG: float(self.ndcgs[0].sum() / pages) if pages else None,
        }

    def beats(self, logloss: float, ndcgs: np.ndarray) -> bool:
        """By NDCG where that differs by over two standard errors and the log loss hardly does; else by the log loss."""
        is_close = abs(self.logloss - logloss) < _CLOSE * logloss
        verdict = self.ndcg_verdict(ndcgs, 2) if is_close else 0
        return verdict > 0 if verdict else self.logloss < logloss

    def ndcg_verdict(self, ndcgs: np.ndarray, errors: float) -> int:
        """1 or -1 if its NDCG is above or below the other's by so many standard errors, and else 0."""
        if ndcgs.shape != self.ndcgs.shape or self.ndcgs[1].sum() < _FEWEST_PAGES:
            return 0
        gains = (self.ndcgs[0] - ndcgs[0])[self.ndcgs[1] > 0]
        is_clear = abs(gains.mean()) > errors * gains.std() / np.sqrt(len(gains))
        return int(np.sign(gains.mean())) if is_clear else 0


def in_batches(reader: ShardReader, chunks: Sequence[Chunk]) -> Iterator[Examples]:
    return (reader.examples(chunks[at : at + _CHUNKS_AT_ONCE]) for at in range(0, len(chunks), _CHUNKS_AT_ONCE))


def measure(
    scorer: Scorer, reader: ShardReader, chunks: Sequence[Chunk], processes: ProcessGroup, reranks: bool = True
) -> Quality:
    """On all the chunks. Each process scores its share."""
    quality = Quality.empty()
    last = scorer.layout.targets.last
    pages_done = 0
    for examples in in_batches(reader, processes.share(chunks)):
        is_residual = scorer.layout.config.model.residual
        logits, pointwise = scorer.shown_and_pointwise_logits(examples.inputs, examples.lengths, is_residual)
        factors = RowFactors(scorer.layout.surfaces(examples.inputs))
        probabilities = scorer.probabilities(logits, examples.slots, factors)
        quality.add_shown(probabilities[:, last], examples.positives[:, last], examples.weights)
        if reranks:
            ndcgs = _ndcgs(scorer, examples, pointwise)
            buckets = (pages_done + np.flatnonzero(~np.isnan(ndcgs))) % _PAGE_BUCKETS
            quality.ndcgs += [
                np.bincount(buckets, weights, _PAGE_BUCKETS) for weights in (ndcgs[~np.isnan(ndcgs)], None)
            ]
            pages_done += len(ndcgs)
    return sum(processes.all_gather(quality), Quality.empty())


def _ndcgs(scorer: Scorer, examples: Examples, pointwise: np.ndarray) -> np.ndarray:
    """With `model.residual` pages are ordered by the pointwise score.

    The labels arose below the logged items, so NDCG cannot credit a correction for other items above.
    """
    gains_of_targets = scorer.layout.targets.gains[:, -1]
    gains = examples.positives @ gains_of_targets
    lengths = examples.lengths
    noise = np.random.default_rng(0).random(len(gains))  # so that ties do not fall in the logged order
    if scorer.layout.config.model.residual:
        slots = slots_by_score(scorer.probabilities(pointwise, 0) @ gains_of_targets, lengths, noise)
        return ndcg_per_page(slots, gains, lengths)
    weights = np.broadcast_to(gains_of_targets, examples.positives.shape)
    candidates = Candidates(examples.inputs, lengths, weights, Constraints.none(len(gains)))
    order = np.lexsort((noise, page_of_rows(lengths)))
    slots = reranked_slots(lambda candidates, _: build_pages(scorer, candidates, Search(TOP)), candidates, order, gains)
    return ndcg_per_page(slots, gains, lengths)
