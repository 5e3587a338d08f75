"""The span of a log's times, which a few pages with a wrong clock must not set."""

from collections.abc import Mapping

import numpy as np

_CORE = 0.05  # of the rows at each end, that may be strays
_LONGEST_GAP = 7  # days; or the length of the core, if that is longer


def usual_days(rows_of_day: Mapping[int, int]) -> tuple[int, int]:
    """The first and last day, leaving out those that lie far from the bulk of the rows."""
    days = np.array(sorted(rows_of_day))
    shares = np.cumsum([rows_of_day[day] for day in days]) / sum(rows_of_day.values())
    first, last = shares.searchsorted([_CORE, 1 - _CORE])
    longest_gap = max(_LONGEST_GAP, days[last] - days[first])
    while first > 0 and days[first] - days[first - 1] <= longest_gap:
        first -= 1
    while last < len(days) - 1 and days[last + 1] - days[last] <= longest_gap:
        last += 1
    return int(days[first]), int(days[last])
