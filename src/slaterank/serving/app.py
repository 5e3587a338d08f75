"""The routes."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from secrets import compare_digest

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect

from slaterank import limits
from slaterank.errors import DataError
from slaterank.model.request import rank_request
from slaterank.serving.current import Current, Settings
from slaterank.serving.monitor import Monitor
from slaterank.serving.schema import Json, describe, openapi


class Ranker:
    """Builds one page at a time in its own thread, so that the event loop is free to refuse the surplus at once."""

    def __init__(self, settings: Settings) -> None:
        self.current, self.monitor, self.worker = Current(settings), Monitor(), ThreadPoolExecutor(1)
        self._settings, self._waiting = settings, 0

    async def answer(self, request: Request) -> bytes:
        self._admit()
        body = await _read_body(request)
        self._admit()  # a slow upload holds no place in the queue
        self._waiting, start = self._waiting + 1, time.perf_counter()
        try:
            answer = await asyncio.get_running_loop().run_in_executor(self.worker, self._rank, body)
        except DataError as error:
            raise HTTPException(422, str(error)) from None
        finally:
            self._waiting -= 1
        self.monitor.seconds.observe(time.perf_counter() - start)
        return answer

    def _admit(self) -> None:
        if self._waiting >= limits.QUEUE:
            raise HTTPException(503, f"The queue of {limits.QUEUE} requests is full.", {"Retry-After": "1"})

    def _rank(self, body: bytes) -> bytes:
        try:
            parsed = from_json(body)  # refuses nesting beyond 200 levels
        except ValueError as error:
            raise DataError(f"body: is not valid JSON: {error}.") from None
        answer, gaps = rank_request(self.current.model, parsed, self._settings.beam, self._settings.shortlist)
        self.monitor.count(gaps)
        return to_json(answer)


def create_app(settings: Settings) -> FastAPI:
    ranker, key = Ranker(settings), os.environ.get("SLATERANK_API_KEY", "").encode()
    current, monitor = ranker.current, ranker.monitor

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        watcher = threading.Thread(
            target=current.watch, args=(stop, lambda result: monitor.reloads.labels(result).inc()), daemon=True
        )
        watcher.start()
        yield
        stop.set()
        watcher.join()
        ranker.worker.shutdown()

    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and compare_digest(given.strip().encode("latin-1"), key)):
            raise HTTPException(401, "Send the key as 'Authorization: Bearer <key>'.", {"WWW-Authenticate": "Bearer"})

    app, keyed = FastAPI(lifespan=lifespan, openapi_url=None), [Depends(authorise)]

    @app.post("/rank")
    async def rank(request: Request) -> Response:
        status = 500
        try:
            await authorise(request)
            response, status = Response(await ranker.answer(request), media_type="application/json"), 200
            return response
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            monitor.requests.labels(status).inc()

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "model": current.model._version}

    @app.get("/model", dependencies=keyed)
    async def model() -> Json:
        return describe(current.model)

    @app.get("/metrics", dependencies=keyed)
    async def metrics() -> Response:
        return Response(monitor.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", dependencies=keyed)
    async def schema() -> Json:
        return openapi(current.model, bool(key))

    @app.get("/docs", dependencies=keyed)
    async def docs() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="slaterank")

    return app


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"body: is over the limit of {limits.BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limits.BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "body: was cut off.") from None
    return bytes(body)
