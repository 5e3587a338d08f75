"""The log of posted events, as `DIR/LABEL/DAY/*.parquet`.

An event is appended to a journal before it is acknowledged. A journal becomes Parquet parts that are named after it,
so whoever finishes a killed worker's journal writes each event exactly once.
"""

import fcntl
import hashlib
import logging
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
from pydantic_core import from_json, to_json

from slaterank.config import Config
from slaterank.errors import StoreUnavailable
from slaterank.features.block import Fields, field_names
from slaterank.io.arrays import table_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.io.formats.raw import series_of_objects
from slaterank.io.storage import Place
from slaterank.serving.log_rows import safe_names

log = logging.getLogger(__name__)

FLUSH_SECONDS = 10
_OTHER_FIELDS = 64  # such as an order's amount


class EventLog:
    def __init__(self, folder: Place, config: Callable[[], Config]) -> None:
        self._folder = folder
        self._config = config
        if isinstance(folder, Path):
            self._journals = folder / ".journals"
        else:
            name = hashlib.sha256(str(folder).encode()).hexdigest()[:16]
            self._journals = Path(tempfile.gettempdir()) / f"slaterank-journals-{name}"
        self._open: BinaryIO | None = None
        self._lock = threading.Lock()

    def add(self, rows: list[Fields]) -> None:
        """A batch is one line, so a torn write loses all of it, and it was never acknowledged."""
        try:
            with self._lock:
                self._open = self._open or self._new_journal()
                line = b"\n" + to_json(rows) + b"\n"
                if self._open.write(line) != len(line):
                    raise OSError("The disk is full")
        except OSError as error:
            raise StoreUnavailable(f"The event log {self._folder} cannot be written: {error}.") from None

    def keep_flushing(self, stop: threading.Event) -> None:
        self.flush()
        while not stop.wait(FLUSH_SECONDS):
            self.flush()

    def flush(self) -> None:
        """Finish this worker's journal, and any that nobody holds."""
        with self._lock:
            if self._open:
                self._open.close()
                self._open = None
        for path in sorted(self._journals.glob("*.jsonl")):
            try:
                with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as journal:
                    fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._write_parts(path.stem, journal)
                    path.unlink()
            except Exception as error:  # whatever it is, the journal stays, and is tried again
                log.warning(f"Events cannot be logged to {self._folder} for now, and wait in {path}: {error}")
                return

    def _new_journal(self) -> BinaryIO:
        """It gets its name only once it is locked."""
        self._journals.mkdir(parents=True, exist_ok=True)
        now = datetime.fromtimestamp(time.time(), UTC)
        path = self._journals / f"{now:%Y-%m-%d_%H%M%S}-{uuid.uuid4().hex[:12]}.new"
        journal = path.open("ab", buffering=0)
        fcntl.flock(journal, fcntl.LOCK_EX)
        path.rename(path.with_suffix(".jsonl"))
        return journal

    def _write_parts(self, name: str, journal: BinaryIO) -> None:
        rows_of_label = defaultdict(list)
        for line in journal:
            with suppress(ValueError):
                for row in from_json(line):
                    rows_of_label[row.pop("label")].append(row)
        day, _, part = name.partition("_")
        for label, rows in rows_of_label.items():
            write_bytes(self._folder / label / day / f"{part}.parquet", table_to_bytes(self._table(rows)))

    def _table(self, rows: list[Fields]) -> pa.Table:
        roles = self._config().columns
        types = dict.fromkeys((roles.user or "user_id", roles.item, roles.page), pa.string())
        types[roles.time or "time"] = pa.timestamp("ms", "UTC")
        columns = {name: pa.array([row.get(name) for row in rows], kind) for name, kind in types.items()}
        others = sorted(field_names(rows) - types.keys())[:_OTHER_FIELDS]
        for name, safe in safe_names(others, types).items():
            columns[safe] = series_of_objects([row.get(name) for row in rows]).to_arrow()
        return pa.table(columns)
