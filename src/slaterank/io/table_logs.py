"""Folders whose own log says which files count: Delta tables, and what Spark and Databricks have committed."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from slaterank.config.section import URL
from slaterank.errors import DataError
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place, locate

Partitions = dict[str, str | None]
_PARTITION = "partition."  # before the name of such a column, among the add actions
_TRANSACTION = re.compile(r"-tid-(\d+)-")


class LiveFile(NamedTuple):
    place: Place
    partitions: Partitions


def refuse_other_table_formats(folder: Place) -> None:
    metadata = folder / "metadata"
    is_iceberg = metadata.is_dir() and any(".metadata.json" in entry.name for entry in metadata.iterdir())
    if is_iceberg or (folder / ".hoodie").is_dir():
        raise DataError(
            f"{folder} is {'an Iceberg' if is_iceberg else 'a Hudi'} table. Its folder holds deleted rows too, so"
            " reading the files would be wrong. Export the table to plain Parquet, or to Delta."
        )


def delta_files(table: Place) -> list[LiveFile]:
    """By the add actions. Their paths are URL-encoded, and their partition values need not show in any folder name."""
    try:
        import deltalake
    except ImportError:
        raise DataError(f"{table} is a Delta table, which needs the `delta` extra: pip install deltalake") from None
    options = table.options() | {"allow_http": "true"} if isinstance(table, ObjectPath) else None
    try:
        delta = deltalake.DeltaTable(str(table), storage_options=options)
        actions = pa.table(delta.get_add_actions(flatten=True))
        settings = delta.metadata().configuration
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise DataError(f"{table} cannot be read as a Delta table: {error}") from None
    renamed = settings.get("delta.columnMapping.mode", "none") != "none"
    if renamed or ("deletionVectors" in (delta.protocol().reader_features or []) and _has_deleted_rows(delta)):
        raise DataError(f"{table} uses Delta's deletion vectors or column mapping. Export it to plain Parquet.")

    partitions = [name for name in actions.column_names if name.startswith(_PARTITION)]
    columns = {name.removeprefix(_PARTITION): actions[name].cast(pa.string()).to_pylist() for name in partitions}
    files = []
    for at, path in enumerate(map(unquote, actions["path"].to_pylist())):
        place = locate(path) if URL.match(path) else table / path
        files.append(LiveFile(place, {name: values[at] for name, values in columns.items()}))
    return files


def streamed_names(log: Place) -> set[str]:
    """Of the files that Spark's streaming sink has committed. Each of its log's files is a version, and JSON lines."""
    names = set()
    for file in log.iterdir():
        if re.fullmatch(r"\d+(\.compact)?", file.name):
            entries = (_parse(line, file) for line in file.read_bytes().splitlines()[1:] if line.strip())
            names |= {unquote(entry["path"]).rpartition("/")[2] for entry in entries if entry.get("action") != "delete"}
    return names


def uncommitted_names(folder: Place) -> set[str]:
    """Databricks writes `_started_ID` before a job's files, and `_committed_ID` after them, with what they replace."""
    entries = {entry.name: entry for entry in folder.iterdir()}
    markers = [entry for name, entry in entries.items() if name.startswith("_committed_")]
    commits = {marker.name.removeprefix("_committed_"): _parse(marker.read_bytes(), marker) for marker in markers}
    left_out = {name for commit in commits.values() for name in commit.get("removed", ())}
    added = {name for commit in commits.values() for name in commit.get("added", ())}
    for name in entries.keys() - added:
        job = _TRANSACTION.search(name)
        if job and (job[1] in commits or f"_started_{job[1]}" in entries):
            left_out.add(name)
    return left_out


def _parse(text: bytes, file: Place) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise DataError(f"{file} says which files beside it count, and cannot be read. Export the table again.")


def _has_deleted_rows(delta: Any) -> bool:
    return any(batch.num_rows for batch in delta.deletion_vectors())
