"""What one worker holds: its arms, the store, its metrics and its logs. Bytes in, bytes out."""

import hashlib
import logging
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from slaterank import clock
from slaterank.config.policy import UPSTREAM
from slaterank.errors import DataError
from slaterank.features.block import parse_field
from slaterank.io.cells import to_id
from slaterank.logs.pages import is_nobody
from slaterank.logs.tables.guests import RequestGuests
from slaterank.model.answer import Answer, Exploration, PageRequest
from slaterank.model.ranker import Ranker
from slaterank.model.request import RankRequest, RequestItems, parse_request
from slaterank.serving.arms import Arms, ArmsKeeper
from slaterank.serving.heartbeat import HeartbeatWriter
from slaterank.serving.log_rows import ServedPage
from slaterank.serving.logs import Logs
from slaterank.serving.monitor import Monitor, count_each
from slaterank.serving.settings import Settings
from slaterank.serving.stored_values import Found, StoredValues, complete
from slaterank.serving.times import milliseconds
from slaterank.serving.writes import parse_changes, parse_events
from slaterank.store import open_store
from slaterank.store.protocol import Kind

log = logging.getLogger(__name__)

_MODEL_POLL_SECONDS = 0.5
_POLICY_POLL_SECONDS = 0.25
_ITEMS_POLL_SECONDS = 0.1
_FIRST_COPY_SECONDS = 10  # that a start waits for its copy of the store's items. The rest follows while it serves
_BEAT_SECONDS = 1
_EXPIRY_SECONDS = 60
_RULE_VALUES_SECONDS = 1
_WATCHED_REQUESTS = 200  # whose items are all searched for rules' values. After them, one request in ten is


class _BadStoredValue(Exception):
    """A request may have failed on a value of the store's, and not on one of the caller's."""


class Reply(NamedTuple):
    body: bytes
    ranker: Ranker
    answer: Answer
    listed: RequestItems
    page: ServedPage
    request_bytes: int


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_draining = False
        self.monitor = Monitor()
        self._rng = np.random.default_rng()
        self._stop = threading.Event()
        self._requests = 0
        self._guests = RequestGuests()
        self.stored = self._open_store(settings.store) if settings.store else None
        self._keeper = ArmsKeeper(settings, self._meet)
        self._heartbeat = HeartbeatWriter(settings.deployment) if settings.deployment else None
        self.logs = Logs(settings, lambda: self.arms, self.monitor.count_logged)

    @property
    def arms(self) -> Arms:
        return self._keeper.arms

    @property
    def main(self) -> Ranker:
        return self.arms.main

    @property
    def refusals(self) -> list[str]:
        return self._keeper.refusals

    def start(self) -> None:
        monitor = self.monitor
        self._repeat(_BEAT_SECONDS, self.beat)
        self._repeat(_MODEL_POLL_SECONDS, lambda: count_each(monitor.reloads, self._keeper.follow_models()))
        self._repeat(_POLICY_POLL_SECONDS, lambda: count_each(monitor.policy_reloads, self._keeper.follow_policy()))
        self._repeat(_MODEL_POLL_SECONDS, monitor.restore_files)
        if stored := self.stored:
            self._repeat(_ITEMS_POLL_SECONDS, lambda: stored.follow(seconds=1))
            self._repeat(_EXPIRY_SECONDS, stored.store.expire)
            self._repeat(_RULE_VALUES_SECONDS, self._look_for_rule_values)
        for journal in self.logs.journals.values():
            for thread in journal.threads(self._stop):
                thread.start()

    def stop(self) -> None:
        self._stop.set()
        for journal in self.logs.journals.values():
            journal.flush()
        if self._heartbeat:
            self._heartbeat.stop()

    def beat(self) -> None:
        if self._heartbeat:
            self._heartbeat.beat(self.main, self.refusals, bool(self.stored and self.stored.is_down))

    def reply(self, body: bytes) -> Reply:
        try:
            return self._reply(body, checks_store=False)
        except _BadStoredValue:
            return self._reply(body, checks_store=True)

    def record(self, reply: Reply, seconds: float) -> None:
        """Only a page that was really answered is counted and logged."""
        issues = reply.answer.count_issues()
        self.monitor.count(reply.page.arm, reply.ranker, reply.answer, issues, seconds)
        if self._heartbeat:
            self._heartbeat.count_page(0 if reply.page.model == UPSTREAM else reply.answer.candidate_count, issues)
        self.logs.add_page(reply.page, reply.answer, reply.listed, reply.request_bytes)
        self._requests += 1
        is_watched = self._requests <= _WATCHED_REQUESTS or self._requests % 10 == 0
        holders = [reply.page.context, *(reply.listed.fields if is_watched else reply.page.sources[:1])]
        watch = self.arms.rule_watch
        for name in watch.columns:
            watch.see_values(name, (fields[name] for fields in holders if name in fields))

    def add_events(self, body: bytes) -> int:
        """They are logged first, so that an outage of the store loses no order. A retry counts once."""
        count, events, rows = parse_events(body, self.arms)
        self.logs.add_events(rows)
        if self._heartbeat:
            self._heartbeat.count_events(count)
        if self.stored and events:
            self.stored.store.add_events(events)
        return count

    def write(self, kind: Kind, body: bytes) -> int:
        assert self.stored
        changes = parse_changes(body, kind, self.arms)
        self.stored.store.write(kind, changes)
        watch = self.arms.rule_watch
        for name in watch.columns:
            watch.see_values(name, (fields[name] for _, fields in changes if name in fields))
        if kind == "items":
            self.stored.follow(seconds=0.2)
        return len(changes)

    def forget(self, user: str) -> None:
        self.logs.forget(user)
        if self.stored:
            self.stored.forget(user)

    def _look_for_rule_values(self, arms: Arms | None = None) -> None:
        arms = arms or self.arms
        if self.stored:
            self.stored.show_values(arms.rule_watch, arms.config.columns.item)

    def _reply(self, body: bytes, checks_store: bool) -> Reply:
        arms = self.arms
        now = int(1000 * clock.now())
        request = parse_request(body)
        context = request.context = request.context or {}
        echoed_page_id, page_id = _page_id(request, arms)
        roles = arms.config.columns
        needs_user = bool(arms.definitions or self.logs.journals or self.stored)
        user = self._guests.known_user(_shopper(request, roles.user or "user_id")) if needs_user else None
        visitor = _shopper(request, roles.visitor) if roles.visitor else None
        names_arm = isinstance(request.arm, str) and request.arm in arms.shares
        arm = request.arm if names_arm else arms.arm_of(visitor or user or page_id)
        ranker = arms.rankers[arm]
        version = arms.version_of(arm)

        listed = RequestItems.of(request, ranker.config.columns.item)
        found = self._look_up(arms, ranker, request, listed, user, now)
        if found and checks_store:
            found = self._readable(found, ranker, request)
        added = complete(context, listed.fields, found, arms.spellings) if found else set()
        chance = 0 if request.explore is False else arms.explore
        exploration = Exploration(self._rng, self.settings.explore_top) if self._rng.random() < chance else None
        try:
            page_request = PageRequest(ranker, request, listed, found.past_items if found else None)
            if version == UPSTREAM:
                answer = page_request.answer_in_request_order(exploration)
            else:
                shortlist = ranker.record.shortlist if self.settings.shortlist is None else self.settings.shortlist
                answer = page_request.answer(self.settings.beam, shortlist, exploration)
        except DataError:
            if found and not checks_store and self._readable(found, ranker, request) != found:
                raise _BadStoredValue from None
            raise

        ignored = set(answer.ignored) - added - {roles.visitor, roles.product}
        if request.arm is not None and not names_arm:
            ignored.add("arm")
        fields = {"model": version, "page_id": echoed_page_id, "arm": arm, "items": answer.items}
        fields["ignored"] = sorted(ignored)
        if answer.missing_rule_columns:
            fields["missing_rule_columns"] = answer.missing_rule_columns
        if answer.unpriced:
            fields["unpriced"] = answer.unpriced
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
            candidates=answer.candidate_count,
            context=context,
            entries=answer.items,
            sources=answer.sources,
            places=answer.places,
            money=answer.money,
        )
        return Reply(to_json(fields), ranker, answer, listed, page, len(body))

    def _look_up(
        self,
        arms: Arms,
        ranker: Ranker,
        request: RankRequest,
        listed: RequestItems,
        user: str | None,
        now: int,
    ) -> Found | None:
        if not self.stored:
            return None
        context = request.context or {}
        (given_time,) = milliseconds([context.get(arms.config.columns.time or "time")], ranker.notation)
        # An event of this very millisecond came before the request, unless the caller says when that was.
        return self.stored.look_up(ranker, arms.histories, listed.ids, context, user, given_time or now + 1)

    def _readable(self, found: Found, ranker: Ranker, request: RankRequest) -> Found:
        assert self.stored
        book = ranker.rule_book.with_request(request.rules, None)
        parsers = [*ranker.encoder.parsers, *book.columns_of(book.rules), *map(book.column, book.when_columns)]
        return self.stored.readable(found, parsers, ranker.notation)

    def _open_store(self, where: str) -> StoredValues:
        """A copy of a Redis store's items in the journal's folder lets a server start during an outage."""
        store = open_store(where)
        cache = self.settings.cache
        folder = (self.settings.journal if "://" in where else None) or (cache and cache.with_name("items"))
        if folder is None:
            self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            folder = Path(self._temporary.name)
        name = hashlib.sha256(store.name.encode()).hexdigest()[:16]
        stored = StoredValues(store, folder / f"items-{name}-2.db")
        stored.follow(_FIRST_COPY_SECONDS)
        return stored

    def _meet(self, arms: Arms) -> None:
        self.monitor.meet(arms)
        self._look_for_rule_values(arms)
        for sentence in arms.rule_watch.sentences(of_unseen_columns=False):
            log.warning(sentence)

    def _repeat(self, seconds: float, work: Callable[[], object]) -> None:
        def repeat() -> None:
            while not self._stop.wait(seconds):
                try:
                    work()
                except Exception as error:  # the next time may go better, and nobody else would do this work
                    log.warning(f"{error}")

        threading.Thread(target=repeat, daemon=True).start()


def _page_id(request: RankRequest, arms: Arms) -> tuple[Any, str]:
    """As it was sent, which may be a number, and as text. One is made up if there is none."""
    given = (request.context or {}).get(arms.config.columns.page) if request.page_id is None else request.page_id
    text = parse_field(given, "page_id", to_id)
    if text is None or is_nobody(text):
        given = text = uuid.uuid4().hex
    return given, text


def _shopper(request: RankRequest, name: str) -> str | None:
    holders = (request.context or {}, *request.items[:1])
    given = next((fields[name] for fields in holders if fields.get(name) is not None), None)
    text = parse_field(given, f"context.{name}", to_id)
    return None if is_nobody(text) else text
