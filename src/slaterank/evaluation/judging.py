"""What the rankers make of one chunk of pages. This is the costly part of evaluation, which workers can share."""

from dataclasses import dataclass, field, replace

import numpy as np

from slaterank.config import Config
from slaterank.decoding.rules.forms import UNPINNED
from slaterank.decoding.search import Candidates, build_pages, value_weights
from slaterank.evaluation.lift import NOT_PLACED, LiftScope, Reordering
from slaterank.evaluation.metrics import input_digests, reranked_slots
from slaterank.evaluation.sums import sortable_bits
from slaterank.features.encoder import DataIssues
from slaterank.logs.labels import Targets
from slaterank.logs.pages import Pages, page_of_rows
from slaterank.logs.positions import shuffled_rows
from slaterank.logs.roles import item_column
from slaterank.model.batch import encode_with_rules, order_by_id, shown_slots
from slaterank.model.ranker import Ranker
from slaterank.model.storing import PortableRanker


@dataclass
class Judgement:
    """Per row. `scores` are probabilities, unless they are a baseline's own column."""

    scores: dict[str, np.ndarray] = field(default_factory=dict)
    reranked: dict[str, np.ndarray] = field(default_factory=dict)  # slots
    ties: dict[str, np.ndarray] = field(default_factory=dict)
    reordering: Reordering | None = None
    context: tuple[np.ndarray, np.ndarray] | None = None  # r of the first label: alone, and given the items above
    prices: np.ndarray | None = None
    catalogue_rows: np.ndarray | None = None
    issues: DataIssues = field(default_factory=DataIssues)


@dataclass
class JudgingJob:
    config: Config  # the model's, with the log's own roles
    model: PortableRanker
    baseline: PortableRanker | None
    baseline_score: str | None
    lift: LiftScope | None


def judge_pages(job: JudgingJob, pages: Pages) -> tuple[Judgement, Judgement | None]:
    own = _Judge(job.model.ranker, pages, job)
    if job.baseline:
        return own.judgement(), _Judge(job.baseline.ranker, pages, job).judgement()
    return own.judgement(), own.of_scores(pages.numbers(job.baseline_score)) if job.baseline_score else None


class _Judge:
    def __init__(self, ranker: Ranker, pages: Pages, job: JudgingJob) -> None:
        self._ranker = ranker
        self._pages = pages
        self._job = job
        self._encoded, constraints = encode_with_rules(ranker, pages)
        weights = value_weights(ranker.encoder.layout, self._encoded, ranker.config.value)
        self._candidates = Candidates(self._encoded.inputs, pages.lengths, weights, constraints)
        self._by_id = order_by_id(pages, item_column(ranker.config).key)
        self._logits = ranker.scorer.shown_logits(self._encoded.inputs, pages.lengths)
        targets = ranker.encoder.layout.targets
        # For each measure, the weights that turn the targets' probabilities into its expected gain.
        self._measures = {
            label: np.broadcast_to(targets.gains[:, at], weights.shape)
            for at, label in enumerate(targets.labels)
            if label in job.config.labels
        }
        if job.config.columns.price and ranker.config.columns.price:
            unboosted = replace(self._encoded, boosts=np.ones(len(weights)))
            self._measures["gmv"] = value_weights(ranker.encoder.layout, unboosted, {"gmv": 1})

    def judgement(self) -> Judgement:
        ranker = self._ranker
        pages = self._pages
        encoded = self._encoded
        columns = ranker.label_columns(ranker.scorer.probabilities(self._logits, shown_slots(ranker, pages)))
        result = Judgement(prices=encoded.prices, catalogue_rows=encoded.catalogue_rows, issues=encoded.issues)
        result.scores = {
            label: columns[f"p_{label}"] for label in ranker.config.labels if label in self._job.config.labels
        }
        digests = input_digests(encoded.inputs, ranker.encoder.layout)
        logged = Targets(self._job.config)
        has_label = dict(zip(logged.labels, logged.positives(pages)[:, logged.first].T, strict=True))
        for name in [*result.scores, *(["gmv"] if self._job.config.columns.price else [])]:
            candidates = (
                self._candidates if name == "gmv" else replace(self._candidates, value_weights=self._measures[name])
            )
            gains = has_label.get(name, has_label[self._job.config.labels[-1]]).astype(float)
            result.reranked[name] = reranked_slots(ranker.scorer, candidates, self._by_id, gains, ranker.search(None))
            result.ties[name] = self._tie_groups(digests, candidates)
        if self._job.lift:
            result.reordering = self._served_order(self._job.lift)
            result.context = self._context_effects()
        return result

    def of_scores(self, column: np.ndarray) -> Judgement:
        """A baseline that sorts by `column`. For the lift, the model says how the items above matter."""
        pages = self._pages
        scores = np.nan_to_num(column, nan=-np.finfo(float).max)
        page = page_of_rows(pages.lengths)
        slots = np.empty(len(scores), int)
        slots[np.lexsort((-scores, page))] = pages.slots
        names = [*self._job.config.labels, *(["gmv"] if self._job.config.columns.price else [])]
        result = Judgement(dict.fromkeys(self._job.config.labels, scores), dict.fromkeys(names, slots))
        result.ties = dict.fromkeys(names, sortable_bits(scores))
        if scope := self._job.lift:
            movable = np.flatnonzero(scope.covers(scope.slots(pages, self._job.config)))
            order = np.arange(len(scores))
            order[movable] = movable[np.lexsort((-scores[movable], page[movable]))]
            logits = self._ranker.scorer.shown_logits(self._encoded.inputs.take(order), pages.lengths)
            result.reordering = self._reordering(order, pages.slots, logits)
        return result

    def _tie_groups(self, digests: np.ndarray, candidates: Candidates) -> np.ndarray:
        """Equal for rows whose order only their ids decide."""
        constraints = candidates.constraints
        columns = [sortable_bits(candidates.value_weights), constraints.excluded[:, None], *constraints.keys]
        values = np.hstack(columns)
        return digests + values @ (np.random.default_rng(1).integers(2**62, size=values.shape[1]) | 1)

    def _served_order(self, scope: LiftScope) -> Reordering:
        """The page as the model would serve it. Items in slots that no shuffle covers are pinned where they were."""
        pages = self._pages
        config = self._job.config
        slots = scope.slots(pages, config)
        counted = scope.pages(pages, config)
        pinned = np.where(scope.covers(slots), UNPINNED, pages.slots)
        candidates = replace(self._candidates, constraints=replace(self._candidates.constraints, pinned_slots=pinned))
        rows = self._by_id[pages.spread(counted)]
        placed = build_pages(
            self._ranker.scorer, candidates.take(rows, pages.lengths[counted]), self._ranker.search(None)
        )
        return self._reordering(rows[placed.row], placed.slot, placed.logits)

    def _reordering(self, rows: np.ndarray, slots: np.ndarray, logits: np.ndarray) -> Reordering:
        new_slots = np.full(len(self._logits), NOT_PLACED)
        new_logits = self._logits.copy()
        new_slots[rows] = slots
        new_logits[rows] = logits
        is_unchanged = np.logical_and.reduceat(new_slots == self._pages.slots, self._pages.starts)
        change = self._ranker.scorer.probabilities(new_logits, 0) - self._ranker.scorer.probabilities(self._logits, 0)
        change[self._pages.spread(is_unchanged)] = 0  # there, any difference is rounding
        return Reordering(new_slots, {name: (change * weights).sum(axis=1) for name, weights in self._measures.items()})

    def _context_effects(self) -> tuple[np.ndarray, np.ndarray] | None:
        rows = np.flatnonzero(shuffled_rows(self._pages, self._job.config))
        scorer = self._ranker.scorer
        if not len(rows) or not self._ranker.config.model.layers:
            return None
        alone = scorer.shown_logits(self._encoded.inputs.take(rows), np.ones(len(rows), int))
        return scorer.probabilities(alone, 0)[:, 0], scorer.probabilities(self._logits[rows], 0)[:, 0]
