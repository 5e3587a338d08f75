"""The log of served pages: dated Parquet parts that are whole or absent. A request only appends to a list."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slaterank.io.storage import Place
from slaterank.model.ranker import Ranker
from slaterank.serving.log_rows import ServedPage, to_parquet
from slaterank.serving.parts import PartWriter

log = logging.getLogger(__name__)

FLUSH_SECONDS = 3  # so `kill -9` loses about so much
# Of the requests whose pages wait: from the first they are flushed early. Beyond the second, as when the disk hangs,
# pages are dropped.
_EARLY_FLUSH_BYTES = 16 << 20
_WAITING_BYTES = 128 << 20
_WAITING_ROWS = 100_000


class _Size(NamedTuple):
    rows: int
    bytes: int

    def plus(self, pages: Sequence[ServedPage]) -> "_Size":
        rows = sum(len(page.answer.items) for page in pages)
        return _Size(self.rows + rows, self.bytes + sum(page.request_bytes for page in pages))


class PageLog:
    def __init__(
        self, folder: Place, rankers: Callable[[], Sequence[Ranker]], count: Callable[[str, int], None]
    ) -> None:
        """`rankers` gives the arms' models, the main one first. `count` is told of rows `written` and `dropped`."""
        self._folder = folder
        self._parts = PartWriter(folder)
        self._rankers = rankers
        self._count = count
        self._waiting: deque[ServedPage] = deque()
        self._added = _Size(0, 0)  # each of these two is changed by one thread alone
        self._taken = _Size(0, 0)
        self._is_due = threading.Event()
        self._flushing = threading.Lock()
        self._is_failing = False

    def add(self, page: ServedPage) -> None:
        waiting_bytes = self._added.bytes - self._taken.bytes
        if waiting_bytes > _WAITING_BYTES or self._added.rows - self._taken.rows > _WAITING_ROWS:
            self._count("dropped", len(page.answer.items))
        elif page.answer.items:
            self._added = self._added.plus([page])
            self._waiting.append(page)
        if waiting_bytes > _EARLY_FLUSH_BYTES:
            self._is_due.set()

    def keep_flushing(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._is_due.wait(FLUSH_SECONDS)
            self.flush()
            self._is_due.clear()

    def flush(self) -> None:
        with self._flushing:
            pages = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if pages:
                self._count("written" if self._write(pages) else "dropped", _Size(0, 0).plus(pages).rows)
            self._taken = self._taken.plus(pages)

    def _write(self, pages: list[ServedPage]) -> bool:
        try:
            self._parts.write(to_parquet(pages, self._rankers()))
        except Exception as error:  # a full disk above all; whatever it is, serving must go on
            if not self._is_failing:
                log.warning(f"Served pages cannot be logged to {self._folder}, and are dropped until they can: {error}")
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing
