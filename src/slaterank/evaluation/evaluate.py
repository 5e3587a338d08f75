"""Judging a model on a log: as shown, re-ranked, and by the lift. The views are never mixed."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import tee
from typing import Any

import numpy as np

from slaterank.config import Config, changed
from slaterank.errors import ConfigError
from slaterank.evaluation.drift import Drift
from slaterank.evaluation.judging import Judgement, JudgingJob, judge_pages
from slaterank.evaluation.lift import Examination, LiftSums, estimate_examination
from slaterank.evaluation.scorecard import LIFT, Draws, Outcomes, Scorecard
from slaterank.evaluation.slices import Slices, slice_column
from slaterank.evaluation.sums import ALL, BUCKETS, Ratio, Where, interval
from slaterank.features.encoder import DataIssues
from slaterank.io.cast import number_column, time_column
from slaterank.io.columns import Column
from slaterank.io.progress import track
from slaterank.io.reading import Source
from slaterank.logs.audit import Audit
from slaterank.logs.labels import Targets, page_fingerprints, row_weights
from slaterank.logs.pages import CHUNK_ROWS, Log, Pages, shown_order
from slaterank.logs.positions import count_top_positions, position_base, shuffled_rows
from slaterank.logs.roles import item_column, outcome_columns
from slaterank.model.batch import ranking_columns, report_issues, shown_slots
from slaterank.model.ranker import Ranker
from slaterank.model.storing import PortableRanker
from slaterank.workers import Workers

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 30_000


@dataclass
class Question:
    baseline: Ranker | None = None
    baseline_score: str | None = None
    by: str | None = None
    shuffled: str | None = None


@dataclass
class Evaluation:
    config: Config
    origin: str
    model: Draws = field(default_factory=dict)
    reference: Draws = field(default_factory=dict)  # position alone as shown, and the logged order otherwise
    baseline: Draws | None = None
    counts: Counter[str] = field(default_factory=Counter)
    sample: list[Pages] = field(default_factory=list)  # the first pages in hash order, for a closer look
    times: tuple[float, float] = (np.inf, -np.inf)  # the first and last, in days
    examination: Examination | None = None
    units_needed: float | None = None  # per arm of an A/B test, to show the lift of `goal`
    context_slope: np.ndarray | None = None  # observed over predicted context effects, on shuffled rows
    drift: list[str] = field(default_factory=list)
    by: str | None = None  # the column whose values name the slices

    @property
    def goal(self) -> str:
        """What the verdict and the gate judge."""
        return "gmv" if self.config.value.get("gmv") else self.config.labels[-1]

    def difference(self, key: tuple[str, str, str]) -> tuple[float | None, float | None, float | None]:
        assert self.baseline is not None
        return interval(self.model[key] - self.baseline.get(key, np.nan))

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for key, draws in self.model.items():
            row = dict(zip(("label", "metric", "slice", "value", "low", "high"), (*key, *interval(draws)), strict=True))
            if self.baseline is not None:
                row |= dict(zip(("diff", "diff_low", "diff_high"), self.difference(key), strict=True))
            rows.append(row)
        return rows


def evaluate_log(
    ranker: Ranker, source: Source, question: Question | None = None, workers: Workers | None = None
) -> Evaluation:
    question = question or Question()
    config = ranker.config
    if question.baseline and question.baseline_score:
        raise ConfigError("Give --baseline or --baseline-score, and not both.")
    if question.shuffled:
        config = changed(config, columns={"shuffled": question.shuffled})
    pages = Log(
        source, config, _columns(ranker, config, question), shown_order(config, ranker.encoder.statistics.order_leaks)
    )
    chunks = -(-pages.rows // CHUNK_ROWS)
    return evaluate_pages(ranker, pages, pages.origin, question, workers, config, chunks)


def evaluate_pages(
    ranker: Ranker,
    pages: Iterable[Pages],
    origin: str,
    question: Question | None = None,
    workers: Workers | None = None,
    config: Config | None = None,
    chunks: int = 0,
) -> Evaluation:
    """`pages` is iterated several times. Without a count of its `chunks`, there is no progress and no warning."""
    question = question or Question()
    config = config or ranker.config
    examination = None
    if (config.columns.shuffled or config.model.position_bias) and not ranker.encoder.statistics.order_leaks:
        examination = estimate_examination(pages, config, _position_base(ranker, pages))
    slices = Slices(question.by, item_column(config).key, ranker.encoder.catalogue, pages)
    tally = _Tally(ranker, Evaluation(config, origin, examination=examination, by=question.by), question)
    baseline = PortableRanker(question.baseline) if question.baseline else None
    job = JudgingJob(
        config, PortableRanker(ranker), baseline, question.baseline_score, examination.scope if examination else None
    )
    to_judge, to_count = tee(pages)
    judgements = track((workers or Workers()).map(judge_pages, job, to_judge), "evaluating", chunks, chunks > 0)
    for (own, other), chunk in zip(judgements, to_count, strict=True):
        tally.add(chunk, slices.of(chunk), own, other)
    return tally.finish(slices.names, warns=chunks > 0)


def _columns(ranker: Ranker, config: Config, question: Question) -> list[Column]:
    """A log of the past may well lack today's boosts and rule columns."""
    columns = outcome_columns(config)
    columns += [time_column(config.columns.time, optional=True)] if config.columns.time else []
    columns += [number_column(name) for name in (question.baseline_score, question.shuffled) if name]
    columns += [slice_column(question.by, ranker.encoder.catalogue)] if question.by else []
    for one in filter(None, (ranker, question.baseline)):
        if one.config.columns.item != config.columns.item or not set(one.config.labels) & set(config.labels):
            raise ConfigError("The baseline must have the model's item column, and share a label with it.")
        for column in ranking_columns(one):
            if column.type == "vector" and any(other == column and other.size != column.size for other in columns):
                raise ConfigError(f"The two models' vectors '{column.name}' differ in length, so no log suits both.")
            is_extra = column.type == "rule" or (
                column.name == one.config.columns.boost and column.name not in one.config.features
            )
            columns.append(replace(column, optional=column.optional or is_extra))
    return columns


def _position_base(ranker: Ranker, pages: Iterable[Pages]) -> int | None:
    if not ranker.config.columns.position:
        return None
    own = position_base(np.sum([count_top_positions(chunk, ranker.config) for chunk in pages], axis=0))
    return ranker.encoder.statistics.position_base if own is None else own


class _Tally:
    """Adds up the chunks' judgements."""

    def __init__(self, ranker: Ranker, result: Evaluation, question: Question) -> None:
        self._ranker = ranker
        self._result = result
        self._config = result.config
        self._question = question
        self._own = Scorecard()
        self._reference = Scorecard()
        self._other = Scorecard()
        self._lifts = [LiftSums(result.examination) for _ in range(2)] if result.examination else []
        self._audit = Audit(self._config)
        self._issues = DataIssues()
        self._drift = Drift(ranker)
        self._context = Ratio()

    def add(self, pages: Pages, slices: np.ndarray, own: Judgement, other: Judgement | None) -> None:
        outcomes = self._outcomes(pages, slices, own)
        self._audit.add(pages)
        self._drift.add(pages)
        self._issues.update(own.issues)
        self._count(pages, outcomes)
        self._add_reference(pages, outcomes)
        for at, (card, judgement) in enumerate(((self._own, own), (self._other, other))):
            if judgement:
                self._add_judgement(
                    card, outcomes, judgement, are_probabilities=not (at and self._question.baseline_score)
                )
                if judgement.reordering:
                    self._lifts[at].add(pages, self._config, outcomes, judgement.reordering)
        if own.context:
            self._add_context(pages, outcomes, *own.context)

    def finish(self, slices: list[str], warns: bool) -> Evaluation:
        result = self._result
        rows = self._result.counts["rows"]
        result.model = self._own.draws(slices)
        result.reference = self._reference.draws(slices)
        if self._question.baseline or self._question.baseline_score:
            result.baseline = self._other.draws(slices) | (self._lifts[1].draws() if self._lifts else {})
        if self._lifts:
            lifts = {key: draws for key, draws in self._lifts[0].draws().items() if not np.isnan(draws[0])}
            result.model |= lifts
            result.reference |= dict.fromkeys(lifts, np.zeros(1))
            result.counts.update(lift_rows=self._lifts[0].rows, fixed_rows=self._lifts[0].fixed_rows)
            if (draws := lifts.get((result.goal, LIFT, "all"))) is not None:
                result.units_needed = self._lifts[0].units_needed(result.goal, draws[0])
            result.context_slope = self._context.draws().get(ALL)
        result.drift = self._drift.findings(self._issues, rows)
        if warns:
            self._audit.report(result.origin)
            report_issues(self._issues, result.origin, rows)
            for finding in result.drift:
                log.warning(f"{result.origin}: {finding}")
        return result

    def _outcomes(self, pages: Pages, slices: np.ndarray, own: Judgement) -> Outcomes:
        config = self._config
        targets = Targets(self._config)
        positives = targets.positives(pages)
        gains = dict(zip(config.labels, (positives @ targets.gains).T, strict=True))
        if config.columns.price and own.prices is not None:
            gains["gmv"] = own.prices * positives[:, targets.last]
        return Outcomes(pages.lengths, row_weights(pages, config), Where(pages.units(config) % BUCKETS, slices), gains)

    def _count(self, pages: Pages, outcomes: Outcomes) -> None:
        result = self._result
        training = self._ranker.training
        for label in self._config.labels:
            positives = np.add.reduceat(outcomes.gains[label] > 0, outcomes.starts, dtype=int)
            result.counts[f"no {label}"] += int((positives == 0).sum())
            result.counts[f"only {label}"] += int((positives == pages.lengths).sum())
        if name := self._question.baseline_score:
            result.counts["no baseline score"] += int(np.isnan(pages.numbers(name)).sum())
        if result.counts["rows"] < _SAMPLE_ROWS:
            result.sample.append(pages)
        seen = training.seen.holds(page_fingerprints(pages, self._config)).sum() if training else 0
        result.counts.update(rows=len(pages.frame), pages=len(pages), seen=int(seen))
        if (times := pages.frame.get_column(f"time:{self._config.columns.time}", default=None)) is not None:
            known = times.drop_nulls().to_numpy()
            result.times = known.min(initial=result.times[0]), known.max(initial=result.times[1])

    def _add_reference(self, pages: Pages, outcomes: Outcomes) -> None:
        slot_rates = np.array(self._ranker.encoder.statistics.slot_rates)
        targets = Targets(self._config)
        by_slot = slot_rates.take(shown_slots(self._ranker, pages), axis=0, mode="clip")
        for label, at in zip(targets.labels, targets.first, strict=True):
            self._reference.add_probabilities(outcomes, label, by_slot[:, at])
        for name in outcomes.gains:
            self._reference.add_reranked(outcomes, name, pages.slots)

    @staticmethod
    def _add_judgement(card: Scorecard, outcomes: Outcomes, judgement: Judgement, are_probabilities: bool) -> None:
        for name, slots in judgement.reranked.items():
            if (scores := judgement.scores.get(name)) is not None and are_probabilities:
                card.add_probabilities(outcomes, name, scores)
            elif scores is not None:
                card.add_scores(outcomes, name, scores, np.maximum.reduceat(scores, outcomes.starts))
            card.add_reranked(outcomes, name, slots, judgement.ties[name])

    def _add_context(self, pages: Pages, outcomes: Outcomes, alone: np.ndarray, in_context: np.ndarray) -> None:
        """On shuffled rows the items above are random.

        So the slope of the surprise on the predicted effect is causal.
        """
        examination = self._result.examination
        assert examination
        rows = shuffled_rows(pages, self._config)
        slots = examination.scope.slots(pages, self._config)[rows]
        theta = examination.rates[0].take(slots, mode="clip")
        effect = theta * (in_context - alone)
        surprise = (outcomes.gains[self._config.labels[0]][rows] > 0) - theta * alone
        effect -= (np.bincount(slots, effect) / np.maximum(np.bincount(slots), 1))[slots]  # the rest is position bias
        weights = outcomes.weights[rows] * examination.scope.covers(slots)
        self._context.add(
            Where(outcomes.rows.bucket[rows], slots * 0), weights * effect * surprise, weights * effect**2
        )
