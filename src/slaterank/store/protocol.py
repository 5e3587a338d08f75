"""What a store provides. Ids are text, as `to_id` spells them, and times are milliseconds since 1970."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from slaterank.errors import ConfigError

LAYOUT = 2  # the version of the tables and keys. In the first, changes of items had no numbers
BATCH_BYTES = 128 << 10  # of item fields in one step, during which Redis answers nobody else
BATCH_ROWS = 250

Kind = Literal["items", "users"]
Change = tuple[str, dict[str, Any]]  # an id, and the fields to set. None clears one


class Event(NamedTuple):
    label: str
    user: str
    item: str
    time: int


class Mark(NamedTuple):
    """How far a store's items have come."""

    epoch: str  # it changes when the store is emptied or replaced
    number: int  # of the latest change. It follows the clock, so a replica that takes over repeats no number
    filled: int  # the number at which a push of items last ended, or 0


class Stored(NamedTuple):
    mark: Mark
    user: bytes | None  # the fields, as a JSON object
    histories: dict[str, list[str]]  # per label: item ids, oldest first


class ChangedItem(NamedTuple):
    id: str
    number: int
    fields: bytes  # all of them, as a JSON object


class Store(Protocol):
    """A write has left this process when it returns. Any call may raise `StoreUnavailable`."""

    name: str  # for messages, without a password
    can_be_replaced: bool  # whole and at once, as a file can by a rename

    def check(self) -> None:
        """Create it if it is new, bring an earlier layout up to date, and refuse one that is not ours."""

    def cautions(self) -> list[str]:
        """What a server's operator should know of how it is set up."""

    def read(self, user: str | None, lengths: Mapping[str, int], before: int) -> Stored:
        """In one round trip. A history is the user's latest distinct events that are strictly `before` that time.

        They are ordered by time and then by item, as `join --history` orders them.
        """

    def items(self, ids: Sequence[str]) -> list[bytes | None]: ...

    def changes(self, after: int) -> tuple[Mark, list[ChangedItem]]:
        """The next batch of the items that have changed since that number, in order."""

    def last_surviving(self, number: int) -> int | None:
        """If the store has lost that change, as by a restart from a snapshot: the number of the last before it."""

    def write(self, kind: Kind, changes: Sequence[Change]) -> None: ...

    def mark_filled(self) -> None: ...

    def add_events(self, events: Sequence[Event]) -> None: ...

    def forget(self, user: str) -> None: ...

    def expire(self) -> None:
        """Forget some of the users who have been idle for too long, unless the store does so by itself."""


def check_layout(name: str, found: int) -> None:
    if found > LAYOUT:
        raise ConfigError(f"The store {name} has layout {found}, and this slaterank reads {LAYOUT}. Upgrade slaterank.")
