"""Completing a request from the store, and going on without the store when it is down."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from slaterank.errors import BadValue, StoreUnavailable, shown
from slaterank.features.block import Fields, field_names
from slaterank.model.ranker import Ranker
from slaterank.store.protocol import Change, Kind, Store, Stored

log = logging.getLogger(__name__)

_REST_SECONDS = 1  # after a failure, in which no request waits for the store
_KNOWN_BYTES = 32 << 20  # per worker and kind
_ENTRY_BYTES = 200  # that Python adds to each
_DEFAULT_HISTORY = 50  # for a column that the model does not use yet, and that is only logged
_PARTLY_KNOWN = "@partly"  # marks an entry that was written here, but never read whole
_ALWAYS_READABLE = {"number": (float, int, bool), "id": (str, int, bool), "text": (str,)}


class Found(NamedTuple):
    items: list[Fields]
    context: Fields
    is_fresh: bool = True
    unknown_columns: Sequence[str] = ()  # that rules need, and whose stored values this worker cannot vouch for
    size: int = 0  # about so many bytes


class LastKnown:
    """The fields that this worker last read or wrote, for the most recent ids."""

    def __init__(self) -> None:
        self._fields: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, name: str) -> Fields | None:
        fields = self._fields.get(name)
        return None if fields is None else from_json(fields)

    def note(self, names: Sequence[str], fields: Sequence[bytes]) -> None:
        with self._lock:
            for name, own in zip(names, fields, strict=True):
                old = self._fields.pop(name, None)
                self._bytes += len(own) + (_ENTRY_BYTES + len(name) if old is None else -len(old))
                self._fields[name] = own
            while self._bytes > _KNOWN_BYTES:
                name, own = self._fields.popitem(last=False)
                self._bytes -= len(own) + _ENTRY_BYTES + len(name)


class StoredValues:
    def __init__(self, store: Store, histories: dict[str, str]) -> None:
        """`histories` gives each column's label."""
        self.store = store
        self._histories = histories
        self._known = {"items": LastKnown(), "users": LastKnown()}
        self._failed_at: float | None = None
        self._unreadable: set[str] = set()

    def look_up(self, ranker: Ranker, items: list[str], user: str | None, now: int, ruled: Collection[str]) -> Found:
        """While the store is down, only the columns that rules read are given, as they were last known."""
        features = ranker.config.features
        column_lengths = {
            name: features[name].max_length if name in features else _DEFAULT_HISTORY for name in self._histories
        }
        lengths: dict[str, int] = {}
        for name, label in self._histories.items():
            lengths[label] = max(lengths.get(label, 0), column_lengths[name])
        stored = self._read(items, user, lengths, now)
        if stored is None:
            return self._last_known(items, user, ruled)

        fields = [own or b"{}" for own in stored.items]
        self._known["items"].note(items, fields)
        context = {}
        if user:
            self._known["users"].note([user], [stored.user or b"{}"])
            context = from_json(stored.user or b"{}")
            for of_the_request in (ranker.config.columns.time or "time", ranker.config.columns.page):
                context.pop(of_the_request, None)
        for name, label in self._histories.items():
            context[name] = stored.histories.get(label, [])[-column_lengths[name] :]
        of_items = from_json(b"[" + b",".join(fields) + b"]", cache_strings="keys")
        self._drop_unreadable(ranker, [*of_items, context])
        return Found(of_items, context, size=sum(map(len, fields)) + len(to_json(context)))

    def write(self, kind: Kind, changes: Sequence[Change]) -> None:
        self.store.write(kind, changes)
        known = self._known[kind]
        for name, fields in changes:
            known.note([name], [to_json((known.get(name) or {_PARTLY_KNOWN: True}) | fields)])

    def forget(self, user: str) -> None:
        self.store.forget(user)
        self._known["users"].note([user], [b"{}"])

    def _read(self, items: list[str], user: str | None, lengths: dict[str, int], now: int) -> Stored | None:
        if self._failed_at and time.monotonic() - self._failed_at < _REST_SECONDS:
            return None
        try:
            stored = self.store.read(items, user, lengths, now)
        except StoreUnavailable as error:
            if not self._failed_at:
                log.warning(f"{error} Pages are built from the requests and the catalogue until it is back.")
            self._failed_at = time.monotonic()
            return None
        if self._failed_at:
            log.info(f"The store {self.store.name} is back.")
            self._failed_at = None
        return stored

    def _drop_unreadable(self, ranker: Ranker, rows: list[Fields]) -> None:
        """A value may have been stored before this model, which reads it in another way. It must not fail requests."""
        names = field_names(rows) - self._histories.keys()
        for parser in (parser for parser in ranker.encoder.parsers if parser.column.name in names):
            name = parser.column.name
            usual = _ALWAYS_READABLE.get(parser.column.type, ())
            for row in (row for row in rows if type(row.get(name)) not in usual and name in row):
                try:
                    parser.parse(row[name], ranker.notation)
                except BadValue as error:
                    if name not in self._unreadable:
                        log.warning(f"A stored '{name}' counts as missing: {shown(row[name])} {error}.")
                    self._unreadable.add(name)
                    del row[name]

    def _last_known(self, items: list[str], user: str | None, ruled: Collection[str]) -> Found:
        known = [self._known["items"].get(item) for item in items]
        known.append(self._known["users"].get(user) if user else {})
        values = [{name: own[name] for name in ruled if name in own} if own else {} for own in known]
        partial = [own or {} for own in known if own is None or _PARTLY_KNOWN in own]
        unknown = [name for name in ruled if any(name not in own for own in partial)]
        return Found(values[:-1], values[-1], is_fresh=False, unknown_columns=unknown)


def complete(context: Fields, items: Collection[Fields], found: Found) -> set[str]:
    """Add what was found, wherever the request has no value. Gives the names that only the store brought.

    The first of these wins: the request's item, its context, the stored item, the stored user.
    """
    sent = {name for name, value in context.items() if value is not None}
    added: set[str] = set()
    for item, stored in zip(items, found.items, strict=True):
        for name, value in stored.items():
            if name not in sent and item.get(name) is None:
                item[name] = value
                added.add(name)
    of_user: dict[str, Any] = {name: value for name, value in found.context.items() if name not in sent}
    context |= of_user
    return added | of_user.keys()
