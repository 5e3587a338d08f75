"""What the server logs: its pages, a sample of whole requests, posted events, and whom to forget."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from slaterank import clock
from slaterank.deployment.forgetting import user_digest
from slaterank.features.block import Fields, field_names
from slaterank.io.arrays import table_to_bytes
from slaterank.io.atomic import check_writable
from slaterank.io.formats.raw import series_of_objects
from slaterank.io.segments import Record
from slaterank.io.storage import Place, locate
from slaterank.model.answer import Answer
from slaterank.model.request import RequestItems
from slaterank.serving.arms import Arms
from slaterank.serving.journal import Journal, ToParts
from slaterank.serving.log_rows import ServedPage, safe_names, to_parquet
from slaterank.serving.settings import Settings

_FIRST_REQUESTS = 30  # of a day, that each worker keeps whole
_REQUEST_SECONDS = 300  # between those that it keeps after them


class Logs:
    def __init__(self, settings: Settings, arms: Callable[[], Arms], count: Callable[[str, str, int], None]) -> None:
        """`count` is told of each log's rows that are `written` and `dropped`."""
        self._arms = arms
        self.journals: dict[str, Journal] = {}
        deployment = settings.deployment
        kinds: dict[str, tuple[str | Place | None, ToParts]] = {
            "pages": (settings.log, self._page_parts),
            "events": (settings.event_log, self._event_parts),
            "requests": (deployment.requests if deployment else None, self._page_parts),
            "forgotten": (deployment.forgotten if deployment else None, _forgotten_parts),
        }
        for name, (where, to_parts) in kinds.items():
            if where:
                check_writable(locate(where), is_folder=True)
                self.journals[name] = Journal(locate(where), settings.journal, to_parts, partial(count, name))
        self._sampled_day = 0
        self._sampled_count = 0
        self._sampled_at = 0.0

    def add_page(self, page: ServedPage, answer: Answer, listed: RequestItems, size: int) -> None:
        fields = self._arms().logged_fields
        day = page.time // (1_000 * clock.DAY_SECONDS)  # its answer may have gone after midnight
        if answer.items and "pages" in self.journals:
            self.journals["pages"].add(lambda: page.with_only(fields), len(answer.items), size, day)
        if answer.items and "requests" in self.journals and not listed.shown and self._is_sampled():
            requests = self.journals["requests"]
            requests.add(lambda: page.with_unplaced(listed).with_only(fields), len(listed.ids), size, day)

    def add_events(self, rows: list[Fields]) -> None:
        if rows and "events" in self.journals:
            self.journals["events"].add_durably(rows)

    def forget(self, user: str) -> None:
        if "forgotten" in self.journals:
            self.journals["forgotten"].add_durably([user_digest(user)])

    def _is_sampled(self) -> bool:
        now = clock.now()
        if (day := int(now // clock.DAY_SECONDS)) != self._sampled_day:
            self._sampled_day = day
            self._sampled_count = 0
        if self._sampled_count >= _FIRST_REQUESTS and now - self._sampled_at < _REQUEST_SECONDS:
            return False
        self._sampled_count += 1
        self._sampled_at = now
        return True

    def _page_parts(self, records: list[Record]) -> dict[str, tuple[bytes, int]]:
        pages = [ServedPage(*record) for record in records]
        return {"": (to_parquet(pages, self._arms()), sum(len(page.entries) for page in pages))}

    def _event_parts(self, records: list[Record]) -> dict[str, tuple[bytes, int]]:
        rows_of_label = defaultdict(list)
        for row in records:
            rows_of_label[row.pop("label")].append(row)
        return {label: (table_to_bytes(self._event_table(rows)), len(rows)) for label, rows in rows_of_label.items()}

    def _event_table(self, rows: list[Fields]) -> pa.Table:
        roles = self._arms().config.columns
        types = dict.fromkeys((roles.user or "user_id", roles.item, roles.page), pa.string())
        types[roles.time or "time"] = pa.timestamp("ms", "UTC")
        columns = {name: pa.array([row.get(name) for row in rows], kind) for name, kind in types.items()}
        for name, safe in safe_names(field_names(rows) - types.keys(), types).items():
            columns[safe] = series_of_objects([row.get(name) for row in rows]).to_arrow()
        return pa.table(columns)


def _forgotten_parts(digests: list[Record]) -> dict[str, tuple[bytes, int]]:
    return {"": (table_to_bytes(pa.table({"digest": digests})), len(digests))}
