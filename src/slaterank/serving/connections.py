"""Bounding connections: a silent one is closed, and at the cap the longest silent one makes room for a new one.

uvicorn only times out a connection between two requests, and at its own cap refuses the new one. So its protocol is
wrapped, and an ASGI middleware tells the wrapper when a request is being answered.
"""

import asyncio
import resource
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol

from slaterank import limits

BACKLOG = 128  # asyncio accepts up to so many at once, before any can be closed
_OTHER_DESCRIPTORS = 64
_STATE_KEY = "connection"


def connection_cap() -> int:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    is_unlimited = descriptors == resource.RLIM_INFINITY
    room = limits.CONNECTIONS if is_unlimited else descriptors - 3 * BACKLOG - _OTHER_DESCRIPTORS
    return max(limits.QUEUE + 1, min(limits.CONNECTIONS, room))


class Connection(asyncio.Protocol):
    """It parses with h11. httptools is faster, but drops the body of a request that offers HTTP/2, as Java's do."""

    def __init__(self, others: set["Connection"], config: Config, app_state: dict[str, Any], **arguments: Any) -> None:
        self._others = others
        self._keep_alive = config.timeout_keep_alive
        self._http = H11Protocol(config=config, app_state=app_state | {_STATE_KEY: self}, **arguments)
        self._loop = asyncio.get_running_loop()
        self._patience: float = limits.SILENT_SECONDS
        self.heard_at = self._loop.time()
        self.is_being_answered = False

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._http.connection_made(transport)
        self._timer = self._loop.call_later(limits.SILENT_SECONDS, self._close_if_silent)
        self._others.add(self)
        if len(self._others) > connection_cap():
            waiting = (other for other in self._others if not other.is_being_answered)
            min(waiting, key=lambda other: other.heard_at).drop()

    def data_received(self, data: bytes) -> None:
        self.heard_at = self._loop.time()
        self._patience = limits.SILENT_SECONDS
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._others.discard(self)
        self._http.connection_lost(exc)

    def answered(self) -> None:
        self.heard_at = self._loop.time()
        self._patience = self._keep_alive
        self.is_being_answered = False

    def drop(self) -> None:
        self._others.discard(self)
        self._transport.abort()

    def _close_if_silent(self) -> None:
        left = self.heard_at + self._patience - self._loop.time()
        if left > 0 or self.is_being_answered:
            self._timer = self._loop.call_later(min(max(left, 0.1), limits.SILENT_SECONDS), self._close_if_silent)
        else:
            self.drop()


def telling_connections(app: ASGIApp) -> ASGIApp:
    """A request is being answered from the last byte of its body on."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        connection = scope["state"][_STATE_KEY]

        async def receive_and_tell() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                connection.is_being_answered = not message.get("more_body")
            return message

        try:
            await app(scope, receive_and_tell, send)
        finally:
            connection.answered()

    return wrapped
