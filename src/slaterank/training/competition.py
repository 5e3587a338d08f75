"""Measuring each label's competition on the training log's shuffles. The estimates add up over warm starts."""

import logging
from itertools import islice

import numpy as np

from slaterank.decoding.scorer import Scorer
from slaterank.evaluation.competition import Competition, ShuffleSums
from slaterank.evaluation.context import InContext
from slaterank.evaluation.sums import DRAWS
from slaterank.evaluation.verdicts import charge_sentence, competition_sentence
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import HASH, Pages
from slaterank.logs.positions import ShuffleCounts, shuffled_rows
from slaterank.model.ranker import Ranker
from slaterank.preparation.prepared import Prepared
from slaterank.preparation.shards import Examples
from slaterank.training.processes import ProcessGroup

log = logging.getLogger(__name__)

_LATEST_SHARDS = 200  # that are read: up to 26 million rows
_OTHERS_PER_SHUFFLED = 4  # pages. Scoring more of those that were not shuffled would add little


def measure_competition(
    data: Prepared, scorer: Scorer, processes: ProcessGroup, earlier: Arrays, knows_theta: bool
) -> tuple[dict[str, tuple[float, float]], Arrays]:
    """Per label that could be measured, λ and its standard error; and the sums behind them."""
    labels = data.encoder.config.labels
    statistics = data.encoder.statistics
    shuffles = ShuffleCounts(np.array(statistics.shuffle_clicks, ndmin=2), np.array(statistics.shuffle_pages, ndmin=2))
    total = ShuffleSums.empty(len(labels))
    if knows_theta and shuffles.clicks.any() and not statistics.order_leaks:
        for pages, examples in islice(data.latest_shards(processes.share), _LATEST_SHARDS // processes.size):
            total += _sums(scorer, pages, examples, shuffles.covered_slots())
    total = sum(processes.all_gather(total), ShuffleSums.empty(len(labels)))

    found = {}
    sums = {}
    for label, own in zip(labels, total.estimates(_theta_noise(shuffles)), strict=True):
        name = f"competition/{label}"
        sums[name] = np.array([own.score, own.information]) + earlier.get(name, 0)
        if (so_far := Competition(*sums[name].tolist())).is_measured:
            found[label] = so_far.estimate
    return found, sums


def report_competition(ranker: Ranker, data: Prepared, processes: ProcessGroup) -> None:
    last = ranker.config.labels[-1]
    if last in ranker.record.competition and not processes.rank:
        estimate = ranker.record.competition[last]
        sample, _ = next(data.latest_shards(lambda shards: shards))
        log.info(
            " ".join(filter(None, [competition_sentence(last, *estimate), charge_sentence(ranker, sample, *estimate)]))
        )
    elif ranker.config.rank.competition == "auto" and ranker.config.money:
        log.info("No shuffles show yet how far items compete, so `rank.competition: auto` charges nothing.")


def _theta_noise(shuffles: ShuffleCounts) -> np.ndarray | None:
    """[1 + DRAWS, slots]: errors of log θ. Training smooths θ, so they are mostly one error in how steeply it falls."""
    clicks = shuffles.clicks.sum(axis=1)
    if not clicks.any():
        return None
    depths = np.log1p(np.arange(len(clicks)))
    depths -= np.average(depths, weights=clicks)
    steepness = np.random.default_rng(0).normal(0, (clicks @ depths**2 + 1e-9) ** -0.5, DRAWS)
    return np.outer(np.append(0, steepness), depths)


def _sums(scorer: Scorer, pages: Pages, examples: Examples, covered: np.ndarray) -> ShuffleSums:
    config = scorer.layout.config
    is_shuffled = np.logical_or.reduceat(shuffled_rows(pages, config), pages.starts)
    if not is_shuffled.any():
        return ShuffleSums.empty(len(config.labels))
    is_sampled = pages.per_page(HASH) % 1_000 < 1_000 * _OTHERS_PER_SHUFFLED * is_shuffled.mean()
    rows = np.flatnonzero(pages.spread(is_shuffled | is_sampled))
    chosen = pages.select(is_shuffled | is_sampled)

    inputs = examples.inputs.take(rows)
    in_context = InContext(scorer, inputs, chosen, *scorer.shown_and_pointwise_logits(inputs, chosen.lengths))
    gains = scorer.layout.targets.gains
    weights = examples.weights[rows, None]
    predicted = in_context.predicted(config).times(weights)
    slots = examples.slots[rows]
    theta = np.where(np.isin(slots, covered), scorer.position_bias.examination.take(slots, mode="clip"), np.nan)
    outcomes = examples.positives[rows] @ gains * weights
    return ShuffleSums.of(chosen, config, slots, theta, outcomes, predicted, pages.spread(is_sampled)[rows])
