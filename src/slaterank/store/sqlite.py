"""A store in one SQLite file, which the workers of one machine share."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import to_json

from slaterank import limits
from slaterank.errors import ConfigError, StoreUnavailable
from slaterank.io.notation import DAY_SECONDS
from slaterank.store.protocol import LAYOUT, Change, Event, Kind, Stored, check_layout

_APPLICATION_ID = int.from_bytes(b"slat")
_READ_WAIT_SECONDS = 0.05  # in WAL mode a reader hardly ever waits
_WRITE_WAIT_SECONDS = 5
_EXPIRED_AT_ONCE = 2_000
_TABLES = (
    "CREATE TABLE items (id TEXT PRIMARY KEY, fields TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TABLE users (id TEXT PRIMARY KEY, fields TEXT NOT NULL, written_day INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX idle_users ON users (written_day)",
    """CREATE TABLE events (user TEXT, label TEXT, time INTEGER, item TEXT,
                            PRIMARY KEY (user, label, time, item)) WITHOUT ROWID""",
)
# `json_patch` is JSON Merge Patch (RFC 7396): a null removes its field.
_WRITE_ITEM = """INSERT INTO items VALUES (?1, json_patch('{}', ?2))
                 ON CONFLICT DO UPDATE SET fields = json_patch(fields, ?2)"""
_WRITE_USER = """INSERT INTO users VALUES (?1, json_patch('{}', ?2), ?3)
                 ON CONFLICT DO UPDATE SET fields = json_patch(fields, ?2), written_day = ?3"""
_READ_ITEMS = """SELECT CAST(fields AS BLOB) FROM json_each(?) AS wanted
                 LEFT JOIN items ON items.id = wanted.value ORDER BY wanted.key"""
_READ_HISTORY = """SELECT item FROM events WHERE user = ? AND label = ? AND time < ?
                   ORDER BY time DESC, item DESC LIMIT ?"""
_TRIM_HISTORY = """DELETE FROM events WHERE user = ?1 AND label = ?2 AND (time, item) <= (
                       SELECT time, item FROM events WHERE user = ?1 AND label = ?2
                       ORDER BY time DESC, item DESC LIMIT 1 OFFSET ?3)"""


class SqliteStore:
    def __init__(self, path: str) -> None:
        self.name = path
        self._path = Path(path).expanduser().absolute()
        self._connections = threading.local()  # a connection must not cross a thread or a fork

    def check(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._transaction(writes=True) as database:
                (owner,) = database.execute("PRAGMA application_id").fetchone()
                if not owner and not database.execute("SELECT 1 FROM sqlite_schema").fetchone():
                    for statement in (
                        *_TABLES,
                        f"PRAGMA application_id={_APPLICATION_ID}",
                        f"PRAGMA user_version={LAYOUT}",
                    ):
                        database.execute(statement)
                elif owner != _APPLICATION_ID:
                    raise ConfigError(f"{self.name} is another program's database, so it is left alone.")
                check_layout(self.name, database.execute("PRAGMA user_version").fetchone()[0])
            database.execute("PRAGMA journal_mode=WAL")
        except StoreUnavailable as error:
            raise ConfigError(f"{error} Name a new file, or one that slaterank wrote.") from None

    def read(self, items: Sequence[str], user: str | None, lengths: Mapping[str, int], before: int) -> Stored:
        with self._transaction(writes=False) as database:
            fields = [own for (own,) in database.execute(_READ_ITEMS, [to_json(items).decode()])]
            query = "SELECT CAST(fields AS BLOB) FROM users WHERE id = ? AND written_day >= ?"
            profile = database.execute(query, [user, _today() - limits.IDLE_DAYS]).fetchone()
            if profile is None:
                return Stored(fields, None, {})
            histories = {
                label: [item for (item,) in database.execute(_READ_HISTORY, [user, label, before, length])][::-1]
                for label, length in lengths.items()
            }
        return Stored(fields, profile[0], histories)

    def write(self, kind: Kind, changes: Sequence[Change]) -> None:
        patches = [(name, to_json(fields).decode()) for name, fields in changes]
        with self._transaction(writes=True) as database:
            if kind == "items":
                database.executemany(_WRITE_ITEM, patches)
            else:
                today = _today()
                database.executemany(_WRITE_USER, [(*patch, today) for patch in patches])

    def add_events(self, events: Sequence[Event]) -> None:
        today = _today()
        histories = {(event.user, event.label) for event in events}
        with self._transaction(writes=True) as database:
            database.executemany("INSERT OR IGNORE INTO events (label, user, item, time) VALUES (?, ?, ?, ?)", events)
            database.executemany(_TRIM_HISTORY, [(*history, limits.KEPT_EVENTS) for history in histories])
            database.executemany(_WRITE_USER, [(user, "{}", today) for user in {user for user, _ in histories}])

    def forget(self, user: str) -> None:
        with self._transaction(writes=True) as database:
            _delete_users(database, [(user,)])

    def expire(self) -> None:
        with self._transaction(writes=True) as database:
            query = "SELECT id FROM users WHERE written_day < ? LIMIT ?"
            _delete_users(database, database.execute(query, [_today() - limits.IDLE_DAYS, _EXPIRED_AT_ONCE]).fetchall())

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[sqlite3.Connection]:
        role = "writer" if writes else "reader"
        try:
            if (database := getattr(self._connections, role, None)) is None:
                wait = _WRITE_WAIT_SECONDS if writes else _READ_WAIT_SECONDS
                database = sqlite3.connect(self._path, timeout=wait, isolation_level=None)
                database.execute("PRAGMA synchronous=NORMAL")  # a commit outlives the process, but not a power cut
                database.execute("PRAGMA cache_size=-32768")  # in KiB
                setattr(self._connections, role, database)
            with database:
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database
        except sqlite3.DatabaseError as error:
            raise StoreUnavailable(f"The store {self.name} cannot be used: {error}.") from None


def _delete_users(database: sqlite3.Connection, users: list[tuple[str]]) -> None:
    database.executemany("DELETE FROM events WHERE user = ?", users)
    database.executemany("DELETE FROM users WHERE id = ?", users)


def _today() -> int:
    return int(time.time() // DAY_SECONDS)
