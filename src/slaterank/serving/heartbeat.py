"""A worker's counts of the last hour, and its heartbeat in the deployment."""

import hashlib
import os
import socket
import threading
from collections import Counter, defaultdict
from contextlib import suppress

from slaterank import clock
from slaterank.deployment.heartbeats import HEARTBEAT_SECONDS, Heartbeat
from slaterank.deployment.layout import Deployment
from slaterank.features.encoder import DataIssues
from slaterank.features.kinds.category import Category
from slaterank.io.atomic import write_bytes
from slaterank.model.ranker import Ranker

_HOUR_MINUTES = 60
_MOST_VALUES = 10_000  # of a feature whose unknown values are told. With more, it is an id, and many are new


class HeartbeatWriter:
    """Requests only add to counters. `beat` runs in a thread of its own."""

    def __init__(self, deployment: Deployment) -> None:
        self._server = f"{socket.gethostname()}:{os.getpid()}"
        self._file = deployment.heartbeats / f"{hashlib.sha256(self._server.encode()).hexdigest()[:12]}.json"
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._has_stopped = False
        self._counts = Counter[tuple[str, str]]()  # since the last `beat`
        self._minutes: dict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
        self._last_event: float | None = None
        self._written: Heartbeat | None = None

    def count_page(self, scored_candidates: int, issues: DataIssues) -> None:
        with self._lock:
            self._counts.update({("pages", ""): 1, ("candidates", ""): scored_candidates, **issues})

    def count_events(self, count: int) -> None:
        with self._lock:
            self._counts["events", ""] += count

    def beat(self, ranker: Ranker, refusals: list[str], store_is_down: bool) -> None:
        """It is written once a minute, and at once when anything but the counts has changed."""
        now = clock.now()
        counts = self._last_hour(now)
        policy = ranker.rule_book.version
        last = self._written
        news = (ranker.version, policy, refusals, store_is_down)
        is_unchanged = last and (last.version, last.policy, last.refusals, last.store_is_down) == news
        if last and is_unchanged and abs(now - last.time) < HEARTBEAT_SECONDS:
            return
        heartbeat = Heartbeat(
            time=now,
            server=self._server,
            version=ranker.version,
            policy=policy,
            refusals=refusals,
            store_is_down=store_is_down,
            last_event=self._last_event,
            pages=counts["pages", ""],
            events=counts["events", ""],
            candidates=counts["candidates", ""],
            unknown={
                name: counts["unknown", name] for name in _features_with_few_values(ranker) if counts["unknown", name]
            },
        )
        with self._writing:
            self._written = heartbeat  # so a failure is told once a minute
            if not self._has_stopped:
                write_bytes(self._file, heartbeat.model_dump_json().encode(), durable=False)

    def stop(self) -> None:
        with self._writing, suppress(OSError):
            self._has_stopped = True
            self._file.unlink(missing_ok=True)

    def _last_hour(self, now: float) -> Counter[tuple[str, str]]:
        with self._lock:
            latest, self._counts = self._counts, Counter()
        if latest["events", ""]:
            self._last_event = now
        minute = int(now // 60)
        self._minutes[minute].update(latest)
        for earlier in [earlier for earlier in self._minutes if not 0 <= minute - earlier < _HOUR_MINUTES]:
            del self._minutes[earlier]
        return sum(self._minutes.values(), Counter())


def _features_with_few_values(ranker: Ranker) -> list[str]:
    roles = ranker.config.columns
    categories = [feature for feature in ranker.encoder.features.declared.values() if type(feature) is Category]
    names = [feature.name for feature in categories if feature.vocabulary.table_size <= _MOST_VALUES]
    return [name for name in names if name not in (roles.item, roles.user, roles.visitor)]
