"""The routes."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from slaterank.errors import DataError, StoreUnavailable
from slaterank.io.cells import to_id
from slaterank.serving.access import api_key, authorise
from slaterank.serving.admission import Admission, unavailable
from slaterank.serving.schema import Json, describe, docs_page, openapi
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings


def create_app(settings: Settings) -> FastAPI:
    app = FastAPI(lifespan=_lifespan, openapi_url=None, routes=router.routes)
    app.state.service = Service(settings)
    app.state.admission = Admission(settings.deadline_ms)
    app.state.key = api_key()
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.start()
    yield
    app.state.admission.close()
    app.state.service.stop()


router = APIRouter()
_KEYED = [Depends(authorise)]


class _RankRoute:
    """A bare ASGI route, which spares each page FastAPI's work. It is counted and logged after its answer has gone."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        state = request.app.state
        service = state.service
        status = 500
        start = time.perf_counter()
        try:
            await authorise(request)
            reply = await state.admission.run(request, service.reply)
            await Response(reply.body, media_type="application/json")(scope, receive, send)
            status = 200
            service.record(reply, time.perf_counter() - start)
        except DataError as error:
            raise HTTPException(status := 422, str(error)) from None
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            service.monitor.requests.labels(status).inc()


router.routes.append(Route("/rank", _RankRoute(), methods=["POST"]))


@router.post("/events")
async def events(request: Request) -> Json:
    service = request.app.state.service
    return await _write(request, "events", service.add_events, service.stored or service.logs.journals.get("events"))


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
    service = request.app.state.service

    def work(_: bytes) -> int:
        service.forget(to_id(id) or "")
        return 1

    return await _write(request, "users", work, service.stored or service.settings.deployment)


async def _write(request: Request, kind: str, work: Callable[[bytes], int], keeper: object) -> Json:
    if keeper is None:
        raise HTTPException(404, "This server keeps nothing. Start it with --store.")
    await authorise(request)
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
    backlogs = {name: journal.backlog_bytes() for name, journal in service.logs.journals.items()}
    return Response(service.monitor.text(service.arms, backlogs, len(service.refusals)), media_type=CONTENT_TYPE_LATEST)


@router.get("/openapi.json", dependencies=_KEYED)
async def schema(request: Request) -> Json:
    return openapi(request.app.state.service, bool(request.app.state.key))


@router.get("/docs", dependencies=_KEYED)
async def docs(request: Request) -> Response:
    return HTMLResponse(docs_page(openapi(request.app.state.service, bool(request.app.state.key))))
