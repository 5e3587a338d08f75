"""Metarank's events: items, users, rankings and interactions, as JSON lines or as one array."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from slaterank.errors import DataError, shown
from slaterank.io.formats.json_lines import read_objects
from slaterank.io.formats.raw import open_text
from slaterank.io.storage import Place
from slaterank.logs.convert.tables import Record, moment

_PEEKED_CHARACTERS = 4_096


def read(file: Place) -> Iterator[Record]:
    with open_text(file) as text:
        is_array = text.read(_PEEKED_CHARACTERS).lstrip().startswith("[")
    if is_array:
        for number, event in enumerate(_read_array(file), 1):
            yield from _records(event, f"{file}, event {number:,}")
        return
    for events in read_objects(file):
        for number, event in events.items():
            yield from _records(event, f"{file}, line {number:,}")


def _read_array(file: Place) -> list[dict[str, Any]]:
    with open_text(file) as text:
        try:
            return _objects({"the file": from_json(text.read())}, "the file", str(file))
        except ValueError as error:
            raise DataError(f"{file}: {error}. Write one array of events, or one event per line.") from None


def _records(event: dict[str, Any], where: str) -> Iterator[Record]:
    user = event.get("user") or event.get("session")
    time = moment(event.get("timestamp"), where)
    match event.get("event"):
        case "item" | "metadata":  # the second is its older name
            yield Record("item", {"item_id": event.get("item"), **_fields(event, where), "time": time}, where)
        case "user":
            yield Record("user", {"user_id": user, **_fields(event, where), "time": time}, where)
        case "interaction":
            keys = {"page_id": event.get("ranking"), "item_id": event.get("item"), "user_id": user, "time": time}
            yield Record("event", {**keys, "type": event.get("type")}, where)
        case "ranking":
            context = _fields(event, where)
            for position, item in enumerate(_objects(event, "items", where), 1):
                keys = {
                    "page_id": event.get("id"),
                    "item_id": item.get("id"),
                    "position": position,
                    "user_id": user,
                    "time": time,
                }
                judged = {"grade": item["label"]} if "label" in item else {}
                relevancy = {"relevancy": item["relevancy"]} if "relevancy" in item else {}
                yield Record("shown", keys | context | _fields(item, where) | relevancy | judged | keys, where)
        case other:
            raise DataError(f"{where}: the event {shown(other)} is not item, user, ranking or interaction.")


def _fields(owner: dict[str, Any], where: str) -> dict[str, Any]:
    return {str(field.get("name")): field.get("value") for field in _objects(owner, "fields", where)}


def _objects(owner: dict[str, Any], key: str, where: str) -> list[dict[str, Any]]:
    objects = owner.get(key) or []
    if not isinstance(objects, list) or not all(isinstance(entry, dict) for entry in objects):
        raise DataError(f"{where}: `{key}` must be a list of objects, not {shown(objects)}.")
    return objects
