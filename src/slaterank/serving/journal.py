"""The one way in which the server logs pages, events and the rest.

Records are appended to a local journal. Every few seconds its segments become Parquet parts of the same names, so
whoever finishes a killed worker's segment writes each record exactly once. A failed write is tried again.
"""

import fcntl
import hashlib
import logging
import os
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from slaterank import clock, limits
from slaterank.errors import StoreUnavailable
from slaterank.io.atomic import write_bytes
from slaterank.io.discovery import SMALL_PART, part_name
from slaterank.io.merging import merge_files
from slaterank.io.segments import JOURNALS, UNSHIPPED, Record, line_of, records_in
from slaterank.io.storage import Place

log = logging.getLogger(__name__)

SHIP_SECONDS = 3
_APPEND_SECONDS = 0.02  # so `kill -9` loses about so much of what was not acknowledged
_SEGMENT_BYTES = 4 << 20
_MERGED_PARTS = 100  # five minutes of a busy worker
_WAITING_BYTES = 64 << 20  # in memory, as when the disk hangs

ToParts = Callable[[list[Record]], dict[str, tuple[bytes, int]]]  # per subfolder: a Parquet file, and its rows


class Journal:
    def __init__(
        self, destination: Place, local: Path | None, to_parts: ToParts, count: Callable[[str, int], None]
    ) -> None:
        """`local` is the folder of all journals, if one was named. `count` is told of rows `written` and `dropped`."""
        self._destination = destination
        self._folder = _journal_folder(destination, local)
        self._to_parts = to_parts
        self._count = count
        self._waiting: deque[tuple[Callable[[], Record], int, int, int]] = deque()
        self._added_bytes = 0  # each of these two is changed by one thread alone
        self._taken_bytes = 0
        self._appending = threading.RLock()
        self._shipping = threading.Lock()
        self._segment: BinaryIO | None = None
        self._day = 0
        self._run = ""
        self._parts = 0  # that this run has begun
        self._backlog = self.backlog_bytes()
        self._is_failing = False

    def add(self, record: Callable[[], Record], rows: int, size: int, day: int) -> None:
        """It never waits. The record is made later, in another thread, and holds about `size` bytes until then."""
        if self._added_bytes - self._taken_bytes > _WAITING_BYTES:
            self._count("dropped", rows)
            return
        self._added_bytes += size
        self._waiting.append((record, rows, size, day))

    def add_durably(self, records: list[Record]) -> None:
        """They are on the disk when this returns. They are one line, so a torn write loses all or none."""
        try:
            self._append(records, clock.today(), is_durable=True)
        except OSError as error:
            raise StoreUnavailable(f"The journal of {self._destination} cannot be written: {error}.") from None

    def threads(self, stop: threading.Event) -> list[threading.Thread]:
        def keep_appending() -> None:
            while not stop.wait(_APPEND_SECONDS):
                self._append_waiting()

        def keep_shipping() -> None:
            self.flush()
            while not stop.wait(SHIP_SECONDS):
                self.flush()

        return [threading.Thread(target=work, daemon=True) for work in (keep_appending, keep_shipping)]

    def flush(self) -> None:
        """Ship this worker's segments, and any that nobody holds. A flush that is under way is waited for."""
        with self._appending:
            self._append_waiting()
            self._close_segment()
        with self._shipping:
            try:
                for path in sorted(self._folder.glob("*.jsonl")):
                    self._ship(path)
                self._is_failing = False
            except OSError as error:
                if not self._is_failing:
                    log.warning(
                        f"{self._destination} cannot be written for now. Its rows wait in {self._folder}: {error}"
                    )
                self._is_failing = True
            self._backlog = self.backlog_bytes()

    def backlog_bytes(self) -> int:
        total = 0
        for path in self._folder.glob("*.jsonl"):
            with suppress(OSError):
                total += path.stat().st_size
        return total

    def _append_waiting(self) -> None:
        with self._appending:
            while self._waiting:
                record, rows, size, day = self._waiting.popleft()
                self._taken_bytes += size
                try:
                    self._append([record()], day)
                except OSError:  # a full disk above all. Serving must go on
                    self._count("dropped", rows)

    def _append(self, records: list[Record], day: int, is_durable: bool = False) -> None:
        line = line_of(records)
        with self._appending:
            if self._backlog > limits.JOURNAL_BYTES:
                raise OSError(f"It is over its limit of {limits.JOURNAL_BYTES:,} bytes")
            if self._segment and (day != self._day or self._segment.tell() > _SEGMENT_BYTES):
                self._close_segment()
            self._segment = self._segment or self._new_segment(day, is_durable)
            self._backlog += len(line)
            if self._segment.write(line) != len(line):
                raise OSError("The disk is full")
            if is_durable:
                os.fsync(self._segment.fileno())

    def _new_segment(self, day: int, is_durable: bool) -> BinaryIO:
        """It gets its name only once it is locked."""
        if day != self._day or self._parts == _MERGED_PARTS:
            self._day = day
            self._run = f"{time.strftime('%H%M%S', time.gmtime(clock.now()))}-{uuid.uuid4().hex[:12]}"
            self._parts = 0
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        name = Path(part_name(self._run, self._parts)).stem
        path = self._folder / f"{clock.day_name(day)}_{name}.new"
        segment = path.open("ab", buffering=0)
        fcntl.flock(segment, fcntl.LOCK_EX)
        path.rename(path.with_suffix(".jsonl"))
        self._parts += 1
        if is_durable:
            descriptor = os.open(self._folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        return segment

    def _close_segment(self) -> None:
        if self._segment:
            self._segment.close()
            self._segment = None

    def _ship(self, path: Path) -> None:
        with suppress(BlockingIOError, FileNotFoundError), path.open("r+b") as segment:  # NFS locks only for writers
            fcntl.flock(segment, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.stat()  # another worker may have finished it before the lock was ours
            records = list(records_in(segment))
            try:
                parts = self._to_parts(records) if records else {}
            except Exception as error:  # whatever it is, it would come again, and hold up all later segments
                log.warning(f"{path} cannot be made a table, and is kept as {path.stem}{UNSHIPPED}: {error}")
                path.rename(path.with_suffix(UNSHIPPED))
                self._count("dropped", len(records))
                return
            day, _, name = path.stem.partition("_")
            folders = [self._destination / subfolder if subfolder else self._destination for subfolder in parts]
            files = [folder / day / f"{name}.parquet" for folder in folders]
            for file, (data, _) in zip(files, parts.values(), strict=True):
                write_bytes(file, data)
            path.unlink()
            self._count("written", sum(rows for _, rows in parts.values()))
            for file in files:
                _merge_finished_run(file, path.parent)
            pa.default_memory_pool().release_unused()


def _merge_finished_run(last: Place, journals: Path) -> None:
    """The merged part's name says which it replaces. So if the writer dies before removing those, none counts twice."""
    part = SMALL_PART.fullmatch(last.name)
    if not part or last.name != part_name(part[1], _MERGED_PARTS - 1) or any(journals.glob(f"*_{part[1]}.*.jsonl")):
        return
    small = sorted((file for file in last.parent.iterdir() if file.name.startswith(f"{part[1]}.part-")), key=str)
    with suppress(pa.ArrowException):  # a field whose lists and texts cannot share a column. The parts stay
        merge_files(small, last.with_name(part_name(part[1])))
        for file in small:
            file.unlink(missing_ok=True)


def _journal_folder(destination: Place, local: Path | None) -> Path:
    if local is None and isinstance(destination, Path):
        return destination / JOURNALS
    name = hashlib.sha256(str(destination).encode()).hexdigest()[:16]
    return (local or Path(tempfile.gettempdir())) / f"slaterank-journals-{name}"
