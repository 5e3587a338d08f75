"""Prometheus metrics, summed over the worker processes.

Each labelled counter starts at 0, or `rate()` would miss it.
"""

import os
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess, values
from prometheus_client.core import GaugeMetricFamily

from slaterank.features.encoder import DataIssues
from slaterank.features.kinds.number import Number
from slaterank.model.answer import Answer
from slaterank.model.ranker import Ranker
from slaterank.serving.arms import Arms

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_PROBABILITIES = (0.0003, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
_STATUSES = (200, 400, 401, 403, 413, 422, 499, 500, 503)
_ISSUES = {
    "missing": "Candidates with no value for a feature.",
    "unknown": "Candidates with an id that training never saw.",
    "unlisted": "Candidates with no row in the catalogue.",
    "unpriced": "Candidates with a missing or negative price.",
    "beyond_evidence": "Candidates with a price or an amount far above those that the log has seen sell.",
    "outside": "Candidates with a number outside its training range.",
}
_ARM_COUNTS = {
    "requests": "Pages served.",
    "candidates": "Candidates ranked.",
    "shuffled_pages": "Pages with shuffled slots.",
    "broken_rules": "Slots where a rule gave way.",
}
_OTHER_COLUMN = "(request)"  # requests may name any column, and labels must stay few
_SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"


class Monitor:
    def __init__(self) -> None:
        self._generation = 0
        if _SHARED_FOLDER in os.environ:
            values.ValueClass = values.MultiProcessValue(self._identifier)
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, label: str = "", known: Sequence[object] = ()) -> Counter:
            made = Counter(f"slaterank_{name}", text, [label] if label else [], registry=registry)
            for value in known:
                made.labels(value)
            return made

        timed = "Time to build a page, queue included."
        self._seconds = Histogram("slaterank_request_seconds", timed, buckets=_SECONDS, registry=registry)
        self._arm_seconds = Histogram(
            "slaterank_arm_request_seconds", timed, ["arm"], buckets=_SECONDS, registry=registry
        )
        predicted = "A page's mean predicted probability."
        self._predictions = Histogram(
            "slaterank_prediction", predicted, ["arm", "label"], buckets=_PROBABILITIES, registry=registry
        )
        self._by_arm = {name: counter(f"arm_{name}", text, "arm") for name, text in _ARM_COUNTS.items()}
        self.requests = counter("requests", "Answers to POST /rank. 499 is a client that left.", "status", _STATUSES)
        self.reloads = counter("reloads", "Attempts to take up a new model.", "result", ("ok", "failed"))
        self.policy_reloads = counter("policy_reloads", "Attempts to take up a new policy.", "result", ("ok", "failed"))
        self.log_rows = counter("log_rows", "Rows of served pages.", "result", ("written", "dropped"))
        self.store_failures = counter(
            "store_failures", "Pages built without the store, and refused writes.", "of", ("read", "write")
        )
        self.writes = counter("writes", "Rows that were acknowledged.", "kind", ("events", "items", "users"))
        self._candidates = counter("candidates", "Candidates ranked.")
        self._issues = {what: counter(what, text, "feature") for what, text in _ISSUES.items()}
        self._rule_columns = counter(
            "missing_rule_columns", "Requests in which no candidate had a rule's column.", "column", [_OTHER_COLUMN]
        )
        self._labelled = cache(lambda metric, *labels: metric.labels(*labels))  # `labels` takes a lock, and checks

    def meet(self, arms: Arms) -> None:
        for arm in arms.shares:
            for metric in (self._arm_seconds, *self._by_arm.values()):
                metric.labels(arm)
        for arm, ranker in arms.scoring_rankers.items():
            self._meet_model(arm, ranker)

    def count_logged(self, log: str, result: str, rows: int) -> None:
        if log == "pages" or result == "dropped":
            self.log_rows.labels(result).inc(rows)

    def _meet_model(self, arm: str, ranker: Ranker) -> None:
        """Start the counters of a model's own features, labels and rules."""
        roles = ranker.config.columns
        for name, field in ranker.encoder.layout.declared.items():
            self._issues["missing"].labels(name)
            if field.table:
                self._issues["unknown"].labels(name)
            if type(ranker.encoder.features.declared[name]) is Number:
                self._issues["outside"].labels(name)
        for what, name in (("unknown", roles.item), ("unlisted", roles.item), ("unpriced", roles.price or "")):
            self._issues[what].labels(name or roles.item)
        for name in ranker.config.money.values() or [roles.item]:
            self._issues["beyond_evidence"].labels(name)
        for bound in ranker.rule_book.rules:
            self._rule_columns.labels(bound.rule.column)
        for label in ranker.config.labels:
            self._predictions.labels(arm, label)

    def count(self, arm: str, ranker: Ranker, answer: Answer, issues: DataIssues, seconds: float) -> None:
        items = answer.items
        self._seconds.observe(seconds)
        self._labelled(self._arm_seconds, arm).observe(seconds)
        self._candidates.inc(answer.candidate_count)
        amounts = {
            "requests": 1,
            "candidates": answer.candidate_count,
            "shuffled_pages": int(any(item["shuffled"] for item in items)),
            "broken_rules": sum(item.get("breaks_rule", 0) for item in items),
        }
        for name, amount in amounts.items():
            self._labelled(self._by_arm[name], arm).inc(amount)
        if items and items[0]["value"] is not None:  # the `upstream` arm has no scores
            for label in ranker.config.labels:
                mean = sum(item[f"p_{label}"] for item in items) / len(items)
                self._labelled(self._predictions, arm, label).observe(mean)
        for (what, name), rows in issues.items():
            if rows and what in self._issues:
                self._labelled(self._issues[what], name).inc(rows)
        for column in answer.missing_rule_columns:
            book = ranker.rule_book
            is_known = column in book.when_columns or any(bound.rule.column == column for bound in book.rules)
            self._rule_columns.labels(column if is_known else _OTHER_COLUMN).inc()

    def restore_files(self) -> None:
        """If a cleaner has removed this worker's files, it starts new ones. Its counters then start again from 0."""
        if _SHARED_FOLDER not in os.environ:
            return
        folder = Path(os.environ[_SHARED_FOLDER])
        if not all((folder / f"{kind}_{self._identifier()}.db").exists() for kind in ("counter", "histogram")):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._generation += 1
            self._candidates.inc(0)  # the client opens its files anew when it sees the new identifier

    def text(self, arms: Arms, backlogs: dict[str, int], refusals: int) -> bytes:
        """The gauges are this worker's. `backlogs` has each log's bytes that wait in its journal."""
        registry = self._registry
        if _SHARED_FOLDER in os.environ:
            self.restore_files()
            multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        gauges: Any = _Gauges(arms, backlogs, refusals)
        return generate_latest(registry) + generate_latest(gauges)

    def _identifier(self) -> str:
        return f"{os.getpid()}-{self._generation}"


class _Gauges:
    def __init__(self, arms: Arms, backlogs: dict[str, int], refusals: int) -> None:
        self._arms = arms
        self._refusals = refusals
        self._backlogs = backlogs

    def collect(self) -> Iterator[GaugeMetricFamily]:
        info = GaugeMetricFamily("slaterank_model_info", "What each arm serves.", labels=["arm", "model", "policy"])
        age = GaugeMetricFamily("slaterank_model_age_seconds", "Since its folder was written.", labels=["arm"])
        skipped = GaugeMetricFamily("slaterank_policy_skipped", "Entries that its model cannot serve.", labels=["arm"])
        for arm, ranker in self._arms.scoring_rankers.items():
            info.add_metric([arm, ranker.version, ranker.rule_book.version or ""], 1)
            age.add_metric([arm], time.time() - self._arms.written_at[arm])
            skipped.add_metric([arm], len(ranker.rule_book.skipped))
        backlog = GaugeMetricFamily("slaterank_log_backlog_bytes", "What waits in a log's journal.", labels=["log"])
        for name, size in self._backlogs.items():
            backlog.add_metric([name], size)
        unmatched = self._arms.rule_watch.unmatched_count
        yield GaugeMetricFamily("slaterank_unmatched_rule_values", "That rules name, and nothing has had.", unmatched)
        yield GaugeMetricFamily(
            "slaterank_refusals", "Policies, configs and models that are not served.", self._refusals
        )
        yield from (info, age, skipped, backlog)


def count_each(counter: Counter, results: list[str]) -> None:
    for result in results:
        counter.labels(result).inc()
