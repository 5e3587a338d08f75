"""The times in requests, read as a log's are."""

from typing import Any

import polars as pl

from slaterank.clock import DAY_SECONDS
from slaterank.io.cast import BadRow, time_column
from slaterank.io.notation import Notation

_LAST_DAY = 2_900_000  # about the year 9900


def milliseconds(given: list[Any], notation: Notation) -> list[int | None]:
    """Since 1970. None where there is no time, or none that can be read."""
    if not any(given):
        return [None] * len(given)
    column = time_column("time")
    try:
        texts = pl.Series([str(moment) if moment else None for moment in given], dtype=pl.String)
        days = column.cast(texts, column, notation)
    except BadRow:
        if len(given) == 1:
            return [None]
        half = len(given) // 2
        return milliseconds(given[:half], notation) + milliseconds(given[half:], notation)
    return [round(1000 * day * DAY_SECONDS) if day and abs(day) < _LAST_DAY else None for day in days]
