"""Holding back the pages that could still get an event. The latest time in any input says which those are."""

import logging

import numpy as np

from slaterank.io.database import Database
from slaterank.logs.join.attribution import TOLERANCE

log = logging.getLogger(__name__)

_STRAY_SHARE = 0.02  # of all the times, that may have a wrong clock
_MOST_STRAYS = 10_000
_STRAY_DAYS = 7  # after all the others
_FEW_TIMES = 20  # among fewer, long gaps are usual
_STRAY_DAYS_AMONG_FEW = 90


def hold_back_open_pages(database: Database, labels: int, window: float) -> int:
    start = _latest_time(database, labels, window) - window + TOLERANCE
    database.run("CREATE TABLE open AS SELECT DISTINCT page FROM shown WHERE time > $start", start=start)
    for table in ("shown", "pages"):
        database.run(f"DELETE FROM {table} WHERE page IN (FROM open)")
    return int(database.value("SELECT count(*) FROM open"))


def _latest_time(database: Database, labels: int, window: float) -> float:
    """Leaving out a few that lie far beyond the rest, since one wrong clock would close every window."""
    tables = ["pages", "other_pages", *(f"events_{at}" for at in range(labels))]
    times = " UNION ALL ".join(f"SELECT time FROM {table} WHERE time IS NOT NULL" for table in tables)
    count = database.value(f"SELECT count(*) FROM ({times})")
    allowed = int(np.clip(count * _STRAY_SHARE, 3 if count >= _FEW_TIMES else 1, _MOST_STRAYS))
    latest = np.ravel(database.rows(f"FROM ({times}) ORDER BY time DESC LIMIT {allowed + 1}"))
    gaps = latest[:-1] - latest[1:]
    is_far = gaps > max(2 * window, _STRAY_DAYS if count >= _FEW_TIMES else _STRAY_DAYS_AMONG_FEW)
    if is_far.any():
        strays = int(np.flatnonzero(is_far)[-1]) + 1
        subject = "one event or page is" if strays == 1 else f"{strays:,} events or pages are"
        log.warning(
            f"In time, {subject} {gaps[strays - 1]:,.1f} days later than all else. That seems to be a wrong clock,"
            " so it closes no window."
        )
        return float(latest[strays])
    last_page = database.value("SELECT max(time) FROM pages WHERE time < $latest", latest=latest[0])
    if len(gaps) and gaps[0] > 2 * window and last_page is not None and latest[1] - last_page < window:
        log.warning(
            f"In time, one event or page is {gaps[0]:,.1f} days later than all else, and it alone closes the last"
            " pages' windows. If its time is wrong, remove it and join again."
        )
    return float(latest[0])
