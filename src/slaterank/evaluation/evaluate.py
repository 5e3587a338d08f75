"""Judging a model on a log: as shown, re-ranked, and by the lift. The views are never mixed."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee

import numpy as np

from slaterank.config import Config, changed
from slaterank.errors import ConfigError, DataError
from slaterank.evaluation.examination import estimate_examination
from slaterank.evaluation.judging import JudgingJob, judge_pages
from slaterank.evaluation.results import Evaluation
from slaterank.evaluation.slices import Slices, slice_column
from slaterank.evaluation.summing import EvaluationSums
from slaterank.evaluation.sums import order_cap
from slaterank.evaluation.tradeoffs import reach
from slaterank.io.cast import number_column, time_column
from slaterank.io.columns import Column
from slaterank.io.progress import track
from slaterank.io.reading import Source
from slaterank.logs.pages import CHUNK_ROWS, Log, Pages, shown_order
from slaterank.logs.positions import count_top_positions, position_base
from slaterank.logs.roles import item_column, outcome_columns
from slaterank.model.batch import ranking_columns, report_issues
from slaterank.model.ranker import Ranker
from slaterank.model.storing import PortableRanker
from slaterank.workers import Workers

log = logging.getLogger(__name__)

_CAP_ORDERS = 100_000  # that the cap on an order is taken from


@dataclass
class Question:
    baseline: Ranker | None = None
    baseline_score: str | None = None
    by: str | None = None
    shuffled: str | None = None
    for_gate: bool = False  # also compute the slices that the gate's checks name


def evaluate_log(
    ranker: Ranker, source: Source, question: Question | None = None, workers: Workers | None = None
) -> Evaluation:
    question = question or Question()
    config = ranker.config
    if question.baseline and question.baseline_score:
        raise ConfigError("Give --baseline or --baseline-score, and not both.")
    if question.shuffled:
        config = changed(config, columns={"shuffled": question.shuffled})
    order = shown_order(config, ranker.encoder.statistics.order_leaks)
    pages = Log(source, config, _columns(ranker, config, question), order)
    for sentence in ranker.rule_watch().sentences(of_unseen_columns=False):
        log.warning(sentence)
    chunks = -(-pages.rows // CHUNK_ROWS)
    shown = _ShownRows(pages, config) if config.data.skip_unshown else pages
    result = evaluate_pages(ranker, shown, pages.origin, question, workers, config, chunks)
    result.reach = reach(next(iter(pages)), config, {"the model": ranker, "the baseline": question.baseline})
    return result


@dataclass
class _ShownRows:
    """A log without the rows that have no position."""

    pages: Log
    config: Config

    def __iter__(self) -> Iterator[Pages]:
        for pages in self.pages:
            is_shown = ~np.isnan(pages.numbers(self.config.columns.position))  # the others stand last on their pages
            if is_shown.any():
                yield Pages(pages.frame.filter(is_shown))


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
    result = Evaluation(config=config, origin=origin, examination=examination, by=question.by)
    result.revenue_cap = _revenue_cap(pages, config)
    item_key = item_column(config).key
    columns = _slicings(config, question)
    slicings = {key: Slices(by, item_key, ranker.encoder.catalogue, pages) for key, by in columns.items()}
    sums = EvaluationSums(ranker, result, slicings, question.baseline_score)
    baseline = PortableRanker(question.baseline) if question.baseline else None
    scope = examination.scope if examination else None
    job = JudgingJob(config, PortableRanker(ranker), baseline, question.baseline_score, scope)
    to_judge, to_count = tee(pages)
    judgements = track((workers or Workers()).map(judge_pages, job, to_judge), "evaluating", chunks, chunks > 0)
    for (judgement, other), chunk in zip(judgements, to_count, strict=True):
        sums.add(chunk, judgement, other)
    if not result.counts["rows"]:
        raise DataError(f"{origin}: no row has a position in '{config.columns.position}', so none was shown.")
    sums.finish()
    if chunks:
        sums.audit.report(origin)
        report_issues(sums.issues, origin, result.counts["rows"])
        for finding in result.drift:
            log.warning(f"{origin}: {finding}")
    return result


def _slicings(config: Config, question: Question) -> dict[str | None, str | None]:
    return {None: question.by} | {check.by: check.by for check in config.gate if check.by and question.for_gate}


def _revenue_cap(pages: Iterable[Pages], config: Config) -> float:
    amounts = np.zeros(0)
    for chunk in pages if config.columns.revenue else ():
        revenue = chunk.numbers(config.columns.revenue)
        amounts = np.append(amounts, revenue[revenue > 0])
        if len(amounts) >= _CAP_ORDERS:
            break
    return order_cap(amounts)


def _columns(ranker: Ranker, config: Config, question: Question) -> list[Column]:
    """A log of the past may well lack today's boosts and rule columns."""
    columns = outcome_columns(config)
    columns += [time_column(config.columns.time, optional=True)] if config.columns.time else []
    columns += [number_column(name) for name in (question.baseline_score, question.shuffled) if name]
    columns += [slice_column(by, ranker.encoder.catalogue) for by in _slicings(config, question).values() if by]
    for one in filter(None, (ranker, question.baseline)):
        if one.config.columns.item != config.columns.item or not set(one.config.labels) & set(config.labels):
            raise ConfigError("The baseline must have the model's item column, and share a label with it.")
        for column in ranking_columns(one):
            if column.type == "vector" and any(other == column and other.size != column.size for other in columns):
                raise ConfigError(f"The two models' vectors '{column.name}' differ in length, so no log suits both.")
            is_only_a_boost = column.name == one.config.columns.boost and column.name not in one.config.features
            is_extra = column.type == "rule" or is_only_a_boost
            columns.append(replace(column, optional=column.optional or is_extra))
    return columns


def _position_base(ranker: Ranker, pages: Iterable[Pages]) -> int | None:
    if not ranker.config.columns.position:
        return None
    log_base = position_base(np.sum([count_top_positions(chunk, ranker.config) for chunk in pages], axis=0))
    return ranker.encoder.statistics.position_base if log_base is None else log_base
