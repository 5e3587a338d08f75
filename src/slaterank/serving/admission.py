"""Which requests are worked on.

Pages are built one at a time in a thread, so the event loop is free to refuse at once.
"""

import asyncio
import gzip
import io
import statistics
import time
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from slaterank import limits

T = TypeVar("T")
CLIENT_LEFT = 499  # nginx's status for it. Nobody receives it, but the metrics count it
_TIMED_REQUESTS = 15
_MARGIN = 1.15  # on the estimated wait, so that an admitted request is seldom late
_PROBE_SECONDS = 1  # of idleness, after which one request is tried anyway, in case the estimate is stale


_TOO_LARGE = f"body: is over the limit of {limits.BODY_BYTES:,} bytes."


class _Body(NamedTuple):
    data: bytes
    is_gzip: bool

    def unpacked(self) -> bytes:
        if not self.is_gzip:
            return self.data
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(self.data)).read(limits.BODY_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise HTTPException(400, f"body: is not whole gzip, as its Content-Encoding says: {error}.") from None
        if len(data) > limits.BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        return data


class Admission:
    def __init__(self, deadline_ms: float | None) -> None:
        self._deadline = None if deadline_ms is None else deadline_ms / 1000
        self._thread = ThreadPoolExecutor(1)
        self._writer = ThreadPoolExecutor(1)
        self._jobs: set[Future[Any]] = set()
        self._writes = 0
        self._upload_bytes = 0
        self._durations: deque[float] = deque(maxlen=_TIMED_REQUESTS)
        self._last_finish = 0.0

    async def run(self, request: Request, work: Callable[[bytes], T]) -> T:
        """`work` of the request's body, unless the request is refused, abandoned or late."""
        start = time.perf_counter()
        # The body is read even for a refusal: closing on unread bytes resets the connection, which loses the 503.
        body = await self._read_body(request)
        self._admit(start)  # a slow upload holds no place in the queue
        queued = self._thread.submit(self._timed, work, body)
        self._jobs.add(queued)
        queued.add_done_callback(self._jobs.discard)  # a late job that has begun keeps its place until it ends
        job = asyncio.wrap_future(queued)
        departure = asyncio.ensure_future(request.receive())
        departure.add_done_callback(lambda _: job.cancel())
        try:
            async with asyncio.timeout(
                None if self._deadline is None else start + self._deadline - time.perf_counter()
            ):
                return await job
        except TimeoutError:
            raise self._late() from None
        except asyncio.CancelledError:
            if departure.done():
                raise HTTPException(CLIENT_LEFT, "The client has left.") from None
            raise
        finally:
            job.cancel()  # one that has not begun is never computed
            departure.cancel()

    async def write(self, request: Request, work: Callable[[bytes], T]) -> T:
        """Writes have a thread of their own, so that a slow store holds up no page."""
        body = await self._read_body(request)
        if self._writes >= limits.QUEUE:
            raise unavailable(f"The queue of {limits.QUEUE} writes is full.")
        self._writes += 1
        try:
            return await asyncio.wrap_future(self._writer.submit(lambda: work(body.unpacked())))
        finally:
            self._writes -= 1

    def close(self) -> None:
        for thread in (self._thread, self._writer):
            thread.shutdown(wait=False, cancel_futures=True)

    def _admit(self, start: float) -> None:
        waiting = len(self._jobs)
        if waiting >= limits.QUEUE:
            raise unavailable(f"The queue of {limits.QUEUE} requests is full.")
        now = time.perf_counter()
        is_probe = not waiting and now - self._last_finish > _PROBE_SECONDS
        if self._deadline is not None and self._durations and not is_probe:
            # An idle worker goes by its quickest recent request, so that a few large ones do not shut out the rest.
            recent = tuple(self._durations)
            wait = (waiting + 1) * statistics.median(recent) * _MARGIN if waiting else min(recent)
            if now - start + wait > self._deadline:
                raise self._late()

    def _timed(self, work: Callable[[bytes], T], body: _Body) -> T:
        start = time.perf_counter()
        result = work(body.unpacked())
        self._last_finish = time.perf_counter()
        self._durations.append(self._last_finish - start)
        return result

    def _late(self) -> HTTPException:
        return unavailable(f"The page cannot be built within the deadline of {1000 * (self._deadline or 0):g} ms.")

    async def _read_body(self, request: Request) -> _Body:
        too_large = HTTPException(413, _TOO_LARGE)
        if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
            raise too_large
        body = bytearray()
        try:
            async for part in request.stream():
                body += part
                self._upload_bytes += len(part)
                if len(body) > limits.BODY_BYTES:
                    raise too_large
                if self._upload_bytes > limits.UPLOAD_BYTES and len(body) > limits.UPLOAD_BYTES // limits.CONNECTIONS:
                    raise unavailable("Too many large bodies are being uploaded.")
        except ClientDisconnect:
            raise HTTPException(400, "body: was cut off.") from None
        finally:
            self._upload_bytes -= len(body)
        return _Body(bytes(body), request.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip"))


def unavailable(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})
