"""Measuring competition on the training log's shuffles and pairs of orders. The estimates add up over warm starts."""

import logging

import numpy as np

from slaterank.decoding.scorer import Scorer
from slaterank.evaluation.competition import Competition, ShuffleSums
from slaterank.evaluation.context import InContext
from slaterank.evaluation.order_pairs import OrderPairs
from slaterank.evaluation.sums import DRAWS
from slaterank.evaluation.verdicts import charge_sentence, competition_sentence
from slaterank.features.statistics import Statistics
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import HASH, Pages
from slaterank.logs.positions import ShuffleCounts, shuffled_rows
from slaterank.model.ranker import Ranker
from slaterank.preparation.prepared import Prepared
from slaterank.preparation.shards import Examples
from slaterank.training.processes import ProcessGroup
from slaterank.training.residuals import ScoredRows

log = logging.getLogger(__name__)

_ORDER_PAIRS = "competition/@pairs"
_OTHERS_PER_SHUFFLED = 4  # pages. Scoring more of those that were not shuffled would add little


class ShuffleCollector:
    def __init__(self, scorer: Scorer, statistics: Statistics, knows_theta: bool) -> None:
        self._scorer = scorer
        self._labels = scorer.layout.config.labels
        clicks = np.array(statistics.shuffle_clicks, ndmin=2)
        self._counts = ShuffleCounts(clicks, np.array(statistics.shuffle_pages, ndmin=2))
        self._total = ShuffleSums.empty(len(self._labels))
        self.can_measure = bool(knows_theta and clicks.any() and not statistics.order_leaks)

    def add(self, pages: Pages, examples: Examples) -> None:
        if self.can_measure:
            self._total += _sums(self._scorer, pages, examples, self._counts.covered_slots())

    def fit(self, processes: ProcessGroup, earlier: Arrays) -> tuple[dict[str, tuple[float, float]], Arrays]:
        """Per label that could be measured, λ and its standard error; and the sums behind them."""
        total = sum(processes.all_gather(self._total), ShuffleSums.empty(len(self._labels)))
        found = {}
        sums = {}
        for label, measured in zip(self._labels, total.estimates(_theta_noise(self._counts)), strict=True):
            name = f"competition/{label}"
            sums[name] = np.array([measured.score, measured.information]) + earlier.get(name, 0)
            if (so_far := Competition(*sums[name].tolist())).is_measured:
                found[label] = so_far.estimate
        return found, sums


def measure_exclusivity(scorer: Scorer, rows: ScoredRows, earlier: Arrays) -> tuple[float, Arrays]:
    last = scorer.layout.targets.first[-1]
    probabilities = scorer.probabilities(rows.logits, rows.slots)[:, last]
    pairs = OrderPairs.of(rows.positives[:, last], probabilities, np.flatnonzero(rows.places == 0))
    pairs.sums += earlier.get(_ORDER_PAIRS, 0)
    return pairs.exclusivity, {_ORDER_PAIRS: pairs.sums}


def report_competition(ranker: Ranker, data: Prepared) -> None:
    last = ranker.config.labels[-1]
    if last in ranker.record.competition:
        estimate, error = ranker.record.competition[last]
        sample, _ = next(data.latest_shards(lambda shards: shards))
        sentences = [competition_sentence(last, estimate, error), charge_sentence(ranker, sample, estimate)]
        log.info(" ".join(filter(None, sentences)))
    if ranker.exclusivity:
        log.info(
            f"A page has two of '{last}' only {1 - ranker.exclusivity:.0%} as often as independent items would give."
            " So items are charged for the sales that they take from each other. `rank.competition: 0` turns that off."
        )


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
