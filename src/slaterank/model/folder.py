"""A model folder on disk or in object storage: checked when read, and replaced whole when written.

On disk, new files go to a hidden folder inside the model's own. Writing the manifest there commits them, and they are
then moved into place one by one. A reader that finds that manifest takes each file from wherever it is. So the folder
itself is never renamed: it may be a mount point, and the user's own files in it are never touched.

Object storage has no rename. There each version gets a prefix of its own, and the manifest is written last.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from slaterank.errors import ModelError
from slaterank.io.arrays import Buffer
from slaterank.io.atomic import check_writable, locked_folder, write_bytes
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place, remove_tree, size_and_time

FORMAT = 5
MANIFEST = "slaterank.json"
CONFIG = "config.yaml"
STAGING = ".slaterank-new"
OWN_PREFIX = ".slaterank-"  # of our own hidden entries, which leave a folder as good as empty
Files = Mapping[str, Buffer]
ReadFile = Callable[[Place, str], Buffer]  # from the file and its expected checksum


class Manifest(BaseModel):
    format: int
    files: dict[str, str] = {}  # name: SHA-256. The config has none, since its `rank` section may be edited
    rank: dict[str, Any] | None = None  # its keys and `gate` as training gave them, so that edits can be told
    prefix: str | None = None  # in object storage, where the files are
    earlier_prefix: str | None = None  # kept until the next write, for readers that are half way


def read_folder(place: Place, read_file: ReadFile | None = None) -> tuple[Manifest, Files]:
    while True:
        before = signature(place)
        try:
            return _read(place, read_file or read_checked)
        except ModelError:
            if signature(place) == before:  # else it was replaced while we read
                raise


def version_of(files: Files, checksums: dict[str, str] | None = None) -> str:
    described = json.dumps(_checksums(files) if checksums is None else checksums).encode()
    return hashlib.sha256(described + bytes(files[CONFIG])).hexdigest()[:12]


def _checksums(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items()) if name != CONFIG}


def read_checked(file: Place, checksum: str) -> bytes:
    data = file.read_bytes()
    check_digest(file, hashlib.sha256(data).hexdigest(), checksum)
    return data


def check_digest(file: Place, found: str, expected: str) -> None:
    if found != expected:
        raise OSError(0, "it is not as it was written", file.name)


def signature(place: Place) -> tuple[object, ...]:
    """Changes whenever the model is written, or a link to it is moved."""
    with suppress(OSError, ModelError):
        if isinstance(place, ObjectPath):
            manifest = read_manifest(place)
            return manifest, size_and_time(_files_folder(place, manifest) / CONFIG)
        files = [*place.iterdir(), place / STAGING / MANIFEST]
        stats = [file.stat() for file in sorted(files) if file.is_file() and not file.name.startswith(".")]
        return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats)
    return ()


def is_model(place: Place) -> bool:
    try:
        return bool(read_manifest(place).files)
    except ModelError:
        return False


def check_target(place: Place) -> None:
    """Refuse a place that holds something else, or that cannot be written."""
    ignored = (OWN_PREFIX, f".{OWN_PREFIX}", "lost+found", *(["version-"] if isinstance(place, ObjectPath) else []))
    is_empty = place.is_dir() and all(entry.name.startswith(ignored) for entry in place.iterdir())
    if place.exists() and not is_empty and not is_model(place):
        raise ModelError(f"{place} exists and is not a slaterank model, so it is left alone. Choose another place.")
    check_writable(place, is_folder=True)


def write_folder(place: Place, files: Files, rank: dict[str, Any] | None = None, is_repair: bool = False) -> Manifest:
    """A second writer waits for the first. A repair also writes where the manifest is damaged."""
    manifest = Manifest(format=FORMAT, files=_checksums(files), rank=rank)
    try:
        if not is_repair:
            check_target(place)
        if isinstance(place, ObjectPath):
            _write_objects(place, files, manifest)
            return manifest
        with locked_folder(place, wait=True):
            _move_into_place(place)  # what a killed writer left
            _stage(place / STAGING, files, manifest)
            _move_into_place(place)
    except OSError as error:
        raise ModelError(f"{place} could not be written: {error.strerror or error}. What was there is whole.") from None
    return manifest


def read_manifest(place: Place) -> Manifest:
    """That of the newest committed model."""
    folders = [place] if isinstance(place, ObjectPath) else [place / STAGING, place]
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError):
            try:
                return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
            except ValidationError:
                raise ModelError(f"{place} is damaged: {MANIFEST} cannot be read. Restore it from a copy.") from None
    raise ModelError(f"{place} is not a model folder: it has no {MANIFEST}. `slaterank train` writes one.")


def locate_file(place: Place, manifest: Manifest, name: str) -> Place:
    name = Path(name).name
    if isinstance(place, Path) and (place / STAGING / MANIFEST).exists() and (place / STAGING / name).exists():
        return place / STAGING / name
    return _files_folder(place, manifest) / name


def _files_folder(place: Place, manifest: Manifest) -> Place:
    return place / Path(manifest.prefix).name if manifest.prefix else place


def _read(place: Place, read_file: ReadFile) -> tuple[Manifest, Files]:
    manifest = read_manifest(place)
    if manifest.format > FORMAT:
        raise ModelError(
            f"{place} has format version {manifest.format}, which is newer than this slaterank reads ({FORMAT})."
            " Upgrade slaterank."
        )
    try:
        files = {name: read_file(locate_file(place, manifest, name), digest) for name, digest in manifest.files.items()}
        files[CONFIG] = locate_file(place, manifest, CONFIG).read_bytes()
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else error
        raise ModelError(f"{place} is damaged: {problem}. Restore it from a copy.") from None
    if read_manifest(place) != manifest:
        raise ModelError(f"{place} was replaced while it was read. Try again.")
    return manifest, files


def _stage(staging: Path, files: Files, manifest: Manifest) -> None:
    staging.mkdir()
    try:
        for name, data in {**files, f"{MANIFEST}.partial": manifest.model_dump_json(indent=1).encode()}.items():
            with (staging / name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    (staging / f"{MANIFEST}.partial").replace(staging / MANIFEST)


def _move_into_place(folder: Path) -> None:
    """Finish a committed write, or clear away one that was never committed. It can be repeated after any crash."""
    staging = folder / STAGING
    if (staging / MANIFEST).exists():
        new_names = read_manifest(folder).files
        with suppress(OSError, ValidationError):
            for name in Manifest.model_validate_json((folder / MANIFEST).read_bytes()).files.keys() - new_names:
                (folder / Path(name).name).unlink(missing_ok=True)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST):
            file.replace(folder / file.name)
    shutil.rmtree(staging, ignore_errors=True)


def _write_objects(place: ObjectPath, files: Files, manifest: Manifest) -> None:
    prefix = f"version-{uuid.uuid4().hex[:12]}"
    try:
        for name, data in files.items():
            write_bytes(place / prefix / name, bytes(data))
    except BaseException:
        with suppress(OSError):
            remove_tree(place / prefix)
        raise
    old = read_manifest(place) if is_model(place) else Manifest(format=FORMAT)
    manifest.prefix = prefix
    manifest.earlier_prefix = old.prefix
    write_bytes(place / MANIFEST, manifest.model_dump_json(indent=1).encode())
    if old.earlier_prefix:
        remove_tree(place / Path(old.earlier_prefix).name)
