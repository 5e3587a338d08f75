"""Temporary folders that do not outlive a killed process for long."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "slaterank-scratch-"
_OWNED = ".owned"  # made once the folder is locked, so that nobody clears one that is just being made


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Its process holds a lock on it. Any of ours that nobody holds was left by a killed run, and is removed."""
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(other):
            if (other / _OWNED).exists():
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, ExitStack() as stack:
        with suppress(OSError):  # some network file systems have no locks. Such a folder is never cleared
            stack.enter_context(_locked(Path(name), wait=True))
            (Path(name) / _OWNED).touch()
        (inner := Path(name) / "files").mkdir()
        yield inner


@contextmanager
def _locked(folder: Path, wait: bool = False) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
