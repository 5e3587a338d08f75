"""Which files a source stands for: a file, a folder, a glob or a Delta table.

`pyarrow.dataset` is not used here. It takes no globs and no mix of formats, and reads a Delta table's deleted files.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Literal
from urllib.parse import unquote

from slaterank.errors import DataError, NoFiles
from slaterank.io import table_logs
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place, locate
from slaterank.io.table_logs import LiveFile, Partitions

log = logging.getLogger(__name__)

Format = Literal["parquet", "csv", "json"]
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_NAMES_A_PART = re.compile(r"(part|data)[-_.]?\d|\d+(_|$)|.*\.(orc|avro|arrow|feather|snappy|lz4|xz|zip)$", re.I)
SERVER_PART = re.compile(r"\d{6}-[0-9a-f]{12}(\.part-\d{3})?\.parquet")  # by its run's time and a random name
SMALL_PART = re.compile(r"(.+)\.part-\d{3}\.parquet")  # of a served log, until it is merged


def list_files(source: str | Place, any_text: bool = False) -> list[Place]:
    return [file.place for file in find_files(source, any_text)]


def find_files(source: str | Place, any_text: bool = False) -> list[LiveFile]:
    """Data files in name order. Hidden files and folders, such as `_temporary`, are left out."""
    place = locate(source)
    if place.is_file():
        return [LiveFile(place, _partition_values(place))]
    found = _Found()
    for match in [place] if place.is_dir() else _matches(place):
        if match.is_dir():
            found.walk(match.listed() if isinstance(match, ObjectPath) else match, any_text, ())
        elif match.is_file():
            found.add(match)
    files = sorted(found.live(place), key=lambda file: str(file.place))
    if not files:
        raise NoFiles(f"{source}: no Parquet, CSV, TSV or JSON Lines file is there. Check the path.")
    return files


def names_within(files: Sequence[LiveFile]) -> list[str]:
    """A name of its own for each: with its partitions and, only where those do not suffice, its path in the source."""
    partitions = [[f"{name}={value}" for name, value in file.partitions.items()] for file in files]
    short = ["/".join([*of_file, file.place.name]) for of_file, file in zip(partitions, files, strict=True)]
    uses = Counter(short)
    folders = zip(*(file.place.absolute().parts[:-1] for file in files), strict=False)
    shared_parts = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, folders))
    paths = ["/".join(file.place.absolute().parts[shared_parts:]) for file in files]
    return [name if uses[name] == 1 else path for name, path in zip(short, paths, strict=True)]


def format_of(file: Place) -> Format | None:
    """By the name's ending. Warehouses often leave it off Parquet parts, so the others are known by their content."""
    name = PurePosixPath(file.name.lower())
    if name.suffix in _FORMATS:
        return _FORMATS[name.suffix]
    with file.open("rb") as opened:
        if opened.read(4) == b"PAR1":
            return "parquet"
    return _FORMATS.get(name.with_suffix("").suffix) if name.suffix in COMPRESSIONS else None


def _partition_values(file: Place) -> Partitions:
    """The columns that folder names such as `day=2026-01-31` give."""
    pairs = (part.split("=", 1) for part in file.parts[:-1] if "=" in part)
    return {unquote(name): None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def _is_data(file: Place) -> bool:
    """A part in an unknown format counts, so that it is refused when it is read, and never skipped."""
    return bool(format_of(file) or _NAMES_A_PART.match(file.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


class _Found:
    """The files under a source, and the folders that they are in."""

    def __init__(self) -> None:
        self._files: dict[str, Place] = {}  # by `_whole_path`
        self._folders: dict[str, Place] = {}
        self._walked: set[str] = set()

    def add(self, file: Place) -> None:
        self._files[_whole_path(file)] = file
        self._add_folder(file.absolute().parent)

    def walk(self, folder: Place, any_text: bool, above: tuple[Place, ...]) -> None:
        """Links are followed, except one that leads back to a folder above it."""
        real = folder.resolve()
        if real in above:
            return
        self._add_folder(folder.absolute())
        self._walked.add(_whole_path(folder.absolute()))
        for entry in folder.iterdir():
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                self.walk(entry, any_text, (*above, real))
            elif entry.is_file():
                if any_text or _is_data(entry):
                    self.add(entry)
            elif isinstance(entry, Path) and entry.is_symlink():
                log.warning(f"{entry} is a link that leads nowhere, and is skipped.")

    def live(self, source: Place) -> list[LiveFile]:
        """Less the files that were deleted, replaced or never committed."""
        files = {path: LiveFile(file, _partition_values(file)) for path, file in self._files.items()}
        for path, file in self._files.items():
            if (part := SMALL_PART.fullmatch(file.name)) and _whole_path(file.with_name(part_name(part[1]))) in files:
                del files[path]
        of_jobs = {_whole_path(file.absolute().parent) for file in self._files.values() if "-tid-" in file.name}
        for path, folder in self._folders.items():
            if path not in self._walked and not _can_list(folder):
                continue
            table_logs.refuse_other_table_formats(folder)
            if (folder / "_delta_log").is_dir():
                files = _outside(path, files) | self._of_delta_table(folder, source)
            elif (folder / "_spark_metadata").is_dir():
                committed = table_logs.streamed_names(folder / "_spark_metadata")
                files = _outside(path, files) | {at: file for at, file in files.items() if file.place.name in committed}
            elif path in of_jobs:
                for name in table_logs.uncommitted_names(folder):
                    files.pop(f"{path}/{name}", None)
        return list(files.values())

    def _add_folder(self, folder: Place) -> None:
        while (path := _whole_path(folder)) not in self._folders:
            self._folders[path] = folder
            folder = folder.parent

    def _of_delta_table(self, table: Place, source: Place) -> dict[str, LiveFile]:
        """Its live files that the source covers. A glob covers those that it found."""
        is_whole = f"{_whole_path(table)}/".startswith(f"{_whole_path(source)}/")
        files = {}
        for place, partitions in table_logs.delta_files(table):
            path = _whole_path(place)
            is_covered = is_whole or path.startswith(f"{_whole_path(source)}/")
            is_beside = _whole_path(place.absolute().parent) in self._folders
            if path in self._files or (is_covered and place.is_file()):
                found = self._files.get(path, place)
                files[path] = LiveFile(found, _partition_values(found) | partitions)
            elif is_covered or (is_beside and not place.exists()):
                raise DataError(f"{table} is a Delta table whose file {place} is missing. Copy all of it again.")
        return files


def _can_list(folder: Place) -> bool:
    """A role that is limited to a prefix may not look into the folders above it."""
    try:
        (folder / "_delta_log").is_dir()
    except OSError:
        return False
    return True


def _whole_path(place: Place) -> str:
    return os.path.abspath(place) if isinstance(place, Path) else str(place)


def _outside(folder: str, files: dict[str, LiveFile]) -> dict[str, LiveFile]:
    return {path: file for path, file in files.items() if not path.startswith(f"{folder}/")}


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


def part_name(run: str, number: int | None = None) -> str:
    """Of a served log's small part, or without a number of the one that replaces all of that run's."""
    return f"{run}.parquet" if number is None else f"{run}.part-{number:03}.parquet"
