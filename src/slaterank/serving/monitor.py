"""Prometheus metrics, summed over the worker processes.

Each labelled counter starts at 0, or `rate()` would miss it.
"""

import os
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from slaterank.model.answer import Answer
from slaterank.model.ranker import Ranker

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_STATUSES = (200, 400, 401, 413, 422, 499, 500, 503)
_ISSUES = {
    "missing": "Candidates with no value for a feature.",
    "unknown": "Candidates with an id that training never saw.",
    "unlisted": "Candidates with no row in the catalogue.",
    "unpriced": "Candidates with a missing or negative price.",
}
_ARM_COUNTS = {
    "requests": "Pages served.",
    "candidates": "Candidates ranked.",
    "shuffled_pages": "Pages with shuffled slots.",
    "broken_rules": "Slots where a rule gave way.",
}
_OTHER_COLUMN = "(request)"  # requests may name any column, and labels must stay few


class Monitor:
    def __init__(self, arms: Sequence[str]) -> None:
        self._registry = own = CollectorRegistry()

        def counter(name: str, text: str, label: str = "", values: Sequence[object] = ()) -> Counter:
            made = Counter(f"slaterank_{name}", text, [label] if label else [], registry=own)
            for value in values:
                made.labels(value)
            return made

        timed = "Time to build a page, queue included."
        self._seconds = Histogram("slaterank_request_seconds", timed, buckets=_SECONDS, registry=own)
        self._arm_seconds = Histogram("slaterank_arm_request_seconds", timed, ["arm"], buckets=_SECONDS, registry=own)
        self._by_arm = {name: counter(f"arm_{name}", text, "arm", arms) for name, text in _ARM_COUNTS.items()}
        self.requests = counter("requests", "Answers to POST /rank. 499 is a client that left.", "status", _STATUSES)
        self.reloads = counter("reloads", "Attempts to take up a new model.", "result", ("ok", "failed"))
        self.log_rows = counter("log_rows", "Rows of served pages.", "result", ("written", "dropped"))
        self._candidates = counter("candidates", "Candidates ranked.")
        self._issues = {what: counter(what, text, "feature") for what, text in _ISSUES.items()}
        self._rule_columns = counter(
            "missing_rule_columns", "Requests in which no candidate had a rule's column.", "column", [_OTHER_COLUMN]
        )
        for arm in arms:
            self._arm_seconds.labels(arm)

    def meet(self, ranker: Ranker) -> None:
        """Start the counters of a model's own features and rules."""
        roles = ranker.config.columns
        for name, field in ranker.encoder.layout.declared.items():
            for what in ("missing", "unknown") if field.table else ("missing",):
                self._issues[what].labels(name)
        for what, name in (("unknown", roles.item), ("unlisted", roles.item), ("unpriced", roles.price or "")):
            self._issues[what].labels(name or roles.item)
        for rule in ranker.config.rank.rules:
            self._rule_columns.labels(rule.column)

    def count(self, arm: str, ranker: Ranker, answer: Answer, seconds: float) -> None:
        self._seconds.observe(seconds)
        self._arm_seconds.labels(arm).observe(seconds)
        self._candidates.inc(answer.candidate_count)
        is_shuffled = any(item["shuffled"] for item in answer.items)
        broken = sum(item.get("breaks_rule", 0) for item in answer.items)
        for counter, amount in zip(
            self._by_arm.values(), (1, answer.candidate_count, int(is_shuffled), broken), strict=True
        ):
            counter.labels(arm).inc(amount)
        for (what, name), rows in answer.issues.items():
            if rows:
                self._issues[what].labels(name).inc(rows)
        for column in answer.missing_rule_columns:
            is_the_models = any(rule.column == column for rule in ranker.config.rank.rules)
            self._rule_columns.labels(column if is_the_models else _OTHER_COLUMN).inc()

    def text(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        multiprocess.MultiProcessCollector(shared := CollectorRegistry())
        return generate_latest(shared)
