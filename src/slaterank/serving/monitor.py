"""Prometheus metrics, summed over the worker processes."""

import os

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

from slaterank.model.tables import Gaps

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
_GAPS = {
    "missing": "Candidates with no value for a feature.",
    "unknown": "Candidates with an id that training never saw.",
    "unlisted": "Candidates with no row in the catalogue.",
    "unpriced": "Candidates with a missing or negative price.",
}


class Monitor:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()
        self.seconds = Histogram(
            "slaterank_request_seconds", "Time to build a page, queue included.", buckets=_SECONDS, registry=own
        )
        self.requests = Counter("slaterank_requests", "Answers to POST /rank.", ["status"], registry=own)
        self.reloads = Counter("slaterank_reloads", "Attempts to take up a new model.", ["result"], registry=own)
        self._candidates = Counter("slaterank_candidates", "Candidates ranked.", registry=own)
        self._gaps = {
            what: Counter(f"slaterank_{what}", text, ["feature"], registry=own) for what, text in _GAPS.items()
        }

    def count(self, gaps: Gaps) -> None:
        for (what, name), rows in gaps.items():
            (self._gaps[what].labels(name) if name else self._candidates).inc(rows)

    def text(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        multiprocess.MultiProcessCollector(shared := CollectorRegistry())
        return generate_latest(shared)
