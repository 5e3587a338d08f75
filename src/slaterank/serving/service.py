"""What one worker holds: its arms' models, the policy, the store, its metrics and its logs. Bytes in, bytes out."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from slaterank.errors import ConfigError, StoreUnavailable
from slaterank.features.block import parse_field
from slaterank.io.atomic import check_writable
from slaterank.io.cells import to_id
from slaterank.io.storage import locate
from slaterank.logs.pages import is_nobody
from slaterank.model.answer import Answer, Exploration, PageRequest, answer_request
from slaterank.model.ranker import Ranker
from slaterank.model.request import CandidateList, RankRequest, parse_request
from slaterank.serving.event_log import EventLog
from slaterank.serving.log_rows import ServedPage
from slaterank.serving.monitor import Monitor
from slaterank.serving.page_log import PageLog
from slaterank.serving.reloading import FollowedModel, FollowedPolicy
from slaterank.serving.settings import MAIN, UPSTREAM, Settings
from slaterank.serving.stored_values import Found, StoredValues, complete
from slaterank.serving.times import milliseconds
from slaterank.serving.writes import parse_changes, parse_events
from slaterank.store import open_store
from slaterank.store.protocol import Kind

log = logging.getLogger(__name__)

_MODEL_POLL_SECONDS = 0.5
_POLICY_POLL_SECONDS = 0.2
_EXPIRY_SECONDS = 60


class Reply(NamedTuple):
    body: bytes
    ranker: Ranker
    page: ServedPage


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_draining = False
        self.monitor = Monitor(settings.arm_names)
        self._rng = np.random.default_rng()
        self._stop = threading.Event()

        folders = {MAIN: settings.model} | {arm.name: arm.model for arm in settings.arms if arm.model != UPSTREAM}
        self.models = {name: FollowedModel(folder, settings) for name, folder in folders.items()}
        self._policy = FollowedPolicy(settings.policy) if settings.policy else None
        self._binding = threading.Lock()
        self.rankers: dict[str, Ranker] = {}  # each arm's model under the policy. A request takes its own once
        self.mismatched_rules: list[str] = []
        self._bind()

        self.page_log = None
        if settings.log:
            check_writable(locate(settings.log), is_folder=True)
            self.page_log = PageLog(
                locate(settings.log),
                lambda: list(self.rankers.values()),
                lambda result, rows: self.monitor.log_rows.labels(result).inc(rows),
            )
        self.event_log = None
        if settings.event_log:
            check_writable(locate(settings.event_log), is_folder=True)
            self.event_log = EventLog(locate(settings.event_log), lambda: self.main.config)
        self.stored = self._open_store(settings.store) if settings.store else None

    @property
    def main(self) -> Ranker:
        return self.rankers[MAIN]

    @property
    def _logs(self) -> list[PageLog | EventLog]:
        return [own for own in (self.page_log, self.event_log) if own]

    def start(self) -> None:
        self._repeat(_MODEL_POLL_SECONDS, self._follow_models)
        self._repeat(_MODEL_POLL_SECONDS, self.monitor.restore_files)
        if self._policy:
            self._repeat(_POLICY_POLL_SECONDS, self._follow_policy)
        if self.stored:
            self._repeat(_EXPIRY_SECONDS, self.stored.store.expire)
        for own in self._logs:
            threading.Thread(target=own.keep_flushing, args=(self._stop,), daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        for own in self._logs:
            own.flush()

    def reply(self, body: bytes) -> Reply:
        now = int(1000 * time.time())
        request = parse_request(body)
        request.context = request.context or {}
        echoed_page_id, user = self._page_and_user(request)  # as it was sent, which may be a number
        page_id = parse_field(echoed_page_id, "page_id", to_id)
        if page_id is None:
            page_id = echoed_page_id = uuid.uuid4().hex
        names_arm = request.arm in self.settings.arm_names
        arm = request.arm if names_arm else self.settings.arm_of(user or page_id)
        ranker = self.rankers.get(arm, self.main)
        version = ranker.version if arm in self.models else UPSTREAM
        chance = 0 if request.explore is False else self.settings.explore

        answer, found = self._answer(ranker, request, arm, user, now, self._rng.random() < chance)
        ignored = set(answer.ignored)
        if request.arm is not None and not names_arm:
            ignored.add("arm")
        if not isinstance(request.explore, bool | None):
            ignored.add("explore")
        fields = {"model": version, "page_id": echoed_page_id, "arm": arm, "items": answer.items}
        fields["ignored"] = sorted(ignored)
        if answer.missing_rule_columns:
            fields["missing_rule_columns"] = answer.missing_rule_columns
        if unpriced := answer.issues["unpriced", ranker.config.columns.price or ""]:
            fields["unpriced"] = unpriced
        if ranker.rule_book.version:
            fields["policy"] = ranker.rule_book.version
        if found and not found.is_fresh:
            fields["store"] = "unavailable"
            self.monitor.store_failures.labels("read").inc()
        page = ServedPage(
            page_id=page_id,
            user=user,
            time=now,
            arm=arm,
            model=version,
            policy=ranker.rule_book.version,
            shuffle_chance=chance,
            context=request.context,
            answer=answer,
            request_bytes=len(body) + (found.size if found else 0),
        )
        return Reply(to_json(fields), ranker, page)

    def record(self, reply: Reply, seconds: float) -> None:
        """Only a page that was really answered is counted and logged."""
        self.monitor.count(reply.page.arm, reply.ranker, reply.page.answer, seconds)
        if self.page_log:
            self.page_log.add(reply.page)

    def add_events(self, body: bytes) -> int:
        labels = dict.fromkeys((*self.main.config.labels, *self.settings.histories.values()))
        events, rows = parse_events(body, self.main, labels)
        if self.stored:
            self.stored.store.add_events(events)
        if self.event_log and rows:
            self.event_log.add(rows)
        return len(rows)

    def write(self, kind: Kind, body: bytes) -> int:
        assert self.stored
        changes = parse_changes(body, kind, self.main)
        self.stored.write(kind, changes)
        return len(changes)

    def _answer(
        self, ranker: Ranker, request: RankRequest, arm: str, user: str | None, now: int, explores: bool
    ) -> tuple[Answer, Found | None]:
        settings = self.settings
        exploration = Exploration(self._rng, settings.explore_top) if explores else None
        listed = CandidateList.of(request, ranker.config.columns.item)
        found = self._look_up(ranker, request, listed, user, now)
        assert request.context is not None
        added = complete(request.context, listed.items.values(), found) if found else set()

        if arm in self.models:
            answer = answer_request(ranker, request, settings.beam, settings.shortlist, exploration, listed)
        else:
            answer = PageRequest(ranker, request, listed).answer_in_request_order(exploration)
        if found:
            answer.ignored = [name for name in answer.ignored if name not in added]
            answer.missing_rule_columns = list(dict.fromkeys((*answer.missing_rule_columns, *found.unknown_columns)))
        return answer, found

    def _look_up(
        self, ranker: Ranker, request: RankRequest, listed: CandidateList, user: str | None, now: int
    ) -> Found | None:
        if not self.stored:
            return None
        context = request.context or {}
        (given_time,) = milliseconds([context.get(ranker.config.columns.time or "time")], ranker.notation)
        book = ranker.rule_book.with_request(request.rules, None)
        ruled = {*(own.rule.column for own in book.rules), *book.when_columns} - {ranker.config.columns.item}
        # An event of this very millisecond came before the request, unless the caller says when that was.
        return self.stored.look_up(ranker, listed.ids, user, given_time or now + 1, sorted(ruled))

    def _page_and_user(self, request: RankRequest) -> tuple[Any, str | None]:
        settings = self.settings
        roles = self.main.config.columns
        name = roles.user or "user_id"
        context = request.context or {}
        given = next((fields[name] for fields in (context, *request.items[:1]) if fields.get(name) is not None), None)
        user = parse_field(given, f"context.{name}", to_id) if settings.arms or settings.log or settings.store else None
        page_id = context.get(roles.page) if request.page_id is None else request.page_id
        is_unnamed = isinstance(page_id, str) and is_nobody(page_id)
        return None if is_unnamed else page_id, None if is_nobody(user) else user

    def _open_store(self, where: str) -> StoredValues:
        for name in self.settings.histories:
            feature = self.main.config.features.get(name)
            if feature and feature.kind != "history":
                raise ConfigError(f"--history {name}: the model reads that column as a {feature.kind}.")
            if not feature:
                log.warning(f"--history {name}: the model has no such feature, so that history is only logged.")
        store = open_store(where)
        try:
            store.check()
        except StoreUnavailable as error:  # a worker that restarts during an outage must still serve
            log.warning(f"{error} The server starts without it.")
        return StoredValues(store, self.settings.histories)

    def _bind(self) -> None:
        with self._binding:
            policy = self._policy.policy if self._policy else None
            self.rankers = {arm: model.ranker.under(policy) for arm, model in self.models.items()}
            for arm, ranker in self.rankers.items():
                self.monitor.meet(arm, ranker)
            self.mismatched_rules = self.main.mismatched_rules()
            for sentence in self.mismatched_rules:
                log.warning(sentence)

    def _follow_models(self) -> None:
        for model in self.models.values():
            if result := model.poll():
                self.monitor.reloads.labels(result).inc()
                if result == "ok":
                    self._bind()

    def _follow_policy(self) -> None:
        if self._policy and (result := self._policy.poll()):
            self.monitor.policy_reloads.labels(result).inc()
            if result == "ok":
                self._bind()

    def _repeat(self, seconds: float, work: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._stop.wait(seconds):
                try:
                    work()
                except Exception as error:  # the next time may go better, and nobody else would do this work
                    log.warning(f"{error}")

        threading.Thread(target=repeat, daemon=True).start()
