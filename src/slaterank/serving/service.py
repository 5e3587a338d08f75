"""What one worker holds: its arms' models, its metrics and its log. It turns a request's bytes into the answer's."""

import threading
import time
import uuid
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from slaterank.features.block import parse_field
from slaterank.io.atomic import check_writable
from slaterank.io.cells import to_id
from slaterank.io.storage import locate
from slaterank.logs.pages import ANONYMOUS
from slaterank.model.answer import Exploration, answer_in_request_order, answer_request
from slaterank.model.ranker import Ranker
from slaterank.model.request import RankRequest, parse_request
from slaterank.serving.monitor import Monitor
from slaterank.serving.page_log import PageLog, ServedPage
from slaterank.serving.reloading import FollowedModel
from slaterank.serving.settings import MAIN, UPSTREAM, Settings

_POLL_SECONDS = 0.5


class Reply(NamedTuple):
    body: bytes
    ranker: Ranker
    page: ServedPage


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_draining = False
        folders = {MAIN: settings.model} | {arm.name: arm.model for arm in settings.arms if arm.model != UPSTREAM}
        self.models = {name: FollowedModel(folder, settings) for name, folder in folders.items()}
        self.monitor = Monitor([MAIN, *(arm.name for arm in settings.arms)])
        self._rng = np.random.default_rng()
        self._stop = threading.Event()
        self.page_log = None
        for ranker in self._rankers():
            self.monitor.meet(ranker)
        if settings.log:
            check_writable(locate(settings.log), is_folder=True)
            self.page_log = PageLog(
                locate(settings.log), self._rankers, lambda result, rows: self.monitor.log_rows.labels(result).inc(rows)
            )

    @property
    def main(self) -> Ranker:
        return self.models[MAIN].ranker

    def start(self) -> None:
        threading.Thread(target=self._follow_models, daemon=True).start()
        if self.page_log:
            threading.Thread(target=self.page_log.keep_flushing, args=(self._stop,), daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        if self.page_log:
            self.page_log.flush()

    def reply(self, body: bytes) -> Reply:
        request = parse_request(body)
        settings = self.settings
        now = time.time()
        echoed_page_id, user = self._page_and_user(request)  # as it was sent, which may be a number
        page_id = parse_field(echoed_page_id, "page_id", to_id)
        if page_id is None:
            page_id = echoed_page_id = uuid.uuid4().hex
        arm = settings.arm_of(user or page_id)
        exploration = Exploration(self._rng, settings.explore_top) if self._rng.random() < settings.explore else None
        if arm in self.models:
            ranker = self.models[arm].ranker
            answer = answer_request(ranker, request, settings.beam, settings.shortlist, exploration)
            version = ranker.version
        else:
            ranker = self.main
            answer = answer_in_request_order(ranker, request, exploration)
            version = UPSTREAM
        fields: dict[str, Any] = {
            "model": version,
            "page_id": echoed_page_id,
            "arm": arm,
            "items": answer.items,
            "ignored": answer.ignored,
        }
        if answer.missing_rule_columns:
            fields["missing_rule_columns"] = answer.missing_rule_columns
        return Reply(
            to_json(fields), ranker, ServedPage(page_id, user, now, arm, version, request.context or {}, answer)
        )

    def record(self, reply: Reply, seconds: float) -> None:
        """Only a page that was really answered is counted and logged."""
        self.monitor.count(reply.page.arm, reply.ranker, reply.page.answer, seconds)
        if self.page_log:
            self.page_log.add(reply.page)

    def _page_and_user(self, request: RankRequest) -> tuple[Any, str | None]:
        roles = self.main.config.columns
        name = roles.user or "user_id"
        context = request.context or {}
        given = next((fields[name] for fields in (context, *request.items[:1]) if fields.get(name) is not None), None)
        user = parse_field(given, f"context.{name}", to_id) if self.settings.arms or self.settings.log else None
        page_id = context.get(roles.page) if request.page_id is None else request.page_id
        return page_id, None if user is None or user.lower() in ANONYMOUS else user

    def _rankers(self) -> list[Ranker]:
        return [model.ranker for model in self.models.values()]

    def _follow_models(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            for model in self.models.values():
                if result := model.poll():
                    self.monitor.reloads.labels(result).inc()
                    self.monitor.meet(model.ranker)
