"""Bounding connections: a silent one is closed, and at the cap the longest silent one makes room for a new one.

uvicorn only times out a connection between two requests, and at its own cap refuses the new one. So this leans on the
private parts of its protocol, and pyproject.toml bounds its version.
"""

import asyncio
import resource
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from slaterank import limits

BACKLOG = 128  # asyncio accepts up to so many at once, before any can be closed
_OTHER_DESCRIPTORS = 64


def connection_cap() -> int:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    room = (
        limits.CONNECTIONS if descriptors == resource.RLIM_INFINITY else descriptors - 3 * BACKLOG - _OTHER_DESCRIPTORS
    )
    return max(limits.QUEUE + 1, min(limits.CONNECTIONS, room))


class BoundedProtocol(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.heard_at = self.loop.time()
        self._timer: asyncio.TimerHandle = self.loop.call_later(limits.SILENT_SECONDS, self._close_if_silent)
        if len(self.connections) > connection_cap():
            waiting = (
                other
                for other in self.connections
                if isinstance(other, BoundedProtocol) and not other.is_being_answered
            )
            min(waiting, key=lambda other: other.heard_at).drop()

    def data_received(self, data: bytes) -> None:
        self.heard_at = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self.heard_at = self.loop.time()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def is_being_answered(self) -> bool:
        return self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _unsupported_upgrade_warning(self) -> None:
        """Java's client offers HTTP/2 with every request, and goes on in HTTP/1.1 when it is not taken up."""

    def _close_if_silent(self) -> None:
        is_kept_alive = self.cycle is not None and self.cycle.response_complete
        patience = self.config.timeout_keep_alive if is_kept_alive else limits.SILENT_SECONDS
        left = self.heard_at + patience - self.loop.time()
        if left > 0 or self.is_being_answered:
            self._timer = self.loop.call_later(min(max(left, 0.1), limits.SILENT_SECONDS), self._close_if_silent)
        else:
            self.drop()
