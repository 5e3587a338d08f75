"""Writing a log's small Parquet parts, and merging them into larger ones as they gather."""

import time
import uuid
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.io.atomic import write_bytes
from slaterank.io.discovery import part_name
from slaterank.io.storage import Place

_MERGED_PARTS = 100  # five minutes of a busy worker
_MERGED_BYTES = 32 << 20
GROUP_BYTES = 2 << 20  # of the rows that are in memory at once


class PartWriter:
    """Each part is written at once, so a kill loses no more for the merging.

    A merged part's name says which it replaces. So if the writer dies before it has removed those, none counts twice.
    """

    def __init__(self, folder: Place) -> None:
        self._folder = folder
        self._parts: list[bytes] = []
        self._schema: pa.Schema | None = None  # of those parts
        self._day = ""
        self._run = ""

    def write(self, data: bytes) -> None:
        schema = pq.read_schema(pa.BufferReader(data))
        now = datetime.fromtimestamp(time.time(), UTC)
        is_full = len(self._parts) >= _MERGED_PARTS or sum(map(len, self._parts)) + len(data) > _MERGED_BYTES
        if self._parts and (is_full or schema != self._schema or f"{now:%Y-%m-%d}" != self._day):
            self.merge()
        if not self._parts:
            self._schema = schema
            self._day = f"{now:%Y-%m-%d}"
            self._run = f"{now:%H%M%S}-{uuid.uuid4().hex[:12]}"
        write_bytes(self._folder / self._day / part_name(self._run, len(self._parts)), data)
        self._parts.append(data)

    def merge(self) -> None:
        parts = self._parts
        self._parts = []
        folder = self._folder / self._day
        run = self._run
        small = [folder / part_name(run, at) for at in range(len(parts))]
        if len(parts) < 2 or not small[0].exists():  # someone has moved them away, and so has them already
            return
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, pq.read_schema(pa.BufferReader(parts[0])), compression="zstd") as writer:
            waiting: list[pa.Table] = []
            for file in (pq.ParquetFile(pa.BufferReader(data)) for data in parts):
                for group in range(file.num_row_groups):
                    waiting.append(file.read_row_group(group, use_threads=False))
                    if sum(table.nbytes for table in waiting) > GROUP_BYTES:
                        writer.write_table(pa.concat_tables(waiting))
                        waiting = []
            if waiting:
                writer.write_table(pa.concat_tables(waiting))
        write_bytes(folder / part_name(run, None), memoryview(sink.getvalue()))
        for file in small:
            file.unlink(missing_ok=True)
