"""What the server says about itself: the model's description, and an OpenAPI schema made from its features."""

from typing import Any

from slaterank import limits
from slaterank.io.schema import Column
from slaterank.model.model import Model

Json = dict[str, Any]
_ID = {"type": ["string", "integer"]}
_REFUSALS = {
    "401": "The bearer key is missing or wrong.",
    "413": f"The body is over {limits.BODY_BYTES:,} bytes.",
    "422": "The request is not valid. `detail` names the field.",
    "503": "The queue is full. Try again, or fall back on the upstream order.",
}


def describe(model: Model) -> Json:
    encoder, config = model._encoder, model._encoder.config
    listed = encoder.catalogue.columns[1:] if encoder.catalogue is not None else []
    return {
        "model": model._version,
        "engine": "torch" if model._parts.weights else "onnx-int8" if model._parts.record.int8 else "onnx",
        "item": config.columns.item,
        "labels": config.labels,
        "features": {
            name: {"kind": spec.kind, "group": group, "in_catalogue": encoder.features[name].key in listed}
            for group, members in config.groups.items()
            for name, spec in members.items()
        },
        "rank": config.rank.model_dump(),
        "limits": {
            "body_bytes": limits.BODY_BYTES,
            "items": limits.REQUEST_ITEMS,
            "page_size": limits.REQUEST_PAGE_SIZE,
            "queue": limits.QUEUE,
        },
    }


def openapi(model: Model, keyed: bool) -> Json:
    encoder, item = model._encoder, model._encoder.item.name
    fields = {column.name: _field(column) for column in reversed(encoder.columns) if column.name != item}
    candidate = {"type": "object", "required": [item], "properties": {item: _ID, **fields}}
    request = {
        "context": {"type": ["object", "null"], "description": "Values shared by all items.", "properties": fields},
        "items": {"type": "array", "maxItems": limits.REQUEST_ITEMS, "items": candidate},
        "page_size": {"type": ["integer", "null"], "minimum": 1, "maximum": limits.REQUEST_PAGE_SIZE},
        "prefix": {
            "type": ["array", "null"],
            "description": "Ids among `items` that take the first slots.",
            "items": _ID,
        },
    }
    scores = {name: {"type": "number"} for name in ("value", *(f"p_{label}" for label in encoder.config.labels))}
    placed = {
        "type": "object",
        "properties": {item: {}, "rank": {"type": "integer"}, **scores, "breaks_rule": {"type": "boolean"}},
    }
    answer = {
        "model": {"type": "string"},
        "items": {"type": "array", "items": placed},
        "ignored": {"type": "array", "items": {"type": "string"}},
    }
    refusals = {status: _body({"detail": {"type": "string"}}, text) for status, text in _REFUSALS.items()}
    example = {"items": [{item: "a"}, {item: "b"}], "page_size": 2}
    rank = {
        "summary": "Build a page from a request's candidates",
        "requestBody": {"required": True, **_body(request, "", required=["items"], examples=[example])},
        "responses": {"200": _body(answer, "The page."), **refusals},
    }
    plain = {
        "/health": "Whether the server is up",
        "/model": "The model being served",
        "/metrics": "Prometheus metrics",
    }
    responses = {"200": {"description": "Fine."}, "401": refusals["401"]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "slaterank", "version": model._version},
        "paths": {"/rank": {"post": rank}}
        | {
            path: {"get": {"summary": text, "responses": responses, **({"security": []} if path == "/health" else {})}}
            for path, text in plain.items()
        },
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}} if keyed else {}},
        "security": [{"key": []}] if keyed else [],
    }


def _body(properties: Json, description: str, **more: Any) -> Json:
    schema = {"type": "object", "properties": properties, **more}
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _field(column: Column) -> Json:
    match column.type:
        case "id":
            return {"type": ["string", "number", "boolean", "null"], "description": "A category."}
        case "tags" | "history":
            description = "Tags." if column.type == "tags" else "Item ids, oldest first."
            return {"type": ["array", "null"], "items": _ID, "maxItems": limits.LIST_LENGTH, "description": description}
        case "vector":
            length = {"minItems": column.size, "maxItems": column.size} if column.size else {}
            return {"type": ["array", "null"], "items": {"type": "number"}, **length}
        case _:
            return {"type": ["number", "boolean", "string", "null"], "description": "A number, or an ISO date."}
