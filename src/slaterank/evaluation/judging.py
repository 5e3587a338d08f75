"""What the rankers make of one chunk of pages. This is the costly part of evaluation, which workers can share."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from slaterank.config import Config
from slaterank.corrections.context_sums import Predicted
from slaterank.decoding.given_order import build_in_order
from slaterank.decoding.rules.forms import UNPINNED
from slaterank.decoding.search import Candidates, Placed, build_pages
from slaterank.evaluation.context import InContext
from slaterank.evaluation.examination import LiftScope
from slaterank.evaluation.lift import NOT_PLACED, Reordering
from slaterank.evaluation.metrics import TOP, input_digests, reranked_slots, slots_by_score
from slaterank.evaluation.sums import sortable_bits
from slaterank.features.encoder import DataIssues
from slaterank.logs.labels import Targets
from slaterank.logs.pages import Pages
from slaterank.logs.roles import item_column
from slaterank.model.batch import FilePages, order_by_id, shown_slots
from slaterank.model.ranker import Ranker
from slaterank.model.storing import PortableRanker


@dataclass
class Judgement:
    """Per row."""

    probabilities: dict[str, np.ndarray] = field(default_factory=dict)  # as shown
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # that know nothing of the logged order
    reranked: dict[str, np.ndarray] = field(default_factory=dict)  # slots
    ties: dict[str, np.ndarray] = field(default_factory=dict)
    reordering: Reordering | None = None
    predicted: Predicted | None = None
    money: dict[str, np.ndarray] = field(default_factory=dict)
    issues: DataIssues = field(default_factory=DataIssues)


@dataclass
class JudgingJob:
    config: Config  # the model's, with the log's own roles
    model: PortableRanker
    baseline: PortableRanker | None
    baseline_score: str | None
    lift: LiftScope | None


def judge_pages(job: JudgingJob, pages: Pages) -> tuple[Judgement, Judgement | None]:
    judge = _Judge(job.model.ranker, pages, job)
    if job.baseline:
        return judge.judgement(), _Judge(job.baseline.ranker, pages, job, judge.money).judgement()
    return judge.judgement(), judge.of_scores(pages.numbers(job.baseline_score)) if job.baseline_score else None


class _Judge:
    def __init__(
        self, ranker: Ranker, pages: Pages, job: JudgingJob, money: dict[str, np.ndarray] | None = None
    ) -> None:
        """A baseline is judged in the model's `money`, which it need not know."""
        self._ranker = ranker
        self._pages = pages
        self._job = job
        file_pages = FilePages(ranker, pages)
        valued = file_pages.valued
        self._encoded = file_pages.encoded
        self._candidates = file_pages.candidates()
        self._by_id = order_by_id(pages, item_column(ranker.config).key)
        self._logits, self._pointwise = ranker.scorer.shown_and_pointwise_logits(self._encoded.inputs, pages.lengths)
        self._labels = [label for label in ranker.config.labels if label in job.config.labels]

        # For each measure, the weights that turn the targets' probabilities into its expected gain.
        targets = ranker.encoder.layout.targets
        self._measures = {label: valued.weights(targets, {label: 1}) for label in self._labels}
        self.money = valued.money if money is None else money
        for name, amounts in self.money.items():
            self._measures[name] = amounts[:, None] * (np.arange(len(targets)) == targets.last)

        logged = Targets(job.config)
        self._positives = dict(zip(logged.labels, logged.positives(pages)[:, logged.first].T, strict=True))

    def judgement(self) -> Judgement:
        ranker = self._ranker
        encoded = self._encoded
        encoded.issues.update(ranker.encoder.count_outliers(encoded))
        result = Judgement(money=encoded.money, issues=encoded.issues)
        factors = self._candidates.factors
        slots = shown_slots(ranker, self._pages)
        as_shown = ranker.label_columns(ranker.scorer.probabilities(self._logits, slots, factors))
        pointwise = ranker.scorer.probabilities(self._pointwise, 0, factors)
        for label in self._labels:
            result.probabilities[label] = as_shown[f"p_{label}"]
            result.scores[label] = ranker.label_columns(pointwise)[f"p_{label}"]

        def build(candidates: Candidates, _: np.ndarray, size: int | None = TOP) -> Placed:
            return build_pages(ranker.scorer, candidates, ranker.search(size))

        digests = input_digests(encoded.inputs, ranker.encoder.layout)
        for label in self._labels:
            by_label = replace(self._candidates, value_weights=self._measures[label], charge=None)
            result.reranked[label] = reranked_slots(build, by_label, self._by_id, self._positives[label])
            result.ties[label] = _tie_groups(digests, by_label)
        if self.money:  # all kinds of money are earned on the one page that would be served
            orders = self._positives[self._job.config.labels[-1]]
            result.reranked |= dict.fromkeys(self.money, reranked_slots(build, self._candidates, self._by_id, orders))
            result.ties |= dict.fromkeys(self.money, _tie_groups(digests, self._candidates))

        if scope := self._job.lift:
            candidates, rows = self._movable(scope)
            placed = build(candidates, rows, None)
            result.reordering = self._reordering(rows[placed.row], placed.slot, placed.logits)
            result.predicted = self._predicted()
        return result

    def of_scores(self, column: np.ndarray) -> Judgement:
        """A baseline that sorts by `column`, under the model's rules. For the lift, the model says how context acts."""
        scores = np.nan_to_num(column, nan=-np.finfo(float).max)
        places = slots_by_score(scores, self._pages.lengths, np.argsort(self._by_id))

        def build(candidates: Candidates, rows: np.ndarray, size: int | None = TOP) -> Placed:
            return build_in_order(self._ranker.encoder.layout, candidates, places[rows], size)

        slots = reranked_slots(build, self._candidates, self._by_id, np.any(list(self._positives.values()), axis=0))
        result = Judgement(scores=dict.fromkeys(self._labels, scores), reranked=dict.fromkeys(self._measures, slots))
        by_score = replace(self._candidates, value_weights=self._candidates.constraints.boosts[:, None])
        result.ties = dict.fromkeys(self._measures, _tie_groups(sortable_bits(scores), by_score))
        if scope := self._job.lift:
            candidates, rows = self._movable(scope)
            placed = build(candidates, rows, None)
            order = rows[placed.row]
            lengths = np.diff(np.flatnonzero(placed.slot == 0), append=len(order))
            logits = self._ranker.scorer.shown_logits(self._encoded.inputs.take(order), lengths)
            result.reordering = self._reordering(order, placed.slot, logits)
        return result

    def _movable(self, scope: LiftScope) -> tuple[Candidates, np.ndarray]:
        """The pages that the lift is measured on, and their rows. Items in slots that no shuffle covers are pinned."""
        pages = self._pages
        counted = scope.pages(pages, self._job.config)
        pinned = np.where(scope.covers(scope.slots(pages, self._job.config)), UNPINNED, pages.slots)
        candidates = replace(self._candidates, constraints=replace(self._candidates.constraints, pinned_slots=pinned))
        rows = self._by_id[pages.spread(counted)]
        return candidates.take(rows, pages.lengths[counted]), rows

    def _reordering(self, rows: np.ndarray, slots: np.ndarray, logits: np.ndarray) -> Reordering:
        new_slots = np.full(len(self._logits), NOT_PLACED)
        new_slots[rows] = slots
        new_logits = self._logits.copy()
        new_logits[rows] = logits
        is_unchanged = np.logical_and.reduceat(new_slots == self._pages.slots, self._pages.starts)
        change = self._in_context.of(new_logits, new_slots) - self._in_context.as_shown
        if (demand := self._candidates.factors.demand) is not None:
            change *= demand
        change[self._pages.spread(is_unchanged)] = 0  # there, any difference is rounding
        return Reordering(new_slots, {name: (change * weights).sum(axis=1) for name, weights in self._measures.items()})

    @cached_property
    def _in_context(self) -> InContext:
        return InContext(self._ranker.scorer, self._encoded.inputs, self._pages, self._logits, self._pointwise)

    def _predicted(self) -> Predicted:
        """In the order of the log's labels. A baseline predicts no context effect for one that it lacks."""
        model_labels = self._ranker.config.labels
        columns = [model_labels.index(label) if label in model_labels else 0 for label in self._job.config.labels]
        is_known = np.isin(self._job.config.labels, model_labels)
        return Predicted(*(gains[:, columns] * is_known for gains in self._in_context.predicted(self._job.config)))


def _tie_groups(digests: np.ndarray, candidates: Candidates) -> np.ndarray:
    """Equal for rows whose order only their ids decide."""
    constraints = candidates.constraints
    values = np.hstack([sortable_bits(candidates.value_weights), constraints.excluded[:, None], *constraints.keys])
    return digests + values @ (np.random.default_rng(1).integers(2**62, size=values.shape[1]) | 1)
