"""Writes that are whole or absent, and the locks that keep two writers apart."""

import errno
import fcntl
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from slaterank.errors import ConfigError
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place

LOCK = ".slaterank-lock"
_CONDITIONAL_WRITES = 20  # that are tried, before a service counts as one that never takes any
_held_folders: set[tuple[Path, int]] = set()  # with the thread that holds each, which may take it again


@contextmanager
def replacing(place: Place, durable: bool = True) -> Iterator[Path]:
    """A local path to write to. It takes the place of `place` once it is complete and, if `durable`, on the disk."""
    if isinstance(place, ObjectPath):
        with tempfile.TemporaryDirectory() as folder:
            yield (local := Path(folder) / "upload")
            place.upload(local)
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    partial = place.with_name(f".{place.name}.partial")  # one fixed name, so the next run clears a killed run's
    with _locked_file(partial):
        try:
            yield partial
            _publish(partial, place, durable)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def write_bytes(place: Place, data: bytes | memoryview, durable: bool = True) -> None:
    with replacing(place, durable) as partial:
        partial.write_bytes(data)


def update_file(place: Place, change: Callable[[bytes | None], bytes]) -> None:
    """`change` gets the file as it is now, or None, and nobody else writes in between. It may be called again."""
    if not isinstance(place, ObjectPath):
        with replacing(place) as partial:  # which holds a lock
            partial.write_bytes(change(place.read_bytes() if place.exists() else None))
        return
    for _ in range(_CONDITIONAL_WRITES):
        data, revision = place.read_tagged() if place.is_file() else (None, None)
        if place.write_if(change(data), revision):
            return
    raise ConfigError(
        f"{place} cannot be updated: the service refuses every conditional write (If-Match). A deployment needs"
        " those, so keep it in a folder, or in a service that has them."
    )


@contextmanager
def locked_folder(place: Place, wait: bool = False) -> Iterator[None]:
    """Create a folder and be its only writer. The system frees the lock if the process dies.

    The lock is on a file in it, since NFS shares a folder's own lock with no other machine. A folder that this call
    made is removed again if it stays empty. Object storage has no locks.
    """
    if isinstance(place, ObjectPath) or (holder := (place.resolve(), threading.get_ident())) in _held_folders:
        yield
        return
    folder = holder[0]
    is_new = not place.exists()
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the earlier holder has just removed the folder
            if _lock(descriptor := os.open(folder / LOCK, os.O_CREAT | os.O_WRONLY, 0o666), folder / LOCK, wait):
                break
    _held_folders.add(holder)
    try:
        yield
    finally:
        _held_folders.discard(holder)
        (folder / LOCK).unlink(missing_ok=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        os.close(descriptor)


def check_writable(place: Place, is_folder: bool = False) -> None:
    """Fail before the work starts, and not after it."""
    try:
        if isinstance(place, ObjectPath):
            probe = (place if is_folder else place.parent) / f".probe-{uuid.uuid4().hex}"
            write_bytes(probe, b"")
            probe.unlink()
            return
        if place.exists() and place.is_dir() != is_folder:
            raise OSError("It is not a folder" if is_folder else "It is a folder")
        folder = (place if is_folder else place.parent).absolute()
        existing = next(parent for parent in (folder, *folder.parents) if parent.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ConfigError(f"{place} cannot be written: {error.strerror or error}. Choose another place.") from None


@contextmanager
def _locked_file(path: Path) -> Iterator[None]:
    """A second writer of the same file waits for the first."""
    while not _lock(descriptor := os.open(path, os.O_CREAT | os.O_WRONLY, 0o666), path, wait=True):
        pass
    try:
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: Path, wait: bool) -> bool:
    """False, with the descriptor closed, if the earlier holder renamed or removed the path meanwhile."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        os.close(descriptor)
        raise ConfigError(f"Another command is writing {path.parent}. Wait for it, or choose another --out.") from None
    except OSError:  # some network file systems have no locks
        return True
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return True
    os.close(descriptor)
    return False


def _publish(partial: Path, target: Path, durable: bool) -> None:
    if durable:
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
    try:
        partial.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        shutil.copyfile(partial, target)  # the target is itself a mount point, and can only be filled
        partial.unlink()
