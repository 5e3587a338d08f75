"""Places where files live: local paths, and `s3://` URLs through `pyarrow.fs`."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO

import pyarrow.fs as arrow_fs

from slaterank.config import S3_PREFIX


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix, with the part of `pathlib.Path`'s interface that the package uses."""

    key: str  # bucket/prefix/name

    def __str__(self) -> str:
        return S3_PREFIX + self.key

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.key.split("/"))

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> S3Path:
        return S3Path("/".join(self.parts[:-1]) or self.key)

    def with_name(self, name: str) -> S3Path:
        return self.parent / name

    def absolute(self) -> S3Path:
        return self

    resolve = absolute

    def info(self) -> arrow_fs.FileInfo:
        return s3().get_file_info(self.key)

    def exists(self) -> bool:
        return bool(self.info().type != arrow_fs.FileType.NotFound)

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_dir(self) -> bool:
        return bool(self.info().type == arrow_fs.FileType.Directory)

    def iterdir(self) -> Iterator[S3Path]:
        selector = arrow_fs.FileSelector(self.key, allow_not_found=True)
        return (S3Path(info.path) for info in s3().get_file_info(selector))

    def open(self, mode: str = "rb") -> IO[bytes]:
        """For reading only. Writes go through `io.atomic`."""
        return s3().open_input_file(self.key)

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def unlink(self, missing_ok: bool = True) -> None:
        with suppress(FileNotFoundError):
            s3().delete_file(self.key)


Place = Path | S3Path


def locate(where: str | Place) -> Place:
    if isinstance(where, str) and where.startswith(S3_PREFIX):
        return S3Path(where.removeprefix(S3_PREFIX).rstrip("/"))
    return Path(where) if isinstance(where, str) else where


def s3() -> arrow_fs.S3FileSystem:
    """The file system that the usual AWS variables describe."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return _connect(endpoint, region, os.getpid())


@cache
def _connect(endpoint: str | None, region: str | None, _process: int) -> arrow_fs.S3FileSystem:
    return arrow_fs.S3FileSystem(endpoint_override=endpoint, region=region)


def size_and_time(place: Place) -> tuple[int, int]:
    """A file's bytes, and when it was last written, in nanoseconds."""
    if isinstance(place, S3Path):
        info = place.info()
        return info.size or 0, info.mtime_ns or 0
    status = place.stat()
    return status.st_size, status.st_mtime_ns


def remove_tree(place: Place) -> None:
    if isinstance(place, Path):
        shutil.rmtree(place, ignore_errors=True)
    elif place.is_dir():
        s3().delete_dir(place.key)
