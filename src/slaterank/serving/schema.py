"""What the server says about itself: the model's description, and an OpenAPI schema made from its features."""

import html
import json
from typing import Any

from slaterank import limits
from slaterank.config.rules import Rule
from slaterank.features.kinds.category import ID_SCHEMA
from slaterank.model.ranker import Ranker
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
_RULE = Rule.model_json_schema(ref_template="#/components/schemas/{model}")


def describe(service: Service) -> Json:
    arms = service.arms
    ranker = arms.main
    encoder = ranker.encoder
    config = ranker.config
    backend = ranker.scorer.backend.name
    book = ranker.rule_book
    listed = encoder.catalogue.keys if encoder.catalogue else {}
    return {
        "model": ranker.version,
        "backend": backend,
        "item": config.columns.item,
        "labels": config.labels,
        "features": {
            name: {
                "kind": spec.kind,
                "group": group,
                "in_catalogue": encoder.features.declared[name].column.key in listed,
            }
            for group, members in config.groups.items()
            for name, spec in members.items()
        },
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
        paths[path] = {
            "get": {"summary": text, "responses": responses, **({"security": []} if path in _OPEN_ROUTES else {})}
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "slaterank", "version": ranker.version},
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}} if keyed else {},
            "schemas": _RULE["$defs"],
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
        fields = {
            "label": {"enum": service.main.config.labels},
            **ids,
            roles.time or "time": {"type": ["number", "string"]},
        }
        routes["/events"] = post("events", "Add clicks, orders and other events", ["label", roles.item], fields)
    if service.stored:
        routes["/items"] = post("items", "Change some fields of items", [roles.item], {roles.item: ID_SCHEMA})
        routes["/users"] = post("users", "Change some fields of users", [user], {user: ID_SCHEMA})
        parameter = {"name": "id", "in": "path", "required": True, "schema": _TEXT}
        routes["/users/{id}"] = {
            "delete": {"summary": "Forget a user", "parameters": [parameter], "responses": responses}
        }
    return routes


def request_fields(ranker: Ranker) -> Json:
    encoder = ranker.encoder
    item = ranker.config.columns.item
    fields = {view.parser.column.name: {"type": ["number", "null"]} for view in encoder.value_views.values()}
    fields |= {
        feature.column.name: feature.json_schema()
        for feature in encoder.features.declared.values()
        if feature.name != item
    }
    candidate = {"type": "object", "required": [item], "properties": {item: ID_SCHEMA, **fields}}
    slot = {"type": "integer", "minimum": 1, "maximum": limits.REQUEST_PAGE_SIZE}

    def optional(kind: str, description: str, **more: Any) -> Json:
        return {**more, "type": [kind, "null"], "description": description}

    return {
        "context": optional("object", "Values shared by all items.", properties=fields),
        "items": {"type": "array", "maxItems": limits.REQUEST_ITEMS, "items": candidate},
        "page_size": optional(
            "integer", "Slots to fill.", **{key: value for key, value in slot.items() if key != "type"}
        ),
        "page_id": optional("string", "Names this page view in the log. One is made up if it is absent."),
        "rules": optional(
            "array",
            "Added to the model's.",
            items={key: value for key, value in _RULE.items() if key != "$defs"},
            maxItems=limits.REQUEST_RULES,
        ),
        "value": optional("object", "Weights in place of the model's rank.value.", additionalProperties=_NUMBER),
        "pins": optional("object", "The slot of each pinned id.", additionalProperties=slot),
        "explain": optional("boolean", "Adds `why` to each item."),
        "shown": optional(
            "array",
            "The items of earlier pages, in order.",
            items={"anyOf": [ID_SCHEMA, candidate]},
            maxItems=limits.REQUEST_ITEMS,
        ),
        "arm": optional("string", "One of the server's arms, in place of its own choice."),
        "explore": optional("boolean", "With false, this page is never shuffled."),
    }


def answer_fields(ranker: Ranker) -> Json:
    scores = {
        name: {"type": ["number", "null"]} for name in ("value", *(f"p_{label}" for label in ranker.config.labels))
    }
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
