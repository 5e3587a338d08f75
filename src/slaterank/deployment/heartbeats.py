"""What each running server says of itself, in one small file that it overwrites."""

from contextlib import suppress

from pydantic import BaseModel, ValidationError

from slaterank import clock
from slaterank.deployment.layout import Deployment, entries_of
from slaterank.io.storage import Place

HEARTBEAT_SECONDS = 60
_LIVE_SECONDS = 5 * HEARTBEAT_SECONDS
_STALE_SECONDS = 3_600


class Heartbeat(BaseModel):
    time: float
    server: str  # its host and its process
    version: str
    policy: str | None = None
    refusals: list[str] = []  # of a policy, a config or a version
    store_is_down: bool = False
    last_event: float | None = None
    # Of the last hour:
    pages: int = 0
    events: int = 0
    candidates: int = 0  # that a model scored
    unknown: dict[str, int] = {}  # per feature, those with a value that training never saw


def live_heartbeats(deployment: Deployment) -> list[Heartbeat]:
    found = (_read(file) for file in entries_of(deployment.heartbeats))
    return [heartbeat for heartbeat in found if heartbeat and abs(clock.now() - heartbeat.time) < _LIVE_SECONDS]


def stale_heartbeats(deployment: Deployment) -> list[Place]:
    """Of servers that were killed, and so did not remove their own."""
    found = {file: _read(file) for file in entries_of(deployment.heartbeats)}
    return [file for file, beat in found.items() if not beat or abs(clock.now() - beat.time) > _STALE_SECONDS]


def _read(file: Place) -> Heartbeat | None:
    with suppress(OSError, ValidationError):
        return Heartbeat.model_validate_json(file.read_bytes())
    return None
