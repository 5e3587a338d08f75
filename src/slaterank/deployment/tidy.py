"""Merging the small files that no server still writes, and deleting what no rollback or redo needs."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise

from slaterank import clock
from slaterank.config.policy import Policy
from slaterank.deployment.checks import REFERENCE_DAYS
from slaterank.deployment.heartbeats import stale_heartbeats
from slaterank.deployment.layout import Deployment, days_in, entries_of, files_in
from slaterank.deployment.state import OPEN_DAYS, State
from slaterank.errors import DataError
from slaterank.io.atomic import write_bytes
from slaterank.io.discovery import SERVER_PART
from slaterank.io.merging import merge_files
from slaterank.io.reading import reading
from slaterank.io.storage import Place, remove_tree, size_and_time

log = logging.getLogger(__name__)

ROLLBACKS = 7  # earlier live versions that are always kept
_CHALLENGERS = 3  # the latest, that are kept although the policy does not name them
_TEMPLATES = 4
_SETTLED_SECONDS = 900  # after a day's end, by which the servers have shipped it
_SMALL_BYTES = 32 << 20
_MERGED_BYTES = 256 << 20


def last_settled_day() -> str:
    """The last whose files no server still writes or merges."""
    return clock.day_of(clock.now() - _SETTLED_SECONDS - clock.DAY_SECONDS)


def merge_small_files(deployment: Deployment) -> None:
    """Only the server's own. A team that writes a file of its own may write it again, to repair it."""
    note = deployment.place / ".merging.json"
    if note.exists():  # a killed run's
        _remove_merged_parts(deployment, note)
    last_day = last_settled_day()
    for log_folder in _server_logs(deployment):
        for day in [day for day in days_in(log_folder) if day <= last_day][-OPEN_DAYS:]:
            for files in _groups_to_merge(log_folder / day):
                names = [file.name for file in files]
                name = f"{names[0][:6]}-{hashlib.sha256(str(names).encode()).hexdigest()[:12]}.parquet"
                folder = (log_folder / day).parts[len(deployment.place.parts) :]
                write_bytes(note, json.dumps({"folder": folder, "merged": name, "parts": names}).encode())
                with suppress(DataError), reading(name):  # a damaged part stays, and its day's join names it
                    merge_files(files, log_folder / day / name)
                _remove_merged_parts(deployment, note)


def release_unneeded(state: State, policy: Policy) -> None:
    """Mark the versions that are no longer needed. Their folders go only once the state says so."""

    def latest(outcome: str, count: int) -> list[str]:
        return [name for name, version in state.versions.items() if version.outcome == outcome][-count:]

    needed = {state.live, *(arm.model for arm in policy.arms.values()), *latest("held back", 1)}
    needed |= {*latest("challenger", _CHALLENGERS), *(name for _, name in state.promotions[-ROLLBACKS - 1 :])}
    for _, version in state.lineage(state.live):
        if version.parent and not version.days.keys().isdisjoint(state.open_days):
            needed.add(version.parent)
    for name, version in state.versions.items():
        if name not in needed:
            version.is_kept = False
            version.config = None
    for name in sorted(state.days)[: -OPEN_DAYS - REFERENCE_DAYS]:  # no data check will read these again
        state.days[name].slices = {}
        for profile in state.days[name].arms.values():
            profile.spreads = {}


def remove_unneeded(deployment: Deployment, holds_lease: Callable[[], bool]) -> None:
    """Each deletion needs the lease and the state as they are then, since a run may have paused for long."""
    for place in list(_unneeded(deployment, deployment.state())):
        if not holds_lease():
            return
        if place.parent == deployment.models and place not in _unneeded_versions(deployment, deployment.state()):
            continue
        if place.is_dir():
            remove_tree(place)
        else:
            place.unlink(missing_ok=True)


def _unneeded(deployment: Deployment, state: State) -> Iterator[Place]:
    yield from _unneeded_versions(deployment, state)
    first_open = clock.day_number(min(state.open_days, default=clock.day_name(0))) * clock.DAY_SECONDS
    spans = pairwise([*state.catalogues.history, (math.inf, "")])
    snapshots = {name for (_, name), (until, _) in spans if until > first_open}
    files = entries_of(deployment.catalogues)
    yield from (file for file in files if file.name.removesuffix(".parquet") not in snapshots)
    yield from (deployment.requests / day for day in days_in(deployment.requests)[:-OPEN_DAYS])
    yield from sorted(entries_of(deployment.graph_templates), key=lambda file: size_and_time(file)[1])[:-_TEMPLATES]
    yield from stale_heartbeats(deployment)


def _unneeded_versions(deployment: Deployment, state: State) -> list[Place]:
    kept = {state.live, *(name for name, version in state.versions.items() if version.is_kept)}
    folders = entries_of(deployment.models)
    ours = [folder for folder in folders if folder.name in state.versions or _is_version_name(folder.name)]
    return [folder for folder in ours if folder.name not in kept]


def _is_version_name(name: str) -> bool:
    """Of a folder that a killed run wrote, and that the state never came to name."""
    return len(name) == 12 and set(name) <= set("0123456789abcdef")


def _server_logs(deployment: Deployment) -> list[Place]:
    return [deployment.served, deployment.requests, deployment.forgotten, *entries_of(deployment.events)]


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
