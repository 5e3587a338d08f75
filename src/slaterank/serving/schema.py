"""What the server says about itself: the model's description, and an OpenAPI schema made from its features."""

import html
import json
from copy import deepcopy
from typing import Any

from slaterank import limits
from slaterank.features.kinds.category import ID_SCHEMA
from slaterank.model.ranker import Ranker
from slaterank.model.request import RankRequest
from slaterank.serving.service import Service

Json = dict[str, Any]
_REFUSALS = {
    "401": "The bearer key is missing or wrong.",
    "403": "Without a key, only the server's own machine may use it.",
    "413": f"The body is over {limits.BODY_BYTES:,} bytes.",
    "422": "The request is not valid. `detail` names the field.",
    "503": "The queue is full, or the deadline cannot be met. Fall back on the upstream order.",
}
_OPEN_ROUTES = {"/health": "Whether the server is up", "/ready": "Whether it takes requests; 503 while it shuts down"}
_KEYED_ROUTES = {"/model": "The model being served", "/metrics": "Prometheus metrics"}
_TEXT = {"type": "string"}
_NUMBER = {"type": "number"}
_BOOLEAN = {"type": "boolean"}
_REQUEST = RankRequest.model_json_schema(ref_template="#/components/schemas/{model}")


def describe(service: Service) -> Json:
    arms = service.arms
    ranker = arms.main
    encoder = ranker.encoder
    config = ranker.config
    book = ranker.rule_book
    listed = encoder.catalogue.keys if encoder.catalogue else {}
    features = {}
    for name, spec in config.features.items():
        is_listed = encoder.features.declared[name].column.key in listed
        features[name] = {"kind": spec.kind, "group": encoder.features.group_of[name], "in_catalogue": is_listed}
    return {
        "model": ranker.version,
        "backend": ranker.scorer.backend.name,
        "item": config.columns.item,
        "labels": config.labels,
        "features": features,
        "rank": config.rank.model_dump(),
        "competition": ranker.charge_rule.competition,
        "exclusivity": ranker.charge_rule.exclusivity,
        "policy": {"version": book.version, "skipped": book.skipped} if book.policy else None,
        "mismatched_rules": arms.rule_watch.sentences(),
        "arms": {name: {"model": arms.version_of(name), "share": share} for name, share in arms.shares.items()},
        "explore": arms.explore,
        "shortlist": ranker.record.shortlist if service.settings.shortlist is None else service.settings.shortlist,
        "limits": {
            "body_bytes": limits.BODY_BYTES,
            "items": limits.REQUEST_ITEMS,
            "page_size": limits.REQUEST_PAGE_SIZE,
            "queue": limits.QUEUE,
            "rules": limits.REQUEST_RULES,
        },
    }


def openapi(service: Service, keyed: bool) -> Json:
    ranker = service.main
    item = ranker.config.columns.item
    refusals = {status: _body({"detail": _TEXT}, text) for status, text in _REFUSALS.items()}
    example = {"items": [{item: "a"}, {item: "b"}], "page_size": 2}
    rank = {
        "summary": "Build a page from a request's candidates",
        "requestBody": {"required": True, **_body(request_fields(ranker), "", required=["items"], examples=[example])},
        "responses": {"200": _body(answer_fields(ranker), "The page."), **refusals},
    }
    responses = {"200": {"description": "Fine."}, "401": refusals["401"], "403": refusals["403"]}
    paths: Json = {"/rank": {"post": rank}, **_write_routes(service, refusals)}
    for path, text in (_OPEN_ROUTES | _KEYED_ROUTES).items():
        security: Json = {"security": []} if path in _OPEN_ROUTES else {}
        paths[path] = {"get": {"summary": text, "responses": responses, **security}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "slaterank", "version": ranker.version},
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}} if keyed else {},
            "schemas": _REQUEST["$defs"],
        },
        "security": [{"key": []}] if keyed else [],
    }


def docs_page(schema: Json) -> str:
    """Plain HTML without a script, since a browser that opens it holds the key."""
    sections = [
        f"<h2>{method.upper()} {html.escape(path)}</h2><p>{html.escape(route['summary'])}</p><details>"
        f"<summary>Fields</summary><pre>{html.escape(json.dumps(route, indent=2, ensure_ascii=False))}</pre></details>"
        for path, methods in schema["paths"].items()
        for method, route in methods.items()
    ]
    head = '<!doctype html><meta charset="utf-8"><title>slaterank</title><body style="font-family: sans-serif">'
    return f'{head}<h1>slaterank</h1><p>Also as <a href="openapi.json">OpenAPI</a>.</p>{"".join(sections)}'


def _write_routes(service: Service, refusals: Json) -> Json:
    roles = service.main.config.columns
    user = roles.user or "user_id"
    responses = {"200": _body({"written": {"type": "integer"}}, "All of it is written."), **refusals}

    def post(kind: str, summary: str, required: list[str], fields: Json) -> Json:
        row = {"type": "object", "required": required, "properties": fields}
        rows = {"type": "array", "maxItems": limits.WRITE_ROWS, "items": row}
        body = {"required": True, **_body({kind: rows}, "", required=[kind])}
        return {"post": {"summary": summary, "requestBody": body, "responses": responses}}

    routes = {}
    if service.stored or "events" in service.logs.journals:
        ids = dict.fromkeys((user, roles.item, roles.page), ID_SCHEMA)
        time = {roles.time or "time": {"type": ["number", "string"]}}
        fields = {"label": {"enum": service.main.config.labels}, **ids, **time}
        routes["/events"] = post("events", "Add clicks, orders and other events", ["label", roles.item], fields)
    if service.stored:
        routes["/items"] = post("items", "Change some fields of items", [roles.item], {roles.item: ID_SCHEMA})
        routes["/users"] = post("users", "Change some fields of users", [user], {user: ID_SCHEMA})
        parameter = {"name": "id", "in": "path", "required": True, "schema": _TEXT}
        forgetting = {"summary": "Forget a user", "parameters": [parameter], "responses": responses}
        routes["/users/{id}"] = {"delete": forgetting}
    return routes


def request_fields(ranker: Ranker) -> Json:
    """Those of `RankRequest`, with this model's features in its items and its context."""
    encoder = ranker.encoder
    item = ranker.config.columns.item
    fields = {view.parser.column.name: {"type": ["number", "null"]} for view in encoder.value_views.values()}
    fields |= {each.column.name: each.json_schema() for each in encoder.features.declared.values() if each.name != item}
    candidate = {"type": "object", "required": [item], "properties": {item: ID_SCHEMA, **fields}}
    properties = deepcopy(_REQUEST["properties"])
    properties["items"]["items"] = candidate
    properties["context"]["properties"] = fields
    properties["shown"]["items"] = {"anyOf": [ID_SCHEMA, candidate]}
    return properties


def answer_fields(ranker: Ranker) -> Json:
    score_names = ("value", *(f"p_{label}" for label in ranker.config.labels))
    scores = {name: {"type": ["number", "null"]} for name in score_names}
    placed = {ranker.config.columns.item: {}, "rank": {"type": "integer"}, **scores, "shuffled": _BOOLEAN}
    placed |= {
        "breaks_rule": _BOOLEAN,
        "rule": {"type": ["string", "null"]},
        "why": {"type": "object", "additionalProperties": _NUMBER},
    }
    names = {"type": "array", "items": _TEXT}
    items = {"type": "array", "items": {"type": "object", "properties": placed}}
    return {
        "model": _TEXT,
        "page_id": {},
        "arm": _TEXT,
        "items": items,
        "ignored": names,
        "missing_rule_columns": names,
        "unpriced": {"type": "integer"},
        "policy": _TEXT,
        "store": {"enum": ["unavailable"]},
    }


def _body(properties: Json, description: str, **more: Any) -> Json:
    schema = {"type": "object", "properties": properties, **more}
    return {"description": description, "content": {"application/json": {"schema": schema}}}
