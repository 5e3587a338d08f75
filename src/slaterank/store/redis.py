"""A store in Redis, which several machines share.

An item or a user is one string: a JSON object with a field on each line, which a script can change without decoding any
value. A history is a sorted set, scored by time. The sorted set `changes` has the number of each item's last change,
and `writes` has the first and the last number of each of the latest writes, by which a lost one is known.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from pydantic_core import to_json
from redis.backoff import NoBackoff
from redis.retry import Retry

from slaterank import limits
from slaterank.clock import DAY_SECONDS
from slaterank.errors import ConfigError, StoreUnavailable
from slaterank.store.protocol import (
    BATCH_BYTES,
    BATCH_ROWS,
    LAYOUT,
    Change,
    ChangedItem,
    Event,
    Kind,
    Mark,
    Stored,
    check_layout,
)

_READ_SECONDS = 0.05
_WRITE_SECONDS = 5
_KEPT_WRITES = 100_000
_PREFIX = "slaterank:"
_MARK = (f"{_PREFIX}mark", *Mark._fields)

# A user's fields and histories expire together.
_COMMON = f"""
local prefix = '{_PREFIX}'
local labels = redis.call('SMEMBERS', prefix .. 'labels')
local function history(label, user) return prefix .. 'events:' .. #label .. ':' .. label .. ':' .. user end
local function keep(user, seconds)
    redis.call('EXPIRE', prefix .. 'users:' .. user, seconds)
    for _, label in ipairs(labels) do redis.call('EXPIRE', history(label, user), seconds) end
end
local function number_changes(ids, epoch)
    redis.call('HSETNX', prefix .. 'mark', 'epoch', epoch)
    local now = redis.call('TIME')
    local number = math.max(redis.call('HGET', prefix .. 'mark', 'number') or 0, now[1] * 1000000 + now[2])
    local first = string.format('%.0f', number + 1)
    if redis.call('EXISTS', prefix .. 'writes') == 0 then
        redis.call('ZADD', prefix .. 'writes', redis.call('HGET', prefix .. 'mark', 'number') or 0, 0)
    end
    for _, id in ipairs(ids) do
        number = number + 1
        redis.call('ZADD', prefix .. 'changes', string.format('%.0f', number), id)
    end
    redis.call('HSET', prefix .. 'mark', 'number', string.format('%.0f', number))
    redis.call('ZADD', prefix .. 'writes', string.format('%.0f', number), first)
    redis.call('ZREMRANGEBYRANK', prefix .. 'writes', 0, -{_KEPT_WRITES} - 1)
end
"""
_WRITE = (
    _COMMON
    + r"""
local kind, seconds, ids = ARGV[1], ARGV[2], {}
for at = 4, #ARGV, 2 do
    local key = prefix .. kind .. ':' .. ARGV[at]
    local values, lines = {}, {}
    for name, value in string.gmatch((redis.call('GET', key) or '') .. ARGV[at + 1], '\n([^\t\n]+)\t:([^\n]*)\n') do
        values[name] = value
    end
    for name, value in pairs(values) do
        if value ~= 'null' then lines[#lines + 1] = '\n' .. name .. '\t:' .. value .. '\n' end
    end
    if #lines == 0 then redis.call('DEL', key) else redis.call('SET', key, '{' .. table.concat(lines, ',') .. '}') end
    if kind == 'users' then keep(ARGV[at], seconds) else ids[#ids + 1] = ARGV[at] end
end
if #ids > 0 then number_changes(ids, ARGV[3]) end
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
_NUMBER = _COMMON + "number_changes({unpack(ARGV, 2)}, ARGV[1])"
_MARK_FILLED = f"redis.call('HSET', '{_PREFIX}mark', 'filled', redis.call('HGET', '{_PREFIX}mark', 'number') or 0)"
_CHANGES = f"""
local numbered = redis.call('ZRANGEBYSCORE', '{_PREFIX}changes', '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, 1000)
local changed, size = {{}}, 0
for at = 1, #numbered, 2 do
    local fields = redis.call('GET', '{_PREFIX}items:' .. numbered[at]) or '{{}}'
    changed[#changed + 1] = {{numbered[at], numbered[at + 1], fields}}
    size = size + #fields
    if size > {BATCH_BYTES} then break end
end
return {{redis.call('HMGET', unpack(ARGV, 2)), changed}}
"""


class RedisStore:
    can_be_replaced = False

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
            try:
                layout = int(self._writer.get(f"{_PREFIX}layout") or 0)
            except (redis.AuthenticationError, redis.exceptions.NoPermissionError):
                raise ConfigError(
                    f"The store {self.name} refuses the password. Put the whole URL in SLATERANK_STORE."
                ) from None
            check_layout(self.name, layout)
            self._check_setup()
            if layout < LAYOUT:  # one of the first that came back empty has no such key, and may have items
                items = self._writer.scan_iter(f"{_PREFIX}items:*", count=1_000)
                for part in _in_parts([key.removeprefix(f"{_PREFIX}items:".encode())] for key in items):
                    self._run(_NUMBER, uuid.uuid4().hex, *part)
                self._writer.set(f"{_PREFIX}layout", LAYOUT)

    def cautions(self) -> list[str]:
        if self._info("persistence").get("aof_enabled", 1):
            return []
        return [f"The store {self.name} runs without `appendonly yes`, so a restart loses its latest writes."]

    def read(self, user: str | None, lengths: Mapping[str, int], before: int) -> Stored:
        pipeline = self._reader.pipeline(transaction=False)
        pipeline.hmget(_MARK[0], _MARK[1:])
        pipeline.get(f"{_PREFIX}users:{user or ''}")
        wanted = lengths if user else {}
        for label, length in wanted.items():
            key = f"{_PREFIX}events:{len(label.encode())}:{label}:{user}"
            pipeline.zrevrangebyscore(key, f"({before}", "-inf", start=0, num=length)
        with self._errors():
            mark, profile, *latest = pipeline.execute()
        histories = {
            label: [member.decode().partition(":")[2] for member in reversed(members)]
            for label, members in zip(wanted, latest, strict=True)
        }
        return Stored(_mark(*mark), profile, histories)

    def items(self, ids: Sequence[str]) -> list[bytes | None]:
        with self._errors():
            return list(self._reader.mget([f"{_PREFIX}items:{item}" for item in ids]))

    def changes(self, after: int) -> tuple[Mark, list[ChangedItem]]:
        mark, changed = self._run(_CHANGES, after, *_MARK)
        items = [ChangedItem(item.decode(), int(float(number)), fields) for item, number, fields in changed]
        return _mark(*mark), items

    def last_surviving(self, number: int) -> int | None:
        pipeline = self._reader.pipeline(transaction=False)
        pipeline.hget(_MARK[0], "number")
        pipeline.zrangebyscore(f"{_PREFIX}writes", number, "+inf", start=0, num=1)
        pipeline.zrevrangebyscore(f"{_PREFIX}writes", f"({number}", "-inf", start=0, num=1, withscores=True)
        with self._errors():
            latest, next_write, earlier_write = pipeline.execute()
        if int(latest or 0) < number:
            return int(latest or 0)
        lies_in_a_gap = next_write and earlier_write and int(next_write[0]) > number
        return int(earlier_write[0][1]) if lies_in_a_gap else None

    def write(self, kind: Kind, changes: Sequence[Change]) -> None:
        # Indented JSON would put a list's entries on lines of their own, so the fields are joined by hand.
        distinct_names = set().union(*(fields for _, fields in changes))
        names = {name: f"\n{to_json(name).decode()}\t:".encode() for name in distinct_names}
        patches = [
            (name.encode(), b"".join([names[field] + to_json(value) + b"\n" for field, value in fields.items()]))
            for name, fields in changes
        ]
        for part in _in_parts(patches):
            self._run(_WRITE, kind, limits.IDLE_DAYS * DAY_SECONDS, uuid.uuid4().hex, *part)

    def mark_filled(self) -> None:
        self._run(_MARK_FILLED)

    def add_events(self, events: Sequence[Event]) -> None:
        rows = [(label, user, item, str(time)) for label, user, item, time in events]  # Lua would round a number
        labels = to_json(list({event.label for event in events}))
        for start in range(0, len(rows), BATCH_ROWS):
            part = to_json(rows[start : start + BATCH_ROWS])
            self._run(_ADD_EVENTS, limits.IDLE_DAYS * DAY_SECONDS, limits.KEPT_EVENTS, part, labels)

    def forget(self, user: str) -> None:
        self._run(_FORGET, user)

    def expire(self) -> None:
        """There is nothing to do, since each user's keys have a time to live."""

    def _run(self, script: str, *arguments: Any) -> Any:
        with self._errors():
            try:
                return self._writer.eval(script, 0, *arguments)
            except redis.ResponseError as error:  # a script on Redis 6 says so only in its text
                if not isinstance(error, redis.ReadOnlyError) and "READONLY" not in str(error):
                    raise
            for client in (self._reader, self._writer):  # after a failover, the address leads to another server
                client.connection_pool.disconnect(inuse_connections=False)
            return self._writer.eval(script, 0, *arguments)

    def _check_setup(self) -> None:
        try:
            self._writer.eval(_CHANGES, 0, "+inf", *_MARK)
        except redis.ResponseError as error:
            if str(error).startswith(("BUSY", "LOADING", "MASTERDOWN")):
                raise
            raise ConfigError(
                f"The store {self.name} refuses slaterank's scripts: {error}. Use a Redis or Valkey with one primary,"
                " and neither a cluster nor a serverless cache."
            ) from None
        eviction = str(self._info("memory").get("maxmemory_policy"))
        if eviction.startswith("allkeys"):
            raise ConfigError(
                f"The store {self.name} has maxmemory-policy {eviction}, and could evict a recalled item."
                " Set noeviction, or volatile-lru, which evicts only users."
            )

    def _info(self, section: str) -> dict[str, Any]:
        """Empty where the service hides it."""
        with self._errors(), suppress(redis.ResponseError):
            return dict(self._writer.info(section))
        return {}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            raise StoreUnavailable(f"The store {self.name} cannot be used: {str(error).rstrip('.')}.") from None


def _mark(epoch: bytes | None, number: bytes | None, filled: bytes | None) -> Mark:
    return Mark((epoch or b"").decode(), int(number or 0), int(filled or 0))


def _in_parts(rows: Iterable[Sequence[bytes]]) -> Iterator[list[bytes]]:
    """The rows' values, for one script at a time. Redis answers nobody else while it runs."""
    part: list[bytes] = []
    size = 0
    for row in rows:
        part += row
        size += sum(map(len, row))
        if size > BATCH_BYTES or len(part) >= BATCH_ROWS * len(row):
            yield part
            part = []
            size = 0
    if part:
        yield part


def _client(url: str, seconds: float) -> Any:
    """It never waits to try again. A closed connection is opened anew, once."""
    retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    return redis.Redis.from_url(url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=retry)
