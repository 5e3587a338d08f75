"""A store in Redis, which several machines share.

An item or a user is one string, so that a request's hundred items are one MGET. It is a JSON object with a field on
each line, which a script can change without decoding any value. A history is a sorted set, scored by time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from pydantic_core import to_json
from redis.backoff import NoBackoff
from redis.retry import Retry

from slaterank import limits
from slaterank.errors import ConfigError, StoreUnavailable
from slaterank.io.notation import DAY_SECONDS
from slaterank.store.protocol import LAYOUT, Change, Event, Kind, Stored, check_layout

_READ_SECONDS = 0.05
_WRITE_SECONDS = 5
_ROWS_A_SCRIPT = 250  # Redis answers nobody else while a script runs, and a read waits only so long
_PREFIX = "slaterank:"

# A user's fields and histories expire together.
_COMMON = f"""
local prefix = '{_PREFIX}'
local labels = redis.call('SMEMBERS', prefix .. 'labels')
local function history(label, user) return prefix .. 'events:' .. #label .. ':' .. label .. ':' .. user end
local function keep(user, seconds)
    redis.call('EXPIRE', prefix .. 'users:' .. user, seconds)
    for _, label in ipairs(labels) do redis.call('EXPIRE', history(label, user), seconds) end
end
"""
_WRITE = (
    _COMMON
    + r"""
local kind, seconds = ARGV[1], ARGV[2]
for _, change in ipairs(cjson.decode(ARGV[3])) do
    local key = prefix .. kind .. ':' .. change[1]
    local values, lines = {}, {}
    for name, value in string.gmatch((redis.call('GET', key) or '') .. change[2], '\n([^\t\n]+)\t:([^\n]*)\n') do
        values[name] = value
    end
    for name, value in pairs(values) do
        if value ~= 'null' then lines[#lines + 1] = '\n' .. name .. '\t:' .. value .. '\n' end
    end
    if #lines == 0 then redis.call('DEL', key) else redis.call('SET', key, '{' .. table.concat(lines, ',') .. '}') end
    if kind == 'users' then keep(change[1], seconds) end
end
"""
)
_ADD_EVENTS = (
    "redis.call('SADD', '"
    + _PREFIX
    + "labels', unpack(cjson.decode(ARGV[4])))"
    + _COMMON
    + """
local seconds, kept = ARGV[1], tonumber(ARGV[2])
for _, event in ipairs(cjson.decode(ARGV[3])) do
    local key = history(event[1], event[2])
    redis.call('ZADD', key, event[4], event[4] .. ':' .. event[3])
    redis.call('ZREMRANGEBYRANK', key, 0, -kept - 1)
    keep(event[2], seconds)
end
"""
)
_FORGET = _COMMON + "keep(ARGV[1], 0)"


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.hostname}:{parts.port or 6379}{parts.path}"
            self._reader = _client(url, _READ_SECONDS)
            self._writer = _client(url, _WRITE_SECONDS)
        except (ValueError, TypeError):  # their messages could quote the password
            raise ConfigError("The store's URL must be like redis://:PASSWORD@HOST:6379/0, percent-encoded.") from None

    def check(self) -> None:
        with self._errors():
            self._writer.set(f"{_PREFIX}layout", LAYOUT, nx=True)
            check_layout(self.name, int(self._writer.get(f"{_PREFIX}layout")))

    def read(self, items: Sequence[str], user: str | None, lengths: Mapping[str, int], before: int) -> Stored:
        pipeline = self._reader.pipeline(transaction=False)
        pipeline.mget([f"{_PREFIX}users:{user or ''}", *(f"{_PREFIX}items:{item}" for item in items)])
        wanted = lengths if user else {}
        for label, length in wanted.items():
            key = f"{_PREFIX}events:{len(label.encode())}:{label}:{user}"
            pipeline.zrevrangebyscore(key, f"({before}", "-inf", start=0, num=length)
        with self._errors():
            (profile, *fields), *latest = pipeline.execute()
        histories = {
            label: [member.decode().partition(":")[2] for member in reversed(members)]
            for label, members in zip(wanted, latest, strict=True)
        }
        return Stored(fields, profile, histories)

    def write(self, kind: Kind, changes: Sequence[Change]) -> None:
        # Indented JSON would put a list's entries on lines of their own, so the fields are joined by hand.
        distinct_names = set().union(*(fields for _, fields in changes))
        names = {name: f"\n{to_json(name).decode()}\t:".encode() for name in distinct_names}
        patches = [
            (name, b"".join([names[field] + to_json(value) + b"\n" for field, value in fields.items()]))
            for name, fields in changes
        ]
        for part in _in_parts(patches):
            self._run(_WRITE, kind, limits.IDLE_DAYS * DAY_SECONDS, part)

    def add_events(self, events: Sequence[Event]) -> None:
        rows = [(label, user, item, str(time)) for label, user, item, time in events]  # Lua would round a number
        labels = to_json(list({event.label for event in events}))
        for part in _in_parts(rows):
            self._run(_ADD_EVENTS, limits.IDLE_DAYS * DAY_SECONDS, limits.KEPT_EVENTS, part, labels)

    def forget(self, user: str) -> None:
        self._run(_FORGET, user)

    def expire(self) -> None:
        """There is nothing to do, since each user's keys have a time to live."""

    def _run(self, script: str, *arguments: Any) -> None:
        with self._errors():
            self._writer.eval(script, 0, *arguments)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise StoreUnavailable(f"The store {self.name} cannot be used: {str(error).rstrip('.')}.") from None


def _in_parts(rows: Sequence[object]) -> Iterator[bytes]:
    return (to_json(rows[start : start + _ROWS_A_SCRIPT]) for start in range(0, len(rows), _ROWS_A_SCRIPT))


def _client(url: str, seconds: float) -> Any:
    """It never waits to try again. A closed connection is opened anew, once."""
    retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    return redis.Redis.from_url(url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=retry)
