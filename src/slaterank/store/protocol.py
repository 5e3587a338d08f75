"""What a store provides. Ids are text, as `to_id` spells them, and times are milliseconds since 1970."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from slaterank.errors import ConfigError

LAYOUT = 1  # the version of the tables and keys

Kind = Literal["items", "users"]
Change = tuple[str, dict[str, Any]]  # an id, and the fields to set. None clears one


class Event(NamedTuple):
    label: str
    user: str
    item: str
    time: int


class Stored(NamedTuple):
    """Each item's and the user's fields are a JSON object, or None if there are none."""

    items: list[bytes | None]
    user: bytes | None
    histories: dict[str, list[str]]  # per label: item ids, oldest first


class Store(Protocol):
    """A write is whole or absent, and has left this process when it returns. Any call may raise `StoreUnavailable`."""

    name: str  # for messages, without a password

    def check(self) -> None:
        """Create it if it is new, and refuse one that is not ours."""

    def read(self, items: Sequence[str], user: str | None, lengths: Mapping[str, int], before: int) -> Stored:
        """In one round trip. A history is the user's latest distinct events that are strictly `before` that time.

        They are ordered by time and then by item, as `join --history` orders them.
        """

    def write(self, kind: Kind, changes: Sequence[Change]) -> None: ...

    def add_events(self, events: Sequence[Event]) -> None: ...

    def forget(self, user: str) -> None: ...

    def expire(self) -> None:
        """Forget some of the users who have been idle for too long, unless the store does so by itself."""


def check_layout(name: str, found: int) -> None:
    if found != LAYOUT:
        raise ConfigError(f"The store {name} has layout {found}, and this slaterank reads {LAYOUT}. Upgrade slaterank.")
