"""Merging the small files that no server still writes, and deleting what no rollback or redo needs."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from slaterank import clock
from slaterank.config.policy import Policy
from slaterank.deployment.catalogues import snapshots_of_day
from slaterank.deployment.inputs import files_in
from slaterank.deployment.layout import Deployment, days_in
from slaterank.deployment.state import OPEN_DAYS, State
from slaterank.io.atomic import write_bytes
from slaterank.io.discovery import SERVER_PART
from slaterank.io.merging import merge_files
from slaterank.io.storage import Place, remove_tree, size_and_time

log = logging.getLogger(__name__)

_ROLLBACKS = 7  # earlier live versions that are always kept
_SETTLED_SECONDS = 900  # after a day's end, by which the servers have shipped it
_SMALL_BYTES = 32 << 20
_MERGED_BYTES = 256 << 20


def merge_small_files(deployment: Deployment) -> None:
    """Only the server's own. A team that writes a file of its own may write it again, to repair it."""
    note = deployment.place / ".merging.json"
    if note.exists():  # a killed run's
        _remove_merged_parts(deployment, note)
    last_day = clock.day_name(int((clock.now() - _SETTLED_SECONDS) // clock.DAY_SECONDS) - 1)
    for log_folder in _server_logs(deployment):
        for day in [day for day in days_in(log_folder) if day <= last_day][-OPEN_DAYS:]:
            for files in _groups_to_merge(log_folder / day):
                names = [file.name for file in files]
                name = f"{names[0][:6]}-{hashlib.sha256(str(names).encode()).hexdigest()[:12]}.parquet"
                folder = (log_folder / day).parts[len(deployment.place.parts) :]
                write_bytes(note, json.dumps({"folder": folder, "merged": name, "parts": names}).encode())
                with suppress(pa.ArrowException):  # a damaged part stays, and its day's join names it
                    merge_files(files, log_folder / day / name)
                _remove_merged_parts(deployment, note)


def release_versions(state: State, policy: Policy) -> None:
    """Mark the versions that are no longer needed. Their folders go only once the state says so."""
    needed = {state.live, *(arm.model for arm in policy.arms.values())}
    needed |= {name for _, name in state.promotions[-_ROLLBACKS - 1 :]}
    needed |= set([name for name, version in state.versions.items() if version.outcome == "held back"][-1:])
    for _, version in state.lineage(state.live):
        if version.parent and not version.lessons.keys().isdisjoint(state.open_days):
            needed.add(version.parent)
    for name, version in state.versions.items():
        version.is_kept &= name in needed


def remove_unneeded(deployment: Deployment, state: State) -> None:
    kept = {name: version for name, version in state.versions.items() if version.is_kept or name == state.live}
    folders: list[Place] = [*deployment.models.iterdir()]
    for folder in folders:
        if folder.name not in kept and (folder.name in state.versions or _is_version_name(folder.name)):
            remove_tree(folder)
    snapshots = {version.catalogue for version in kept.values()}
    snapshots |= {name for day in state.open_days for _, name in snapshots_of_day(state, day)}
    for split in files_in(deployment.catalogues):
        if split.source.name.removesuffix(".parquet") not in snapshots:
            split.source.unlink()
    for day in days_in(deployment.requests)[:-OPEN_DAYS]:
        remove_tree(deployment.requests / day)


def _is_version_name(name: str) -> bool:
    """Of a folder that a killed run wrote, and that the state never came to name."""
    return len(name) == 12 and set(name) <= set("0123456789abcdef")


def _server_logs(deployment: Deployment) -> list[Place]:
    labels = deployment.events.iterdir() if deployment.events.is_dir() else ()
    of_events = [folder for folder in labels if not folder.name.startswith(".")]
    return [deployment.served, deployment.requests, deployment.forgotten, *of_events]


def _groups_to_merge(folder: Place) -> Iterator[list[Place]]:
    group: list[Place] = []
    group_bytes = 0
    for file in (split.source for split in files_in(folder)):
        size, _ = size_and_time(file)
        if SERVER_PART.fullmatch(file.name) and size < _SMALL_BYTES:
            group.append(file)
            group_bytes += size
        if group_bytes > _MERGED_BYTES:
            yield group
            group = []
            group_bytes = 0
    if len(group) > 1:
        yield group


def _remove_merged_parts(deployment: Deployment, note: Place) -> None:
    """With each goes any small part that it replaced, and that a killed server left."""
    merging = json.loads(note.read_bytes())
    folder = deployment.place
    for name in merging["folder"]:
        folder = folder / name
    if (folder / merging["merged"]).exists():
        runs = tuple(name.removesuffix("parquet") for name in merging["parts"])
        files: list[Place] = [*folder.iterdir()]
        for file in sorted(files, key=lambda file: -len(file.name)):  # the replaced ones first
            if file.name.startswith(runs):
                file.unlink(missing_ok=True)
    note.unlink()
