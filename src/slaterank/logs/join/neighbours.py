"""The days beside a dated source, such as served/2026-03-02. Their pages compete for the same events."""

import math
import re
from contextlib import suppress

from slaterank.clock import day_name, day_number
from slaterank.io.reading import Source, is_stored
from slaterank.io.storage import Place, locate

_DATE = re.compile(r"(?<!\d)20\d\d(-?)[01]\d\1[0-3]\d(?!\d)")
_DAYS_WITHOUT_A_WINDOW = 7


def neighbouring_days(source: Source, window: float | None) -> tuple[list[Source], list[Source]]:
    """The earlier and the later ones that exist. The date is in the name of the source, or of its folder."""
    if not is_stored(source):
        return [], []
    place = locate(source).absolute()
    dated = place if _DATE.search(place.name) else place.parent
    found = _DATE.search(dated.name)
    if not found or not dated.exists():
        return [], []

    def on_days(offsets: range) -> list[Source]:
        assert found
        days: list[Place] = []
        for offset in offsets:
            with suppress(ValueError, OSError):  # it is no date, or a role may not look beside its own prefix
                date = day_name(day_number(found[0]) + offset).replace("-", found[1])
                day = dated.with_name(dated.name.replace(found[0], date))
                other = day if dated is place else day / place.name
                days += [other] if other.exists() else []
        return days

    reach = _DAYS_WITHOUT_A_WINDOW if window is None else math.ceil(window)
    return on_days(range(-reach, 0)), on_days(range(1, reach + 1))
