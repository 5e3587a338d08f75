"""An id that a shop gives all its guests, such as 0. It can be a real id too, so only its traffic tells."""

import logging

from slaterank.errors import shown
from slaterank.io.database import Database

log = logging.getLogger(__name__)

_PLACEHOLDERS = ("0", "-1")
_FEWEST_USERS = 3
# The least share of the rows, number of rows, and multiple of the next user's rows.
_OF_A_PLACEHOLDER = (0.05, 5, 2)
_OF_ANY_ID = (1 / 3, 10, 3)


def shared_guest_id(database: Database, users: str, origin: str) -> str | None:
    """`users` selects a column `user`, with a row per page or event."""
    busiest = database.rows(
        f"""SELECT user, count(*), sum(count(*)) OVER () FROM ({users}) WHERE user IS NOT NULL
            GROUP BY user ORDER BY 2 DESC LIMIT {_FEWEST_USERS}"""
    )
    if len(busiest) < _FEWEST_USERS:
        return None
    user, rows, total = busiest[0]
    share, fewest, multiple = _OF_A_PLACEHOLDER if user in _PLACEHOLDERS else _OF_ANY_ID
    if rows < max(share * total, fewest, multiple * busiest[1][1]):
        return None
    log.warning(f"{origin}: the user {shown(user)} has {rows / total:.0%} of the traffic, and so counts as a guest.")
    return str(user)
