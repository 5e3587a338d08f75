"""The one clock of the server and the daily job."""

import os
import time
from datetime import date, timedelta
from pathlib import Path

DAY_SECONDS = 86_400
_EPOCH = date(1970, 1, 1)


def now() -> float:
    """Seconds since 1970. Tests and simulations name a file in SLATERANK_CLOCK, which then holds that number."""
    file = os.environ.get("SLATERANK_CLOCK")
    return float(Path(file).read_text()) if file else time.time()


def today() -> int:
    return int(now() // DAY_SECONDS)


def day_name(number: int) -> str:
    """Such as 2026-03-02, for a day counted from 1970."""
    return (_EPOCH + timedelta(number)).isoformat()


def day_number(name: str) -> int:
    return (date.fromisoformat(name) - _EPOCH).days
