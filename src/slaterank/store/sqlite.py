"""A store in one SQLite file, which the workers of one machine share."""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pydantic_core import to_json

from slaterank import clock, limits
from slaterank.errors import ConfigError, StoreUnavailable
from slaterank.store.protocol import BATCH_BYTES, LAYOUT, Change, ChangedItem, Event, Kind, Mark, Stored, check_layout

_APPLICATION_ID = int.from_bytes(b"slat")
_READ_WAIT_SECONDS = 0.05  # in WAL mode a reader hardly ever waits
_WRITE_WAIT_SECONDS = 5
_MAY_PASS = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_EXPIRED_AT_ONCE = 2_000
_TABLES = (
    "CREATE TABLE items (id TEXT PRIMARY KEY, fields TEXT NOT NULL) WITHOUT ROWID",
    "CREATE TABLE users (id TEXT PRIMARY KEY, fields TEXT NOT NULL, written_day INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX idle_users ON users (written_day)",
    """CREATE TABLE events (user TEXT, label TEXT, time INTEGER, item TEXT,
                            PRIMARY KEY (user, label, time, item)) WITHOUT ROWID""",
)
_NUMBERED_CHANGES = (  # what layout 2 adds
    "ALTER TABLE items ADD COLUMN number INTEGER",
    """UPDATE items SET number = numbered.number
       FROM (SELECT id, row_number() OVER () AS number FROM items) numbered WHERE items.id = numbered.id""",
    "CREATE INDEX changes ON items (number)",
    "CREATE TABLE store (epoch TEXT NOT NULL, filled INTEGER NOT NULL)",
)
# `json_patch` is JSON Merge Patch (RFC 7396): a null removes its field.
_WRITE_ITEM = """INSERT INTO items VALUES (?1, json_patch('{}', ?2), ?3)
                 ON CONFLICT (id) DO UPDATE SET fields = json_patch(fields, ?2), number = ?3"""
_WRITE_USER = """INSERT INTO users VALUES (?1, json_patch('{}', ?2), ?3)
                 ON CONFLICT (id) DO UPDATE SET fields = json_patch(fields, ?2), written_day = ?3"""
_READ_MARK = "SELECT epoch, (SELECT coalesce(max(number), 0) FROM items), filled FROM store"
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
        self.can_be_replaced = True
        self._path = Path(path).expanduser().absolute()
        self._connections = threading.local()  # a connection must not cross a thread or a fork

    def check(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists():
                self._path.touch()
            with self._transaction(writes=True) as database:
                self._set_up(database)
            database.execute("PRAGMA journal_mode=WAL")
        except StoreUnavailable as error:
            if getattr(error.__context__, "sqlite_errorcode", 0) & 0xFF in _MAY_PASS:
                raise
            raise ConfigError(f"{error} Name a new file, or one that slaterank wrote.") from None

    def read(self, user: str | None, lengths: Mapping[str, int], before: int) -> Stored:
        with self._transaction(writes=False) as database:
            mark = self._mark(database)
            query = "SELECT CAST(fields AS BLOB) FROM users WHERE id = ? AND written_day >= ?"
            profile = database.execute(query, [user, clock.today() - limits.IDLE_DAYS]).fetchone()
            if profile is None:
                return Stored(mark, None, {})
            histories = {
                label: [item for (item,) in database.execute(_READ_HISTORY, [user, label, before, length])][::-1]
                for label, length in lengths.items()
            }
        return Stored(mark, profile[0], histories)

    def items(self, ids: Sequence[str]) -> list[bytes | None]:
        with self._transaction(writes=False) as database:
            return [fields for (fields,) in database.execute(_READ_ITEMS, [to_json(ids).decode()])]

    def changes(self, after: int) -> tuple[Mark, list[ChangedItem]]:
        query = "SELECT id, number, CAST(fields AS BLOB) FROM items WHERE number > ? ORDER BY number"
        changed = []
        size = 0
        with self._transaction(writes=False) as database, closing(database.execute(query, [after])) as rows:
            for item in map(ChangedItem._make, rows):
                changed.append(item)
                if (size := size + len(item.fields)) > BATCH_BYTES:
                    break
            return self._mark(database), changed

    def last_surviving(self, number: int) -> int | None:
        with self._transaction(writes=False) as database:
            latest = self._mark(database).number
        return latest if latest < number else None

    def cautions(self) -> list[str]:
        return []

    def write(self, kind: Kind, changes: Sequence[Change]) -> None:
        patches = [(name, to_json(fields).decode()) for name, fields in changes]
        with self._transaction(writes=True) as database:
            if kind == "items":
                first = max(self._mark(database).number + 1, time.time_ns() // 1_000)
                database.executemany(_WRITE_ITEM, [(*patch, number) for number, patch in enumerate(patches, first)])
            else:
                today = clock.today()
                database.executemany(_WRITE_USER, [(*patch, today) for patch in patches])

    def mark_filled(self) -> None:
        with self._transaction(writes=True) as database:
            database.execute("UPDATE store SET filled = (SELECT coalesce(max(number), 0) FROM items)")

    def add_events(self, events: Sequence[Event]) -> None:
        today = clock.today()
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
            idle_users = database.execute(query, [clock.today() - limits.IDLE_DAYS, _EXPIRED_AT_ONCE]).fetchall()
            _delete_users(database, idle_users)

    def _set_up(self, database: sqlite3.Connection) -> None:
        (owner,) = database.execute("PRAGMA application_id").fetchone()
        (layout,) = database.execute("PRAGMA user_version").fetchone()
        is_new = not owner and not database.execute("SELECT 1 FROM sqlite_master").fetchone()
        if not is_new and owner != _APPLICATION_ID:
            raise ConfigError(f"{self.name} is another program's database, so it is left alone.")
        check_layout(self.name, layout)
        if layout < LAYOUT:
            marks = (f"PRAGMA application_id={_APPLICATION_ID}", f"PRAGMA user_version={LAYOUT}")
            for statement in (*(_TABLES if is_new else ()), *_NUMBERED_CHANGES, *marks):
                database.execute(statement)
            database.execute("INSERT INTO store SELECT ?, count(*) FROM items", [uuid.uuid4().hex])

    def _mark(self, database: sqlite3.Connection) -> Mark:
        """A copy that is renamed into place has the same epoch inside, so the inode counts too."""
        epoch, number, filled = database.execute(_READ_MARK).fetchone()
        return Mark(f"{epoch}-{self._connections.inode}", number, filled)

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[sqlite3.Connection]:
        """The write-ahead log is emptied after each write.

        So it keeps nothing of a forgotten user, and is never applied to another file that takes this one's name.
        """
        try:
            database = self._connection(writes)
            with database:
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield database
            if writes:
                with suppress(sqlite3.OperationalError):
                    database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except (sqlite3.DatabaseError, OSError) as error:
            raise StoreUnavailable(f"The store {self.name} cannot be used: {error}.") from None

    def _connection(self, writes: bool) -> sqlite3.Connection:
        """To the file that has the name now."""
        local = self._connections
        if (inode := self._path.stat().st_ino) != getattr(local, "inode", None):
            for database in getattr(local, "open", {}).values():
                database.close()
            local.inode = inode
            local.open = {}
        if writes not in local.open:
            wait = _WRITE_WAIT_SECONDS if writes else _READ_WAIT_SECONDS
            database = sqlite3.connect(self._path, timeout=wait, isolation_level=None)
            for setting in ("synchronous=NORMAL", "secure_delete=ON", "cache_size=-32768"):  # the last is in KiB
                database.execute(f"PRAGMA {setting}")
            local.open[writes] = database
        connection: sqlite3.Connection = local.open[writes]
        return connection


def _delete_users(database: sqlite3.Connection, users: list[tuple[str]]) -> None:
    database.executemany("DELETE FROM events WHERE user = ?", users)
    database.executemany("DELETE FROM users WHERE id = ?", users)
