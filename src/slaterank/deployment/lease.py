"""Keeping two runs on one deployment apart: by a lock on a disk, and by a lease that expires in object storage."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from slaterank.errors import ConfigError
from slaterank.io.atomic import locked_folder
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place

log = logging.getLogger(__name__)

LEASE_SECONDS = 30  # without a renewal, after which its holder counts as dead
_RENEWALS = 10  # in that time


@contextmanager
def only_run(place: Place) -> Iterator[Callable[[], bool]]:
    """Gives what tells whether this run still has the deployment to itself. One that has paused may not."""
    busy = ConfigError(f"Another `daily` or `deploy` is at work on {place}. Run this again when it has ended.")
    with ExitStack() as stack:
        if isinstance(place, ObjectPath):
            yield stack.enter_context(_leased(place / ".lease.json", busy))
            return
        try:
            stack.enter_context(locked_folder(place))
        except ConfigError:
            raise busy from None
        yield lambda: True


@contextmanager
def _leased(file: ObjectPath, busy: Exception) -> Iterator[Callable[[], bool]]:
    holder = uuid.uuid4().hex.encode()
    if not file.write_if(b"%s 0" % holder, _dead_lease(file, busy)):
        raise busy
    stop = threading.Event()

    def keep_renewing() -> None:
        count = 0
        while not stop.wait(LEASE_SECONDS / _RENEWALS):
            count += 1
            with suppress(OSError):
                text, revision = file.read_tagged()
                if text.startswith(holder):
                    file.write_if(b"%s %d" % (holder, count), revision)

    def is_held() -> bool:
        with suppress(FileNotFoundError):
            return file.read_tagged()[0].startswith(holder)
        return False

    renewing = threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        yield is_held
    finally:
        stop.set()
        renewing.join()
        with suppress(OSError):
            if is_held():
                file.unlink()


def _dead_lease(file: ObjectPath, busy: Exception) -> object:
    """The revision of a lease that nobody renews, or None if there is none. Watching it needs no common clock."""
    try:
        _, revision = file.read_tagged()
        log.info(f"{file} is held. If it is not renewed within {LEASE_SECONDS} seconds, this run takes it over.")
        for _ in range(_RENEWALS):
            time.sleep(LEASE_SECONDS / _RENEWALS)
            if file.read_tagged()[1] != revision:
                raise busy
    except FileNotFoundError:
        return None
    return revision
