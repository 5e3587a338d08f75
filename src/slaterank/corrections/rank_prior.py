"""Estimating the `RankPrior`, and the slope at which the logits fall below the ranks that are shown often."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.protocol import Correction
from slaterank.corrections.scored_log import ScoredLog, ScoredRows
from slaterank.features.encoder import Encoder
from slaterank.features.kinds.number import UpstreamRank, shown_shares
from slaterank.features.layout import Examples, Inputs
from slaterank.features.rank_prior import SLOPE_SPAN, RankPrior
from slaterank.io.arrays import Arrays

# These four were set by hand, from runs on the simulated shops' tuning seeds.
_TRUSTED_POSITIVES = 200  # of the first label, that the log must be expected to hold below a trusted rank
_SLOPE_SPREAD = 0.15  # of the tail's true slope, around the one that the top ranks suggest
_TAIL_SLOPE_FACTOR = 1.5  # the best-looking deep candidates are the most overrated, and the network's slopes are shrunk
_LONG_PAGE = 1.25  # times the length that 95% of the logged pages stay within
_SAMPLE_ROWS = 2_048


@dataclass
class TailSlope(Correction):
    """The network applies it, and keeps it among its weights."""

    slope: np.ndarray | None = None  # [targets]

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        if log.tail_slope is None or not log.encoder.statistics.rank_prior:
            return cls(), {}
        of_top_ranks = slope_of_top_ranks(log.encoder, log.sample, log.pointwise_logits)
        slope, sums = fit_tail_slope(log.encoder, log.rows, log.tail_slope, of_top_ranks, earlier)
        return cls(slope), sums


def ranked_feature(encoder: Encoder) -> UpstreamRank | None:
    """The upstream rank, if it is a feature and takes several values."""
    rank = encoder.features.declared.get(encoder.config.columns.upstream_rank or "")
    return rank if isinstance(rank, UpstreamRank) and len(rank.knots) > 1 else None


def estimate_prior(encoder: Encoder, lengths: np.ndarray, earlier: RankPrior | None) -> RankPrior | None:
    """From the rank's counts, and the `lengths` of some logged pages."""
    if (rank := ranked_feature(encoder)) is None:
        return None
    ranks, counts = (column.to_numpy() for column in rank.distribution)
    positives_below = (counts.sum() - counts.cumsum()) * encoder.statistics.priors[0]
    well_known = ranks[positives_below >= _TRUSTED_POSITIVES]
    page_length = int(_LONG_PAGE * np.quantile(lengths, 0.95, method="lower"))
    return RankPrior(
        depths=rank.depth_of(ranks).tolist(),
        shown=shown_shares(ranks, counts).tolist(),
        trusted_depth=rank.depth_of(well_known.max(initial=rank.knots[-1])),
        page_length=max(page_length, earlier.page_length) if earlier else page_length,
    )


def slope_of_top_ranks(encoder: Encoder, sample: Examples, logits_of: Callable[[Inputs], np.ndarray]) -> np.ndarray:
    """[targets]: how a ranker's pointwise logits change with the log of the rank, over the ranks that it knows."""
    rank = ranked_feature(encoder)
    assert rank and encoder.layout.upstream_rank
    inputs = sample.inputs.take(np.arange(min(len(sample.weights), _SAMPLE_ROWS)))
    last = rank.knots[-1]
    means = []
    for value in (last - rank.depth_of(last) * (1 - 1 / SLOPE_SPAN), last):
        inputs.numbers[:, encoder.layout.upstream_rank.start] = rank.code(np.array([value]))
        means.append(logits_of(inputs).mean(axis=0))
    return (means[1] - means[0]) / np.log(SLOPE_SPAN)


def fit_tail_slope(
    encoder: Encoder, rows: ScoredRows, scored_with: np.ndarray, of_top_ranks: np.ndarray, earlier: EarlierSums
) -> tuple[np.ndarray, Arrays]:
    """[targets], and the sums behind it, which a warm start continues.

    The slope of the top ranks is the prior. The log's deep rows, which were `scored_with` some slope, are the evidence.
    After a launch those are the candidates that the model liked, and so just the kind that the slope has to judge.
    """
    gradient, information = rows.scores(encoder.layout.targets)
    precision = rows.tail_depths**2 @ information
    weight = np.full(len(precision), rows.weights.sum())
    sums = np.array([precision, precision * scored_with + rows.tail_depths @ gradient, weight, weight * of_top_ranks])
    sums = earlier.added_to("rank", sums)
    precision, weighted_slope, weight, weighted_top_slope = sums

    rank = ranked_feature(encoder)
    assert rank and encoder.statistics.rank_prior
    trusted_tail = np.log(encoder.statistics.rank_prior.trusted_depth / rank.depth_of(rank.knots[-1]))
    expected = _TAIL_SLOPE_FACTOR * weighted_top_slope / weight * (1 + trusted_tail)  # normal scores fall ever faster
    prior_precision = _SLOPE_SPREAD**-2
    slope = (weighted_slope + prior_precision * expected) / (precision + prior_precision)
    return np.minimum(slope, 0), {"rank": sums}
