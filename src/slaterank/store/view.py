"""This machine's copy of the store's items, which follows their numbered changes and outlasts an outage.

It is a SQLite file that the workers share, so memory stays bounded. Each worker keeps recent items decoded.
"""

import logging
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json, to_json

from slaterank.errors import StoreUnavailable
from slaterank.features.block import Fields
from slaterank.store.protocol import Mark, Store

log = logging.getLogger(__name__)

_DECODED_BYTES = 16 << 20  # of JSON, after which a worker forgets what it has decoded
_ENTRY_BYTES = 150  # that an entry weighs besides its JSON
_MOST_STALE_IDS = 2_000  # beyond which the decoded items are all dropped
_BATCHES_AT_ONCE = 20  # that are searched for values, in some 50 ms
_REFILLED_SHARE = 0.5  # of the known items, that a store must hold again. An hourly push of changes brings far fewer
_TABLES = """
    PRAGMA journal_mode=WAL;
    CREATE TABLE IF NOT EXISTS items (id TEXT PRIMARY KEY, batch INTEGER, fields TEXT);
    CREATE INDEX IF NOT EXISTS recent ON items (batch);
    CREATE TABLE IF NOT EXISTS progress (
        epoch TEXT, number INTEGER, lost_at INTEGER, batch INTEGER, first_batch INTEGER, lost_batch INTEGER);
    INSERT INTO progress SELECT '', 0, NULL, 0, 0, 0 WHERE NOT EXISTS (SELECT 1 FROM progress);
"""


class _Progress(NamedTuple):
    epoch: str
    number: int  # of the store's last change that is here
    lost_at: int | None  # while the store lacks items that it had: its `filled`, as last seen
    batch: int  # counts the writes to this file
    first_batch: int  # since it was last started afresh
    lost_batch: int = 0  # the last before the store lost items

    @property
    def has_items(self) -> bool:
        return self.batch > self.first_batch


class ItemView:
    def __init__(self, store: Store, file: Path) -> None:
        self._store = store
        self._file = file
        self._connections = threading.local()
        self._decoded: dict[str, Fields] = {}
        self._decoded_bytes = 0
        self._decoded_batch = 0

    def read(self, ids: Sequence[str], mark: Mark | None) -> tuple[list[Fields], bool]:
        """Each item's fields, which must not be changed; and whether the store is whole. Without a `mark` it is down.

        While the copy lags, as during a push, the items are read from the store itself.
        """
        progress = self._progress()
        self._drop_changed(progress)
        if mark is None:
            return self._from_copy(ids), False
        is_replaced = mark.epoch != progress.epoch
        is_lost = _is_emptied(mark, progress) if is_replaced else progress.lost_at is not None
        if not is_lost and (is_replaced or mark.number > progress.number):
            with suppress(StoreUnavailable):
                texts = [(stored or b"{}").decode() for stored in self._store.items(ids)]
                return self._decode(ids, texts), True
        return self._from_copy(ids), not is_lost

    def follow(self) -> bool:
        """Take over one batch of changes. False if there was none."""
        mark = self._store.read(None, {}, 0).mark
        progress = self._progress()
        if mark[:2] == progress[:2] and progress.lost_at in (None, mark.filled):
            return False
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")  # one worker does it for all
            progress = self._progress()
            mark, changed = self._store.changes(progress.number)
            if turned := self._after_a_break(mark, progress):
                progress = turned
            elif changed:
                progress = progress._replace(number=changed[-1].number, batch=progress.batch + 1)
                kept = "?3" if progress.lost_at is None else "json_patch(fields, ?3)"
                database.executemany(
                    f"INSERT INTO items VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET batch = ?2, fields = {kept}",
                    [(item.id, progress.batch, item.fields.decode()) for item in changed],
                )
            else:
                progress = progress._replace(number=mark.number)
            database.execute(
                "UPDATE progress SET epoch=?, number=?, lost_at=?, batch=?, first_batch=?, lost_batch=?", progress
            )
        return True

    def values_since(self, batch: int, names: Sequence[str]) -> tuple[int, list[tuple[str, object]]]:
        """The batch to go on from, and those fields' distinct values in the next few batches of items."""
        last = min(self._progress().batch, batch + _BATCHES_AT_ONCE)
        query = """SELECT DISTINCT own.key, own.value, own.type FROM items, json_each(fields) own
                   WHERE batch > ? AND batch <= ? AND own.key IN (SELECT value FROM json_each(?))"""
        rows = self._database().execute(query, [batch, last, to_json(names).decode()])
        return last, [(name, from_json(value) if kind == "array" else value) for name, value, kind in rows]

    def known_ids(self, ids: Sequence[str]) -> list[str]:
        query = "SELECT id FROM items WHERE id IN (SELECT value FROM json_each(?))"
        return [name for (name,) in self._database().execute(query, [to_json(ids).decode()])]

    def _after_a_break(self, mark: Mark, progress: _Progress) -> _Progress | None:
        """A store that was filled anew replaces the copy. One that has lost items only adds its changes to it."""
        is_replaced = mark.epoch != progress.epoch
        if _is_emptied(mark, progress) if is_replaced else mark.number < progress.number:
            if progress.lost_at is None:
                log.warning(
                    f"The store {self._store.name} has lost what it held. It counts as down, and pages go on from the"
                    " items' last known values, until `slaterank push --items` has brought the whole feed again."
                )
            number, filled = (0, 0) if is_replaced else (mark.number, mark.filled)
            return progress._replace(epoch=mark.epoch, number=number, lost_at=filled, lost_batch=progress.batch)
        has_followed_a_push = progress.lost_at not in (None, mark.filled) and progress.number >= mark.filled
        if is_replaced or (has_followed_a_push and self._is_refilled(progress)):
            self._database().execute("DELETE FROM items")
            return _Progress(mark.epoch, 0, None, progress.batch + 1, progress.batch + 1)
        return progress._replace(lost_at=mark.filled) if has_followed_a_push else None

    def _is_refilled(self, progress: _Progress) -> bool:
        query = "SELECT coalesce(avg(batch > ?), 1) FROM items"
        (rewritten_share,) = self._database().execute(query, [progress.lost_batch]).fetchone()
        return bool(rewritten_share >= _REFILLED_SHARE)

    def _from_copy(self, ids: Sequence[str]) -> list[Fields]:
        found = {name: self._decoded[name] for name in ids if name in self._decoded}
        if absent := [name for name in ids if name not in found]:
            query = "SELECT id, fields FROM items WHERE id IN (SELECT value FROM json_each(?))"
            texts = dict(self._database().execute(query, [to_json(absent).decode()]))
            found |= zip(absent, self._decode(absent, [texts.get(name, "{}") for name in absent]), strict=True)
        return [found[name] for name in ids]

    def _decode(self, ids: Sequence[str], texts: list[str]) -> list[Fields]:
        """They are remembered, so what a page has once been told holds through an outage."""
        rows: list[Fields] = from_json(f"[{','.join(texts)}]", cache_strings="keys")
        self._decoded_bytes += sum(map(len, texts)) + _ENTRY_BYTES * len(texts)
        if self._decoded_bytes > _DECODED_BYTES:
            self._decoded.clear()
            self._decoded_bytes = 0
        self._decoded.update(zip(ids, rows, strict=True))
        return rows

    def _drop_changed(self, progress: _Progress) -> None:
        if progress.batch == self._decoded_batch:
            return
        query = f"SELECT id FROM items WHERE batch > ? LIMIT {_MOST_STALE_IDS}"
        stale = self._database().execute(query, [self._decoded_batch]).fetchall()
        if len(stale) == _MOST_STALE_IDS or not progress.first_batch <= self._decoded_batch < progress.batch:
            self._decoded.clear()
        for (name,) in stale:
            self._decoded.pop(name, None)
        self._decoded_batch = progress.batch

    def _progress(self) -> _Progress:
        return _Progress(*self._database().execute("SELECT * FROM progress").fetchone())

    def _database(self) -> sqlite3.Connection:
        """A connection must not cross a thread or a fork."""
        if not hasattr(self._connections, "database"):
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            database = sqlite3.connect(self._file, timeout=10, isolation_level=None)
            database.execute("PRAGMA synchronous=NORMAL")
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'progress'").fetchone():
                database.executescript(_TABLES)
            self._connections.database = database
        connection: sqlite3.Connection = self._connections.database
        return connection


def _is_emptied(mark: Mark, progress: _Progress) -> bool:
    """Of a store with another epoch than the copy's. One that was filled before it took over is a rebuilt one."""
    return progress.has_items and (not mark.filled or progress.lost_at is not None)
