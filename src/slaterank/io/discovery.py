"""Which files a source stands for: a file, a folder, a glob or a Delta table.

`pyarrow.dataset` is not used here. It takes no globs and no mix of formats, and reads a Delta table's deleted files.
"""

import logging
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import unquote

from slaterank.errors import DataError
from slaterank.io.storage import Place, S3Path, locate

log = logging.getLogger(__name__)

Format = Literal["parquet", "csv", "json"]
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_NAMES_A_PART = re.compile(r"(part|data)[-_.]?\d|\d+(_|$)|.*\.(orc|avro|arrow|feather|snappy|lz4|xz|zip)$", re.I)


def list_files(source: str | Place, any_text: bool = False) -> list[Place]:
    """Data files in name order. Hidden files and folders, such as `_temporary`, are left out."""
    place = locate(source)
    if place.is_file():
        return [place]
    matches = [place] if place.is_dir() else list(_matches(place))
    in_folders = (file for match in matches if match.is_dir() for file in _walk(match, ()))
    found = {
        *(match for match in matches if match.is_file()),
        *(file for file in in_folders if any_text or _is_data(file)),
    }
    files = sorted(_live(found), key=str)
    if not files:
        raise DataError(f"{source}: no Parquet, CSV, TSV or JSON Lines file is there. Check the path.")
    return files


def format_of(file: Place) -> Format | None:
    """By the name's ending. Warehouses often leave it off Parquet parts, so the others are known by their content."""
    name = PurePosixPath(file.name.lower())
    if name.suffix in _FORMATS:
        return _FORMATS[name.suffix]
    with file.open("rb") as opened:
        if opened.read(4) == b"PAR1":
            return "parquet"
    return _FORMATS.get(name.with_suffix("").suffix) if name.suffix in COMPRESSIONS else None


def partition_values(file: Place) -> dict[str, str | None]:
    """The columns that folder names such as `day=2026-01-31` give."""
    pairs = (part.split("=", 1) for part in file.parts[:-1] if "=" in part)
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _is_data(file: Place) -> bool:
    """A part in an unknown format counts, so that it is refused when it is read, and never skipped."""
    return bool(format_of(file) or _NAMES_A_PART.match(file.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _walk(folder: Place, above: tuple[Place, ...]) -> Iterator[Place]:
    """Links are followed, except one that leads back to a folder above it."""
    real = folder.resolve()
    if real in above:
        return
    for entry in folder.iterdir():
        if _is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry, (*above, real))
        elif entry.is_file():
            yield entry
        elif not entry.exists():
            log.warning(f"{entry} is a link that leads nowhere, and is skipped.")


def _matches(pattern: Place) -> Iterator[Place]:
    """The longest folder that exists is taken literally, and the rest is the glob."""
    base = pattern.absolute()
    steps = list[str]()
    while not base.is_dir() and base.parent != base:
        steps.insert(0, base.name)
        base = base.parent
    return _expand(base, steps, ())


def _expand(place: Place, steps: list[str], above: tuple[Place, ...]) -> Iterator[Place]:
    if not steps:
        yield place
        return
    if not place.is_dir() or (steps[0] == "**" and place.resolve() in above):
        return
    step = steps[0]
    rest = steps[1:]
    entries = [entry for entry in place.iterdir() if entry.name == step or not _is_hidden(entry.name)]
    if step == "**":
        yield from _expand(place, rest, ())
        for entry in entries:
            yield from _expand(entry, steps, (*above, place.resolve()))
        return
    for entry in entries:
        if entry.name == step or fnmatchcase(entry.name, step):
            yield from _expand(entry, rest, ())


def _live(files: set[Place]) -> set[Place]:
    """A table format keeps deleted files beside live ones. Delta's log tells them apart; the others are refused."""
    folders: set[Place] = set()
    for file in files:
        folder = file.absolute().parent
        while folder not in folders:
            folders.add(folder)
            folder = folder.parent
    for folder in folders:
        _refuse_other_table_formats(folder)
        if (folder / "_delta_log").is_dir():
            live = _delta_files(folder)
            prefix = f"{folder}/"
            files = {f for f in files if not str(f.absolute()).startswith(prefix) or f.resolve() in live}
    return files


def _refuse_other_table_formats(folder: Place) -> None:
    metadata = folder / "metadata"
    is_iceberg = metadata.is_dir() and any(".metadata.json" in entry.name for entry in metadata.iterdir())
    if is_iceberg or (folder / ".hoodie").is_dir():
        raise DataError(
            f"{folder} is {'an Iceberg' if is_iceberg else 'a Hudi'} table. Its folder holds deleted rows too, so"
            " reading the files would be wrong. Export the table to plain Parquet, or to Delta."
        )


def _delta_files(table: Place) -> set[Place]:
    try:
        import deltalake
    except ImportError:
        raise DataError(f"{table} is a Delta table, which needs the `delta` extra: pip install deltalake") from None
    try:
        delta = deltalake.DeltaTable(
            str(table), storage_options={"allow_http": "true"} if isinstance(table, S3Path) else None
        )
        uris = delta.file_uris()
        settings = delta.metadata().configuration
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise DataError(f"{table} cannot be read as a Delta table: {error}") from None
    renamed = settings.get("delta.columnMapping.mode", "none") != "none"
    if renamed or ("deletionVectors" in (delta.protocol().reader_features or []) and _has_deleted_rows(delta)):
        raise DataError(f"{table} uses Delta's deletion vectors or column mapping. Export it to plain Parquet.")
    places = [locate(uri.removeprefix("file://")) for uri in uris]
    return {found.resolve() for place in places for found in (place, _unquoted(place))}


def _has_deleted_rows(delta: Any) -> bool:
    return any(batch.num_rows for batch in delta.deletion_vectors())


def _unquoted(place: Place) -> Place:
    return Path(unquote(str(place))) if isinstance(place, Path) else S3Path(unquote(place.key))


def part_name(run: str, number: int | None) -> str:
    """Of a served log's small part, or with None of the one that replaces all of that run's."""
    return f"{run}.parquet" if number is None else f"{run}.part-{number:03}.parquet"
