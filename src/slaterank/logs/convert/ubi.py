"""OpenSearch's User Behavior Insights: queries and events, one JSON object per line, in one file or several.

The page is the `query_id`. UBI's own `page_id` is a URL. A page's items are its impressions, or else its query's hits.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from slaterank.errors import DataError, shown
from slaterank.io.formats.json_lines import read_objects
from slaterank.io.storage import Place
from slaterank.logs.convert.tables import Record, moment

_OWN_NAMES = ("from", "item_id", "position")  # that a query's attributes must not replace
_HIT_KEYS = ("query_response_hit_ids", "query_response_object_ids", "query_response_objects_ids")


def read(file: Place) -> Iterator[Record]:
    for documents in read_objects(file):
        for number, document in documents.items():
            document = _object(document, "_source") or document  # as a search exports it
            where = f"{file}, line {number:,}"
            yield from _event(document, where) if "action_name" in document else _query(document, where)


def _query(document: dict[str, Any], where: str) -> Iterator[Record]:
    if document.get("query_id") is None:  # such as the `index` lines of a bulk file
        return
    shared = _shared_fields(document, where)
    attributes = _object(document, "query_attributes")
    attributes = {name: value for name, value in attributes.items() if name not in _OWN_NAMES}
    attributes = {name: value for name, value in attributes.items() if not isinstance(value, dict)}
    page = document["query_id"]
    yield Record("page", {**attributes, "page_id": page, **shared, "query": _text(document.get("user_query"))}, where)
    hits: Any = next((document[key] for key in _HIT_KEYS if document.get(key)), [])
    if not isinstance(hits, list):
        raise DataError(f"{where}: the query's hits must be a list of ids, not {shown(hits)}.")
    for position, item in enumerate(hits, _offset(document) + 1):
        yield Record("listed", {"page_id": page, "item_id": item, "position": position, **shared}, where)


def _event(document: dict[str, Any], where: str) -> Iterator[Record]:
    attributes = _object(document, "event_attributes")
    item = _object(attributes, "object").get("object_id")
    if item is None:  # such as a search or a page exit
        return
    keys = {"page_id": document.get("query_id"), "item_id": item}
    shared = _shared_fields(document, where)
    if document["action_name"] != "impression":
        yield Record("event", keys | shared | {"type": document["action_name"]}, where)
    elif keys["page_id"] is not None:
        ordinal = _object(attributes, "position").get("ordinal")
        position = ordinal.get("index") if isinstance(ordinal, dict) else ordinal
        query = _text(document.get("user_query"))
        yield Record("shown", {**keys, "position": position, **shared, "query": query}, where)


def _shared_fields(document: dict[str, Any], where: str) -> dict[str, Any]:
    """A `client_id` may name a browser, but also the service that sent the query."""
    user = document.get("user_id") or _object(document, "query_attributes").get("user_id") or document.get("client_id")
    fields = {"user_id": user, "time": moment(document.get("timestamp"), where)}
    return fields | {"application": _text(document.get("application"))}


def _offset(document: dict[str, Any]) -> int:
    """Of a further page: the `from` of its search request, which the plugin keeps as an object or as text."""
    request = document.get("query")
    if isinstance(request, str):
        with suppress(ValueError):
            request = from_json(request)
    holders = (document, _object(document, "query_attributes"), request if isinstance(request, dict) else {})
    offset = str(next((holder["from"] for holder in holders if "from" in holder), 0))
    return int(offset) if offset.isdecimal() and len(offset) < 10 else 0


def _object(owner: dict[str, Any], key: str) -> dict[str, Any]:
    return owner[key] if isinstance(owner.get(key), dict) else {}


def _text(value: Any) -> str | None:
    return None if value is None else str(value)
