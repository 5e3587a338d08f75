"""One request's JSON in, one page out."""

import re
from dataclasses import replace
from typing import Any

from slaterank import limits
from slaterank.decoding.search import build_pages
from slaterank.errors import DataError, shown
from slaterank.features.request import Fields, convert, from_request
from slaterank.io.values import Style, to_id
from slaterank.model.model import Model
from slaterank.model.tables import Gaps

_DIGITS = re.compile("[0-9]+")
_KEYS = ("context", "items", "page_size", "prefix")


def rank_request(model: Model, body: Any, beam: int = 1, shortlist: int = 0) -> tuple[dict[str, Any], Gaps]:
    """The answer to POST /rank, and how many candidates had missing or unknown values."""
    encoder, config = model._encoder, model._encoder.config
    context, items, page_size, prefix = _read(body)
    name = config.columns.item
    first: dict[str, int] = {}
    for at, item in enumerate(items):
        if (text := convert(item.get(name), f"items[{at}].{name}", to_id)) is None:
            raise DataError(f"items[{at}].{name}: is missing. Every item needs its id.")
        first.setdefault(text, at)
    ids = sorted(first, key=lambda text: (0, len(text), text) if _DIGITS.fullmatch(text) else (1, 0, text))
    pinned = list(dict.fromkeys(convert(value, f"prefix[{at}]", to_id) for at, value in enumerate(prefix)))
    if strangers := [text for text in pinned if text not in first]:
        raise DataError(f"prefix: {shown(strangers[0])} is not among the items. Add it to them.")
    if page_size and len(pinned) > page_size:
        raise DataError(f"prefix: has {len(pinned)} ids, but page_size, which counts them too, is {page_size}.")

    used = {column.name for column in encoder.columns}
    ignored = sorted((set(context).union(*items) - used) | (body.keys() - set(_KEYS)))
    answer: dict[str, Any] = {"model": model._version, "items": [], "ignored": ignored}
    if not ids:
        return answer, Gaps()
    style = Style(config.data.csv.decimal, config.data.csv.date_format)
    encoded = encoder.encode(from_request(context, {first[t]: items[first[t]] for t in ids}, encoder.columns, style))
    search = replace(model._search(page_size, beam, shortlist), prefix=[ids.index(text) for text in pinned])
    placed = build_pages(model._backend, encoded, search)
    for row, slot, value, predicted, breaks in zip(*(array.tolist() for array in placed), strict=True):
        entry = {name: items[first[ids[row]]][name], "rank": slot + 1, "value": value}
        entry |= {f"p_{label}": chance for label, chance in zip(config.labels, predicted, strict=True)}
        answer["items"].append(entry | {"breaks_rule": breaks} if search.rules else entry)
    encoded.gaps["candidates", ""] = len(ids)
    return answer, encoded.gaps


def _read(body: Any) -> tuple[Fields, list[Fields], int | None, list[Any]]:
    if not isinstance(body, dict):
        raise DataError('body: must be a JSON object, such as {"items": [...]}.')
    context, items, page_size, prefix = map(body.get, _KEYS)
    if not isinstance(context, dict | None):
        raise DataError(f"context: must be an object of fields, not {shown(context)}.")
    if not isinstance(items, list):
        raise DataError(f"items: must be a list of objects, not {shown(items)}.")
    if not isinstance(prefix, list | None):
        raise DataError(f"prefix: must be a list of item ids, not {shown(prefix)}.")
    for field, values in (("items", items), ("prefix", prefix or [])):
        if len(values) > limits.REQUEST_ITEMS:
            raise DataError(f"{field}: has {len(values):,} entries, over the limit of {limits.REQUEST_ITEMS:,}.")
    for at, item in enumerate(items):
        if not isinstance(item, dict):
            raise DataError(f"items[{at}]: must be an object of fields, not {shown(item)}.")
    if page_size is not None and (
        isinstance(page_size, bool) or page_size not in range(1, limits.REQUEST_PAGE_SIZE + 1)
    ):
        raise DataError(
            f"page_size: must be a whole number from 1 to {limits.REQUEST_PAGE_SIZE:,}, not {shown(page_size)}."
        )
    return context or {}, items, page_size and int(page_size), prefix or []
