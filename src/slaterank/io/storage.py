"""Places where files live: local paths, and URLs of object storage."""

import shutil
from contextlib import suppress
from pathlib import Path

from slaterank.config.section import URL
from slaterank.errors import ConfigError
from slaterank.io.objects import ObjectPath

Place = Path | ObjectPath
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")


def locate(where: str | Place) -> Place:
    if not isinstance(where, str):
        return where
    if not (url := URL.match(where)):
        return Path(where)
    scheme = url[1].lower()
    rest = where[url.end() :]
    if scheme == "file":
        return Path(rest)
    if scheme not in _SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
        raise ConfigError(f"{scheme}:// is not a place that slaterank reads or writes. Use a path, or one of {known}.")
    bucket, _, key = rest.partition("/")
    return ObjectPath(f"{scheme}://{bucket}", key.strip("/"))


def size_and_time(place: Place) -> tuple[int, int]:
    """A file's bytes, and when it was last written, in nanoseconds."""
    if isinstance(place, ObjectPath):
        return place.info()
    status = place.stat()
    return status.st_size, status.st_mtime_ns


def revision_of(file: Place) -> object:
    """It changes whenever the file is written or replaced. None if it cannot be seen."""
    with suppress(OSError):
        if isinstance(file, ObjectPath):
            return file.tag()
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def remove_tree(place: Place) -> None:
    if isinstance(place, Path):
        shutil.rmtree(place, ignore_errors=True)
    else:
        place.remove_tree()
