"""The routes."""

import base64
import ipaddress
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from secrets import compare_digest

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST

from slaterank.errors import DataError, StoreUnavailable
from slaterank.io.cells import to_id
from slaterank.serving.admission import Admission, unavailable
from slaterank.serving.schema import Json, describe, openapi
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    app = FastAPI(lifespan=_lifespan, openapi_url=None, routes=router.routes)
    app.state.service = Service(settings)
    app.state.admission = Admission(settings.deadline_ms)
    app.state.key = os.environ.get("SLATERANK_API_KEY", "").encode()
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.start()
    yield
    app.state.admission.close()
    app.state.service.stop()


async def _authorise(request: Request) -> None:
    """A browser cannot send a bearer key, so for reading it may give the key as a Basic password."""
    key = request.app.state.key
    (scheme, _, given) = request.headers.get("authorization", "").partition(" ")
    secret = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    may_be_basic = request.method == "GET"
    if scheme.lower() == "basic" and may_be_basic:
        with suppress(ValueError):
            secret = base64.b64decode(given).partition(b":")[2]
    if key and not compare_digest(secret, key):
        challenge = 'Basic realm="slaterank"' if request.url.path == "/openapi.json" else "Bearer"
        raise HTTPException(401, "Send the key as 'Authorization: Bearer <key>'.", {"WWW-Authenticate": challenge})


router = APIRouter()
_KEYED = [Depends(_authorise)]


@router.post("/rank")
async def rank(request: Request) -> Response:
    service = request.app.state.service
    status = 500
    start = time.perf_counter()
    try:
        await _authorise(request)
        reply = await request.app.state.admission.run(request, service.reply)
        service.record(reply, time.perf_counter() - start)
        status = 200
        return Response(reply.body, media_type="application/json")
    except DataError as error:
        raise HTTPException(status := 422, str(error)) from None
    except HTTPException as refusal:
        status = refusal.status_code
        raise
    finally:
        service.monitor.requests.labels(status).inc()


@router.post("/events")
async def events(request: Request) -> Json:
    service = request.app.state.service
    return await _write(request, "events", service.add_events, service.stored or service.event_log)


@router.post("/items")
async def items(request: Request) -> Json:
    service = request.app.state.service
    return await _write(request, "items", partial(service.write, "items"), service.stored)


@router.post("/users")
async def users(request: Request) -> Json:
    service = request.app.state.service
    return await _write(request, "users", partial(service.write, "users"), service.stored)


@router.delete("/users/{id:path}")
async def forget(request: Request, id: str) -> Json:
    stored = request.app.state.service.stored

    def work(_: bytes) -> int:
        stored.forget(to_id(id) or "")
        return 1

    return await _write(request, "users", work, stored)


async def _write(request: Request, kind: str, work: Callable[[bytes], int], keeper: object) -> Json:
    if keeper is None:
        raise HTTPException(404, "This server keeps nothing. Start it with --store.")
    await _authorise(request)
    if not request.app.state.key and not _is_local(request):
        raise HTTPException(403, "Without SLATERANK_API_KEY, only programs on the server's own machine may write.")
    monitor = request.app.state.service.monitor
    try:
        count = await request.app.state.admission.write(request, work)
    except DataError as error:
        raise HTTPException(422, str(error)) from None
    except StoreUnavailable as error:
        monitor.store_failures.labels("write").inc()
        raise unavailable(str(error)) from None
    monitor.writes.labels(kind).inc(count)
    return {"written": count}


def _is_local(request: Request) -> bool:
    """A browser sends an Origin, and would post to loopback for any web page."""
    with suppress(ValueError):
        address = ipaddress.ip_address(request.client.host if request.client else "")
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback and "origin" not in request.headers
    return False


@router.get("/health")
async def health(request: Request) -> Json:
    return {"status": "ok", "model": request.app.state.service.main.version}


@router.get("/ready")
async def ready(request: Request) -> Json:
    if request.app.state.service.is_draining:
        raise HTTPException(503, "The server is shutting down.")
    return {"status": "ready"}


@router.get("/model", dependencies=_KEYED)
async def model(request: Request) -> Json:
    return describe(request.app.state.service)


@router.get("/metrics", dependencies=_KEYED)
async def metrics(request: Request) -> Response:
    service = request.app.state.service
    models = {arm: (ranker, service.models[arm].written_at) for arm, ranker in service.rankers.items()}
    return Response(service.monitor.text(models), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", dependencies=_KEYED)
async def schema(request: Request) -> Json:
    return openapi(request.app.state.service, bool(request.app.state.key))


@router.get("/docs")
async def docs() -> Response:
    """It holds nothing of the model. The browser asks for the key when this page fetches the schema."""
    return get_swagger_ui_html(openapi_url="openapi.json", title="slaterank")
