"""Completing a request from the store, and going on without the store when it is down."""

import logging
import sqlite3
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cachetools import TTLCache
from pydantic_core import from_json

from slaterank.errors import BadValue, StoreUnavailable, shown
from slaterank.features.block import ColumnParser, Fields, field_names
from slaterank.io.cells import to_ids
from slaterank.io.formats.raw import fold
from slaterank.io.notation import Notation
from slaterank.model.ranker import Ranker
from slaterank.model.rule_watch import RuleWatch
from slaterank.store.protocol import Store, Stored
from slaterank.store.view import ItemView

log = logging.getLogger(__name__)

_REST_SECONDS = 1  # after a failure, in which no request waits for the store
_DEFAULT_HISTORY = 50  # for a column that the model does not use yet, and that is only logged
_USER_BYTES = 8 << 20
_USER_SECONDS = 600  # for which a worker remembers a user's fields, in case the store fails


class Found(NamedTuple):
    """None of it may be changed, since the items' fields are shared between requests."""

    items: list[Fields]
    context: Fields
    past_items: dict[str, Fields]  # those of the histories that the store has values for
    is_fresh: bool


class StoredValues:
    def __init__(self, store: Store, view_file: Path) -> None:
        self.store = store
        self._view = ItemView(store, view_file)
        self._users: TTLCache[str, bytes] = TTLCache(_USER_BYTES, _USER_SECONDS, getsizeof=lambda text: len(text) + 200)
        self._forgotten: list[str] = []  # that the requests' thread has yet to drop from `_users`
        self._is_checked = False
        self._searched: tuple[RuleWatch | None, int] = None, 0
        self._failed_at: float | None = None  # of a request's read
        self.is_down = False
        self._unreadable: set[str] = set()
        try:
            self._check()
            for caution in store.cautions():
                log.warning(caution)
        except StoreUnavailable as error:  # a worker that restarts during an outage must still serve
            log.warning(f"{error} The server starts without it.")

    def look_up(
        self, ranker: Ranker, histories: dict[str, str], ids: list[str], sent: Fields, user: str | None, now: int
    ) -> Found:
        """`histories` gives each column's label, and `sent` is the request's context."""
        config = ranker.config
        features = config.features
        column_lengths = {
            name: features[name].max_length if name in features else _DEFAULT_HISTORY for name in histories
        }
        lengths: dict[str, int] = {}
        for name, label in histories.items():
            lengths[label] = max(lengths.get(label, 0), column_lengths[name])
        stored = self._read(user, lengths, now)

        context = from_json(self._user_fields(user, stored))
        for of_the_request in (config.columns.time or "time", config.columns.page, config.columns.visitor):
            context.pop(of_the_request, None)
        if stored:
            for name, label in histories.items():
                context[name] = stored.histories.get(label, [])[-column_lengths[name] :]
        past = _history_ids(ranker, sent, context)
        fields, is_whole = self._view.read([*ids, *past], stored.mark if stored else None)
        past_items = {name: values for name, values in zip(past, fields[len(ids) :], strict=True) if values}
        return Found(fields[: len(ids)], context, past_items, is_whole)

    def readable(self, found: Found, parsers: Sequence[ColumnParser], notation: Notation) -> Found:
        """A stored value that this model or a rule cannot read counts as missing. It may be older than they are."""

        def cleaned(fields: Fields) -> Fields:
            fields = dict(fields)
            for parser in (parser for parser in parsers if parser.column.name in fields):
                name = parser.column.name
                try:
                    parser.parse(fields[name], notation)
                except BadValue as error:
                    if name not in self._unreadable:
                        log.warning(f"A stored '{name}' counts as missing: {shown(fields[name])} {error}.")
                    self._unreadable.add(name)
                    del fields[name]
            return fields

        past_items = {name: cleaned(item_fields) for name, item_fields in found.past_items.items()}
        return Found(list(map(cleaned, found.items)), cleaned(found.context), past_items, found.is_fresh)

    def follow(self, seconds: float) -> None:
        """Bring this machine's copy of the items up to date, for so long at most."""
        end = time.monotonic() + seconds
        try:
            self._check()
            while self._view.follow() and time.monotonic() < end:
                pass
            self.is_down = False
        except StoreUnavailable:
            self.is_down = True
        except (sqlite3.OperationalError, OSError):  # another worker is at it, or the disk is full
            pass

    def show_values(self, watch: RuleWatch, item_column: str) -> None:
        """Search some more of the stored items for the rules' values that nothing has had so far."""
        searched_watch, batch = self._searched
        if ids := self._view.known_ids(watch.unmatched(item_column)):
            watch.see(item_column, ids)
        if names := [name for name in watch.columns if watch.unmatched(name) and name != item_column]:
            batch, found = self._view.values_since(batch if watch is searched_watch else 0, names)
            for name in names:
                watch.see_values(name, (value for field_name, value in found if field_name == name))
            self._searched = watch, batch

    def forget(self, user: str) -> None:
        self._forgotten.append(user)
        self.store.forget(user)

    def _check(self) -> None:
        if not self._is_checked:
            self.store.check()
            self._is_checked = True

    def _user_fields(self, user: str | None, stored: Stored | None) -> bytes:
        while self._forgotten:
            self._users.pop(self._forgotten.pop(), None)
        if user is None:
            return b"{}"
        if stored is None:
            return self._users.get(user, b"{}")
        if stored.user and len(stored.user) < _USER_BYTES // 2:
            self._users[user] = stored.user
        else:
            self._users.pop(user, None)
        return stored.user or b"{}"

    def _read(self, user: str | None, lengths: dict[str, int], now: int) -> Stored | None:
        if self._failed_at and time.monotonic() - self._failed_at < _REST_SECONDS:
            return None
        try:
            stored = self.store.read(user, lengths, now)
        except StoreUnavailable as error:
            if not self._failed_at:
                log.warning(f"{error} Pages are built from the items' last known values until it is back.")
            self._failed_at = time.monotonic()
            return None
        if self._failed_at:
            log.info(f"The store {self.store.name} is back.")
            self._failed_at = None
        return stored


def complete(context: Fields, items: Collection[Fields], found: Found, spellings: dict[str, str]) -> set[str]:
    """Add what was found, wherever the request has no value. Gives the names that the store brought.

    The first of these wins: the request's item, its context, the stored item, the stored user.
    `spellings` has the names that are used, by their folded form. A feed's header may spell them otherwise.
    """
    sent = {name for name, value in context.items() if value is not None}
    stored_items, of_items = _respelled(found.items, spellings)
    (stored_context,), _ = _respelled([found.context], spellings)
    is_contested = not of_items.isdisjoint(sent | field_names(items))
    for item, stored in zip(items, stored_items, strict=True):
        if is_contested:
            item.update({name: value for name, value in stored.items() if name not in sent and item.get(name) is None})
        else:
            item.update(stored)
    of_user = {name: value for name, value in stored_context.items() if name not in sent}
    context |= of_user
    return of_items | of_user.keys()


def _respelled(rows: list[Fields], spellings: dict[str, str]) -> tuple[list[Fields], set[str]]:
    """And their fields' names."""
    names = field_names(rows)
    renamed = {name: used for name in names if (used := spellings.get(fold(name), name)) != name}
    if renamed:
        rows = [{used: row[name] for name, used in renamed.items() if name in row} | row for row in rows]
    return rows, names.union(renamed.values())


def _history_ids(ranker: Ranker, sent: Fields, stored: Fields) -> list[str]:
    """A history's items are compared by their fields only where the model has a catalogue."""
    ids: dict[str, None] = {}
    for history in ranker.encoder.features.that_are("history") if ranker.encoder.catalogue else ():
        given = sent.get(history.name)
        with suppress(BadValue):  # the encoder reports it
            entries = to_ids(stored.get(history.name) if given is None else given) or []
            ids |= dict.fromkeys(entries[-history.spec.max_length :])
    return list(ids)
