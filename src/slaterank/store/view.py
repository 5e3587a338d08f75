"""This machine's copy of the store's items, which follows their numbered changes and outlasts an outage.
What the store loses, as by a restart from a snapshot, is written back from it.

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
from slaterank.store.protocol import BATCH_ROWS, Mark, Store

log = logging.getLogger(__name__)

_DECODED_BYTES = 16 << 20  # of JSON, after which a worker forgets what it has decoded
_ENTRY_BYTES = 150  # that an entry weighs besides its JSON
_MOST_STALE_IDS = 2_000  # beyond which the decoded items are all dropped
_BATCHES_AT_ONCE = 20  # that are searched for values, in some 50 ms
_TABLES = """
    PRAGMA journal_mode=WAL;
    CREATE TABLE IF NOT EXISTS items (id TEXT PRIMARY KEY, batch INTEGER, number INTEGER, fields TEXT, previous TEXT);
    CREATE INDEX IF NOT EXISTS recent ON items (batch);
    CREATE TABLE IF NOT EXISTS progress (
        epoch TEXT, number INTEGER, batch INTEGER, first_batch INTEGER, surviving INTEGER, restored_row INTEGER);
    INSERT INTO progress SELECT '', 0, 0, 0, NULL, 0 WHERE NOT EXISTS (SELECT 1 FROM progress);
"""
_TAKE_OVER = """INSERT INTO items VALUES (?1, ?2, ?3, ?4, '{}')
    ON CONFLICT (id) DO UPDATE SET batch = ?2, number = ?3, fields = ?4, previous = fields"""


class _Progress(NamedTuple):
    epoch: str
    number: int  # of the store's last change that is here
    batch: int  # counts the writes to this file
    first_batch: int  # since it was last started afresh
    surviving: int | None = None  # while lost changes are written back: the number of the last that was not lost
    restored_row: int = 0  # how far that has come


class ItemView:
    def __init__(self, store: Store, file: Path) -> None:
        self._store = store
        self._file = file
        self._connections = threading.local()
        self._generation = 0  # of the file, which is made anew if it is damaged
        self._has_followed = False
        self._decoded: dict[str, Fields] = {}
        self._decoded_bytes = 0
        self._decoded_batch = 0

    def read(self, ids: Sequence[str], mark: Mark | None) -> tuple[list[Fields], bool]:
        """Each item's fields, which must not be changed; and whether the store is whole. Without a `mark` it is down.

        While the copy lags, as during a push, or cannot be used, the items are read from the store itself.
        """
        with suppress(sqlite3.Error, OSError):
            progress = self._progress()
            self._drop_changed(progress)
            with suppress(StoreUnavailable):
                if mark and progress.surviving is None:
                    if mark[:2] == progress[:2]:
                        return self._from_copy(ids), True
                    if self._loss(mark, progress) is None:
                        return self._from_store(ids), True
            return self._from_copy(ids), False
        with suppress(StoreUnavailable):
            if mark:
                return self._from_store(ids), True
        return [self._decoded.get(name, {}) for name in ids], False

    def follow(self) -> bool:
        """Take over one batch of changes, or write one batch of lost ones back. False if there was none."""
        try:
            return self._follow()
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):  # it is busy, or the disk is full
                raise
            log.warning(f"{self._file} is damaged, and is copied from the store anew: {error}.")
            for ending in ("", "-wal", "-shm"):
                Path(f"{self._file}{ending}").unlink(missing_ok=True)
            self._generation += 1
            self._decoded.clear()
            return True

    def _follow(self) -> bool:
        mark = self._store.read(None, {}, 0).mark
        progress = self._progress()
        if mark[:2] == progress[:2] and progress.surviving is None:
            self._has_followed = True
            return False
        with self._database() as database:
            database.execute("BEGIN IMMEDIATE")  # one worker does it for all
            progress = self._progress()
            progress = self._next_changes(progress) if progress.surviving is None else self._write_back(progress)
            database.execute("DELETE FROM progress")
            database.execute("INSERT INTO progress VALUES (?, ?, ?, ?, ?, ?)", progress)
        return True

    def _next_changes(self, progress: _Progress) -> _Progress:
        mark, changed = self._store.changes(progress.number)
        if (surviving := self._loss(mark, progress)) is not None:
            log.warning(f"The store {self._store.name} has lost items' values. They are written back from this copy.")
            return progress._replace(surviving=surviving, restored_row=0)
        batch = progress.batch + 1
        if mark.epoch != progress.epoch:
            self._database().execute("DELETE FROM items")
            return _Progress(mark.epoch, 0, batch, batch)
        rows = [(item.id, batch, item.number, item.fields.decode()) for item in changed]
        self._database().executemany(_TAKE_OVER, rows)
        return progress._replace(number=changed[-1].number if changed else mark.number, batch=batch)

    def _loss(self, mark: Mark, progress: _Progress) -> int | None:
        """If the store lacks changes that are here: the number of the last that it has kept.

        A store that was filled anew before this server started has lost nothing, and the copy is only out of date.
        The same goes for a file with most of the items that is put in its place.
        """
        if not progress.number:
            return None
        if mark.epoch == progress.epoch:
            return self._store.last_surviving(progress.number)
        (items,) = self._database().execute("SELECT coalesce(max(rowid), 0) FROM items").fetchone()
        is_rebuilt = self._store.can_be_replaced and 2 * mark.filled >= items
        return 0 if not mark.filled or (self._has_followed and not is_rebuilt) else None

    def _write_back(self, progress: _Progress) -> _Progress:
        """Afterwards the copy follows the store again from the last change that survived."""
        assert progress.surviving is not None
        query = "SELECT rowid, id, fields, previous FROM items WHERE rowid > ? AND number > ? ORDER BY rowid LIMIT ?"
        lost = self._database().execute(query, [progress.restored_row, progress.surviving, BATCH_ROWS]).fetchall()
        if not lost:
            epoch = self._store.read(None, {}, 0).mark.epoch
            return progress._replace(epoch=epoch, number=progress.surviving, surviving=None)
        stored = self._store.items([name for _, name, _, _ in lost])
        patches = [
            (name, _lost_fields(from_json(fields), from_json(previous), from_json(now or b"{}")))
            for (_, name, fields, previous), now in zip(lost, stored, strict=True)
        ]
        self._store.write("items", [(name, patch) for name, patch in patches if patch])
        return progress._replace(restored_row=lost[-1][0])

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

    def _from_store(self, ids: Sequence[str]) -> list[Fields]:
        return self._decode(ids, [(stored or b"{}").decode() for stored in self._store.items(ids)])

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
        if getattr(self._connections, "generation", None) != self._generation:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            database = sqlite3.connect(self._file, timeout=10, isolation_level=None)
            database.execute("PRAGMA synchronous=NORMAL")
            if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'progress'").fetchone():
                database.executescript(_TABLES)
            self._connections.database = database
            self._connections.generation = self._generation
        connection: sqlite3.Connection = self._connections.database
        return connection


def _lost_fields(known: Fields, previous: Fields, stored: Fields) -> Fields:
    """Those that the store lacks, or has as they were before their last change. Any other value there is newer."""
    names = [name for name in known.keys() | previous.keys() if stored.get(name) != known.get(name)]
    return {name: known.get(name) for name in names if stored.get(name) in (None, previous.get(name))}
