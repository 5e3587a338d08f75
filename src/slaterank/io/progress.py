"""Progress of long stages: a bar on a terminal, and else a log line now and then."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track as rich_track

log = logging.getLogger(__name__)

T = TypeVar("T")
_LINE_SECONDS = 30


def track(steps: Iterable[T], title: str, total: int, visible: bool = True) -> Iterator[T]:
    if not visible or not log.isEnabledFor(logging.INFO):
        yield from steps
    elif (console := Console(stderr=True)).is_terminal:
        yield from rich_track(steps, title, total, console=console, transient=True)
    else:
        last_line = time.monotonic()
        for done, step in enumerate(steps):
            if time.monotonic() - last_line > _LINE_SECONDS:
                log.info(f"{title}: {done:,} of {total:,}")
                last_line = time.monotonic()
            yield step
