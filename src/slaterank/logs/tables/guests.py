"""An id that a shop gives all its guests, such as 0. It can be a real id too, so only its traffic tells."""

import logging
from collections import Counter
from collections.abc import Sequence

from slaterank.errors import shown
from slaterank.io.database import Database

log = logging.getLogger(__name__)

_PLACEHOLDERS = ("0", "-1")
_FEWEST_USERS = 3
# The least share of the rows, number of rows, and multiple of the next user's rows.
_OF_A_PLACEHOLDER = (0.05, 5, 2)
_OF_ANY_ID = (1 / 3, 10, 3)
_COUNTED_REQUESTS = 200


def shared_guest_id(database: Database, users: str, origin: str) -> str | None:
    """`users` selects a column `user`, with a row per page or event."""
    busiest = database.rows(
        f"""SELECT user, count(*), sum(count(*)) OVER () FROM ({users}) WHERE user IS NOT NULL
            GROUP BY user ORDER BY 2 DESC LIMIT {_FEWEST_USERS}"""
    )
    return _guest_among([(user, rows) for user, rows, _ in busiest], busiest[0][2], origin) if busiest else None


class RequestGuests:
    """The same test, on a server's requests as they come. It doubts only placeholders, since a crawler can be busy."""

    def __init__(self) -> None:
        self._guest: str | None = None
        self._users: list[str] = []

    def known_user(self, user: str | None) -> str | None:
        if user is not None and self._guest is None:
            self._count(user)
        return None if user == self._guest else user

    def _count(self, user: str) -> None:
        self._users.append(user)
        if len(self._users) == _COUNTED_REQUESTS:
            busiest = Counter(self._users).most_common(_FEWEST_USERS)
            if busiest[0][0] in _PLACEHOLDERS:
                self._guest = _guest_among(busiest, _COUNTED_REQUESTS, "POST /rank")
            self._users.clear()


def _guest_among(busiest: Sequence[tuple[str, int]], total: int, origin: str) -> str | None:
    """`busiest` has the users with the most rows, and those counts, in falling order."""
    if len(busiest) < _FEWEST_USERS:
        return None
    user, rows = busiest[0]
    share, fewest, multiple = _OF_A_PLACEHOLDER if user in _PLACEHOLDERS else _OF_ANY_ID
    if rows < max(share * total, fewest, multiple * busiest[1][1]):
        return None
    log.warning(f"{origin}: the user {shown(user)} has {rows / total:.0%} of the traffic, and so counts as a guest.")
    return str(user)
