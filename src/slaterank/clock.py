"""The one clock of the server and the daily job."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

DAY_SECONDS = 86_400
FINE_UNIX_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))  # from this size on, Unix time has so many units a second
_VARIABLE = "SLATERANK_CLOCK"
_EPOCH = date(1970, 1, 1)


def now() -> float:
    """Seconds since 1970. Tests and simulations name a file in SLATERANK_CLOCK, which then holds that number."""
    file = os.environ.get(_VARIABLE)
    return float(Path(file).read_text()) if file else time.time()


@contextmanager
def simulated(file: Path) -> Iterator[Callable[[float], object]]:
    """Gives what sets the time, for this process and those that it starts."""
    earlier = os.environ.get(_VARIABLE, "")
    os.environ[_VARIABLE] = str(file.absolute())
    try:
        yield lambda seconds: file.write_text(str(seconds))
    finally:
        os.environ[_VARIABLE] = earlier


def today() -> int:
    return int(now() // DAY_SECONDS)


def day_name(number: int) -> str:
    """Such as 2026-03-02, for a day counted from 1970."""
    return (_EPOCH + timedelta(number)).isoformat()


def day_of(seconds: float) -> str:
    return day_name(int(seconds // DAY_SECONDS))


def day_number(name: str) -> int:
    return (date.fromisoformat(name) - _EPOCH).days


def minute_name(seconds: float) -> str:
    """Such as 2026-03-02 14:05, in UTC."""
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))
