"""The bodies of POST /events, /items and /users, checked whole before anything is written."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any

from slaterank import limits
from slaterank.errors import BadValue, DataError, nearest, shown
from slaterank.features.block import Fields, parse_field
from slaterank.io.cells import to_id
from slaterank.io.notation import to_number
from slaterank.logs.pages import is_nobody
from slaterank.model.ranker import Ranker
from slaterank.model.request import parse_object
from slaterank.serving.times import milliseconds
from slaterank.store.protocol import Change, Event, Kind


def parse_changes(body: bytes, kind: Kind, ranker: Ranker) -> list[Change]:
    """Fields that the model reads must be readable. Any others are kept, for rules and for the log."""
    roles = ranker.config.columns
    key = roles.item if kind == "items" else roles.user or "user_id"
    parsers = {parser.column.name: parser for parser in ranker.encoder.parsers}
    changes = []
    for at, row in enumerate(_rows(body, kind, {"item_id" if kind == "items" else "user_id": key})):
        where = f"{kind}[{at}]"
        name = _id(row.pop(key, None), f"{where}.{key}")
        if name is None or (kind == "users" and is_nobody(name)):
            raise DataError(f"{where}.{key}: is missing, or stands for nobody. Every row needs its id.")
        for field, value in row.items():
            parse_field(value, f"{where}.{field}", _check_plain)
            if value is not None and field in parsers:
                parse_field(value, f"{where}.{field}", parsers[field].parse, ranker.notation)
        changes.append((name, {field: _finite(value) for field, value in row.items()}))
    return changes


def parse_events(body: bytes, ranker: Ranker, labels: Collection[str]) -> tuple[list[Event], list[Fields]]:
    """Those that have a user and are no refunds, for the histories; and all of them as rows for the event log."""
    roles = ranker.config.columns
    user_key = roles.user or "user_id"
    time_key = roles.time or "time"
    own_names = {"page_id": roles.page, "item_id": roles.item, "user_id": user_key, "time": time_key}
    rows = _rows(body, "events", own_names)
    times = milliseconds([row.get(time_key) for row in rows], ranker.notation)
    now = int(1000 * time.time())
    events = []
    for at, (row, moment) in enumerate(zip(rows, times, strict=True)):
        label = row.get("label")
        if not isinstance(label, str) or label not in labels:
            raise DataError(f"events[{at}].label: {shown(label)} is not a label. {nearest(str(label), labels)}")
        if moment is None and row.get(time_key) is not None:
            problem = f"{shown(row[time_key])} is not a time. Send seconds since 1970, or ISO 8601"
            raise DataError(f"events[{at}].{time_key}: {problem}.")
        row[time_key] = moment or now
        for key in (user_key, roles.item, roles.page):
            row[key] = _id(row.get(key), f"events[{at}].{key}")
        if row[roles.item] is None:
            raise DataError(f"events[{at}].{roles.item}: is missing. Every event needs its item.")
        is_refund = parse_field(row.get("amount"), f"events[{at}].amount", to_number, ranker.notation) < 0
        if not is_refund and not is_nobody(row[user_key]):
            events.append(Event(label, row[user_key], row[roles.item], row[time_key]))
    return events, rows


def _rows(body: bytes, key: str, own_names: Mapping[str, str]) -> list[Fields]:
    """`own_names` has the config's name for each usual one. A row may use either."""
    rows = parse_object(body, key).get(key)
    if not isinstance(rows, list):
        raise DataError(f'{key}: must be a list, as in {{"{key}": [{{...}}]}}.')
    if len(rows) > limits.WRITE_ROWS:
        raise DataError(f"{key}: has {len(rows):,} entries, over the limit of {limits.WRITE_ROWS:,}.")
    for at, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DataError(f"{key}[{at}]: must be an object of fields, not {shown(row)}.")
        for usual, own in own_names.items():
            if usual in row and own not in row and usual not in own_names.values():
                row[own] = row.pop(usual)
    return rows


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
