"""A model folder: checked when read, and swapped in whole when written. docs/architecture.md gives the format."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from slaterank.errors import ModelError

FORMAT = 1
MANIFEST, CONFIG = "slaterank.json", "config.yaml"
Files = Mapping[str, bytes]


class Manifest(BaseModel):
    format: int
    files: dict[str, str] = {}  # name: SHA-256. The config has none, since its `rank` section may be edited.


def checksums(files: Files) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in sorted(files.items()) if name != CONFIG}


def version_of(manifest: Manifest, config: bytes) -> str:
    return hashlib.sha256(json.dumps(manifest.files).encode() + config).hexdigest()[:12]


def read_folder(path: Path) -> tuple[Files, str]:
    """The files, and a version that names their content."""
    while True:
        before = signature(path)
        try:
            return _read(path if path.exists() else _sibling(path, "old"), path)
        except ModelError:
            if signature(path) == before:  # else it was swapped while we read
                raise


def signature(path: Path) -> tuple[object, ...]:
    """Changes whenever this file, or a file in this folder, is written."""
    try:
        stats = [file.stat() for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()]
    except OSError:
        return ()
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats)


def check_target(path: Path) -> None:
    if path.exists() and not (path.is_dir() and (is_model(path) or not any(path.iterdir()))):
        raise ModelError(f"{path} exists and is not a slaterank model, so it is left alone. Choose another place.")


def is_model(path: Path) -> bool:
    try:
        return CONFIG not in _manifest(path, path).files and (path / CONFIG).exists()
    except ModelError:
        return False


def write_folder(path: Path, files: Files) -> None:
    """Files that the user keeps in an existing model folder stay there."""
    check_target(path)
    path = path.resolve()
    new, old = _sibling(path, "new"), _sibling(path, "old")
    manifest = Manifest(format=FORMAT, files=checksums(files)).model_dump_json(indent=1).encode()
    try:
        shutil.rmtree(new, ignore_errors=True)
        if is_model(path):
            ours = {*_manifest(path, path).files, CONFIG, MANIFEST}
            shutil.copytree(path, new, symlinks=True, ignore=lambda at, _: ours if Path(at) == path else ())
        new.mkdir(parents=True, exist_ok=True)
        for name, data in {**files, MANIFEST: manifest}.items():
            with (new / name).open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)  # until the next line is done, readers fall back on this name
        new.rename(path)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        shutil.rmtree(new, ignore_errors=True)
        raise ModelError(f"{path} could not be written: {error.strerror or error}. What was there is whole.") from None


def _sibling(path: Path, state: str) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.slaterank-{state}")


def _manifest(folder: Path, named: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except OSError:
        raise ModelError(
            f"{named} is not a model folder: it has no {MANIFEST}. `slaterank train` writes one."
        ) from None
    except ValidationError:
        raise ModelError(f"{named} is damaged: {MANIFEST} cannot be read. Restore it from a copy.") from None


def _read(folder: Path, named: Path) -> tuple[Files, str]:
    manifest = _manifest(folder, named)
    if manifest.format > FORMAT:
        raise ModelError(
            f"{named} has format version {manifest.format}, which is newer than this slaterank reads ({FORMAT})."
            " Upgrade slaterank."
        )
    try:
        files = {name: (folder / Path(name).name).read_bytes() for name in (*manifest.files, CONFIG)}
    except OSError as error:
        raise ModelError(f"{named} is damaged: {error.filename}: {error.strerror}. Restore it from a copy.") from None
    for name, checksum in checksums(files).items():
        if checksum != manifest.files[name]:
            raise ModelError(f"{named} is damaged: {name} is not as it was written. Restore it from a copy.")
    return files, version_of(manifest, files[CONFIG])
