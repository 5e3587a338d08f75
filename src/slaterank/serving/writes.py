"""The bodies of POST /events, /items and /users, read as files are, and checked whole before anything is written."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import polars as pl
from pydantic_core import to_json

from slaterank import clock, limits
from slaterank.config import Config
from slaterank.config.events import AMOUNT
from slaterank.config.events import Event as EventSettings
from slaterank.errors import BadValue, DataError, nearest, shown
from slaterank.features.block import Fields, parse_field
from slaterank.features.columns import RuleColumn
from slaterank.io.cells import to_id
from slaterank.io.formats.in_memory import PostedRows
from slaterank.io.formats.raw import fold
from slaterank.logs.guess.sample import words
from slaterank.logs.pages import is_nobody
from slaterank.logs.tables.events import MADE_UP_ORDER, POSTED, POSTED_AS, POSTED_STATE, EventReader
from slaterank.logs.tables.roles import NO_COLUMN, Naming, Table
from slaterank.logs.tables.statuses import SALE
from slaterank.model.request import parse_object
from slaterank.serving.arms import Arms
from slaterank.serving.times import milliseconds
from slaterank.store.protocol import Change, Event, Kind

_MAY_HAVE_A_ROLE = re.compile(r"id$|key|code|sku|item|product|user|page|time|date|day|ts$|at$", re.I)
_NAMES_MONEY = re.compile(
    r"(\w+_)?(amount|paid|price|revenue|value|total|gmv|margin|profit|discount|tax|subtotal)(_\w+)?"
)


def parse_changes(body: bytes, kind: Kind, arms: Arms) -> list[Change]:
    """Fields that the model or a rule reads must be readable. Where rows are dated, the latest is written last."""
    ranker = arms.main
    rule_columns = [RuleColumn(ranker.config, name) for name in {bound.rule.column for bound in ranker.rule_book.rules}]
    parsers = {fold(parser.column.name): parser for parser in (*rule_columns, *ranker.encoder.parsers)}
    roles = arms.config.columns
    role, usual_key = ("item", roles.item) if kind == "items" else ("user", roles.user or "user_id")
    dated = []
    for posted in _alike_rows(kind, _rows(body, kind)):
        table = Table(kind, posted, Naming(arms.config))
        key = table.roles.get(role, usual_key)
        times = milliseconds([row.get(table.roles.get("time", "")) for row in posted.rows], ranker.notation)
        for at, row, time in zip(posted.places, posted.rows, times, strict=True):
            name = _id(row.pop(key, None), f"{kind}[{at}].{key}")
            if name is None or (kind == "users" and is_nobody(name)):
                raise DataError(f"{kind}[{at}].{key}: is missing, or stands for nobody. Every row needs its id.")
            fields = {}
            for field, value in row.items():
                parse_field(value, f"{kind}[{at}].{field}", _check_plain)
                parser = parsers.get(fold(field))
                if parser and value is not None:
                    parse_field(value, f"{kind}[{at}].{field}", parser.parse, ranker.notation)
                fields[parser.column.name if parser else field] = _finite(value)
            dated.append((time or math.inf, at, name, fields))
    return [(name, fields) for _, _, name, fields in sorted(dated)]


def parse_events(body: bytes, arms: Arms) -> tuple[int, list[Event], list[Fields]]:
    """How many were posted; those that enter a history; and all of them as rows for the event log."""
    config = arms.config
    labels = arms.labels
    posted_rows = _rows(body, "events")
    for at, row in enumerate(posted_rows):
        label = row.get("label")
        if not isinstance(label, str) or label not in labels:
            raise DataError(f"events[{at}].label: {shown(label)} is not a label. {nearest(str(label), labels)}")
    digests = _digests(posted_rows)
    now = int(1000 * clock.now())
    names = _logged_names(config)
    events = []
    logged = []
    for posted in _alike_rows("events", posted_rows):
        label = posted.rows[0]["label"]
        settings = config.events.get(label, EventSettings())
        amount = AMOUNT if settings.amount == NO_COLUMN else settings.amount or AMOUNT
        for at, typed in _typed_events(posted, config, settings):
            if typed["time"] is None and (typed["order_id"] or "").startswith(MADE_UP_ORDER):
                typed["order_id"] += f" {now}"  # or the same basket on another day would be a repeat
            time = now if typed["time"] is None else round(typed["time"] * 1000 * clock.DAY_SECONDS)
            typed["time"] = min(time, now)  # a phone's clock may be fast, and no event is later than its arrival
            if typed["status"] == SALE and typed["user"] and typed["item"]:
                events.append(Event(label, typed["user"], typed["item"], typed["time"]))
            sent = posted_rows[at]
            row = {name: value for name, value in sent.items() if name in arms.log_fields or _is_money(name, value)}
            row = {name: value for name, value in row.items() if fold(name) != fold(amount)}
            row |= {name: typed[key] for key, name in (names | {"amount": amount}).items() if typed[key] is not None}
            logged.append(row | {"label": label, POSTED: digests[at]})
    return len(posted_rows), events, logged


def _typed_events(posted: PostedRows, config: Config, settings: EventSettings) -> Iterator[tuple[int, Fields]]:
    """A basket is a row for each of its items."""
    label = posted.rows[0]["label"]
    table = Table(label, posted, Naming(config))
    for at, row in zip(posted.places, posted.rows, strict=True):
        for role in ("item", "user", "page"):
            if (name := table.roles.get(role)) and not (role == "item" and isinstance(row.get(name), list)):
                _id(row.get(name), f"events[{at}].{name}")
    has_amount = settings.amount and fold(settings.amount) in map(fold, table.names)
    reader = EventReader(table, settings if has_amount else settings.model_copy(update={"amount": AMOUNT}))
    frame = pl.concat(reader)
    if doubt := reader.statuses.doubt(trusts_one_value=False):
        raise DataError(f"events, {doubt}")
    for typed in frame.iter_rows(named=True):
        at = posted.places[typed["row"]]
        if typed["item"] is None and (typed["status"] == SALE or typed["order_id"] is None):
            raise DataError(f"events[{at}].{config.columns.item}: is missing. Every event needs its item.")
        _id(typed["item"], f"events[{at}].{config.columns.item}")
        yield at, typed


def _logged_names(config: Config) -> dict[str, str]:
    """The event log's name for each of the reader's columns."""
    roles = config.columns
    names = {"page": roles.page, "item": roles.item, "user": roles.user or "user_id", "time": roles.time or "time"}
    names |= {role: name for role, name in (("visitor", roles.visitor), ("product", roles.product)) if name}
    names |= {name: name for name in ("event_id", "order_id", "quantity")}
    return names | {"line": "line_id", "price": roles.price or "price", "status": POSTED_AS, "state": POSTED_STATE}


def _is_money(name: str, value: Any) -> bool:
    return type(value) in (int, float) and bool(_NAMES_MONEY.fullmatch(words(name)))


def _digests(rows: list[Fields]) -> list[str]:
    """A retry has the same. Two equal rows of one batch, such as two sizes of an item, have different ones."""
    counts = Counter[bytes]()
    digests = []
    for row in rows:
        content = to_json(sorted(row.items()))
        counts[content] += 1
        digests.append(hashlib.blake2b(b"%d %s" % (counts[content], content), digest_size=10).hexdigest())
    return digests


def _rows(body: bytes, key: str) -> list[Fields]:
    rows = parse_object(body, key).get(key)
    if not isinstance(rows, list):
        raise DataError(f'{key}: must be a list, as in {{"{key}": [{{...}}]}}.')
    if len(rows) > limits.WRITE_ROWS:
        raise DataError(f"{key}: has {len(rows):,} entries, over the limit of {limits.WRITE_ROWS:,}.")
    for at, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DataError(f"{key}[{at}]: must be an object of fields, not {shown(row)}.")
    return rows


def _alike_rows(origin: str, rows: list[Fields]) -> list[PostedRows]:
    """Rows of one label that name their ids and their time alike are one table."""
    places = defaultdict(list)
    role_names: dict[tuple[str, ...], frozenset[str]] = {}
    for at, row in enumerate(rows):
        if (names := tuple(row)) not in role_names:
            role_names[names] = frozenset(filter(_MAY_HAVE_A_ROLE.search, names))
        places[row["label"] if origin == "events" else None, role_names[names]].append(at)
    if len(places) > limits.WRITE_SHAPES:
        raise DataError(f"{origin}: its rows name their ids and times in over {limits.WRITE_SHAPES} ways. Send fewer.")
    return [PostedRows(origin, [rows[at] for at in indexes], indexes) for indexes in places.values()]


def _id(value: Any, where: str) -> str | None:
    text = parse_field(value, where, to_id)
    if text and (len(text) > limits.ID_CHARACTERS or "\0" in text):
        raise DataError(f"{where}: has a NUL, or is over the limit of {limits.ID_CHARACTERS:,} characters.")
    return text


def _check_plain(value: Any) -> None:
    entries = value if isinstance(value, list) else [value]
    if any(isinstance(entry, dict | list) for entry in entries):
        raise BadValue("is nested. Send a number, a text, true or false, a list of those, or null")


def _finite(value: Any) -> Any:
    """JSON has no NaN, which means a missing number."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
