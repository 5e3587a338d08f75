"""Encoded shards: Arrow IPC files whose record batches are chunks of whole pages, which can be read one at a time."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from slaterank.features.encoder import Encoder
from slaterank.features.kernels import to_float16
from slaterank.features.layout import Examples, Layout
from slaterank.io.atomic import replacing
from slaterank.io.storage import Place
from slaterank.logs.pages import page_starts

_CHUNK_ROWS = 1_024
_FEWEST_CHUNKS = 8  # a small shard is still cut up, so that several processes can share it
_OPEN_FILES = 64


class Segment(BaseModel):
    """One day's part of a shard. Its chunks are of about one size."""

    day: int
    first_chunk: int
    chunks: int
    pages: int
    rows: int
    weight: float


class Chunk(NamedTuple):
    file: Place
    at: int
    pages: float  # these three are its even share of its segment
    rows: float
    weight: float


class RecordFormat:
    """One row as a record of narrow types. Features that only the catalogue has are stored as the item's row there."""

    def __init__(self, encoder: Encoder, from_catalogue: Sequence[str]) -> None:
        self.layout = layout = encoder.layout
        self._from_catalogue = set(from_catalogue)
        stored = [field for field in layout.fields if field.is_derived or field.name not in self._from_catalogue]
        columns = layout.columns_of(stored) | {"keys": list(range(len(layout.above_keys)))}
        self._stored = {array: sorted({*at, *([0] if array == "ids" else [])}) for array, at in columns.items()}
        has_buckets = any(field.form == "bucket" for field in layout.fields)  # rounding could change a bucket
        has_large_tables = max([encoder.features.item.table_shape, *layout.tables.values()])[0] > 2**16
        types = {
            "keys": np.float32,
            "ids": np.int32 if has_large_tables else np.uint16,
            "numbers": np.float32 if has_buckets else np.float16,
            "dense": np.float16,
        }
        fields: list[Any] = [("weight", np.float32), ("item", np.int32)]
        fields += [(array, kind, (len(self._stored[array]),)) for array, kind in types.items()]
        fields += [("slot", np.int16), ("starts_page", bool), ("positives", bool, (len(layout.targets),))]
        self.dtype = np.dtype(fields, align=True)

    def pack(self, examples: Examples, catalogue_rows: np.ndarray) -> np.ndarray:
        records = np.zeros(len(catalogue_rows), self.dtype)
        for array, columns in self._stored.items():
            for stored, in_inputs in _runs(enumerate(columns)):
                values = getattr(examples.inputs, array)[:, in_inputs]
                records[array][:, stored] = to_float16(values) if records[array].dtype == np.float16 else values
        records["weight"] = examples.weights
        records["item"] = catalogue_rows
        records["slot"] = examples.slots
        records["positives"] = examples.positives
        records["starts_page"][page_starts(examples.lengths)] = True
        return records

    def copies_for(self, layout: Layout) -> list[tuple[str, slice, slice]]:
        """Which stored columns go where in `layout`, whose fields are ours or some of them."""
        ours = {(field.group, field.name): field for field in self.layout.fields}
        pairs: dict[str, list[tuple[int, int]]] = {"numbers": [], "ids": [(0, 0)], "dense": []}
        for field in layout.fields:
            if field.is_derived or field.name not in self._from_catalogue:
                start = self._stored[field.array].index(ours[field.group, field.name].start)
                pairs[field.array] += [(start + at, field.start + at) for at in range(field.size)]
        key_names = [field.name for field in self.layout.above_keys]
        pairs["keys"] = [(key_names.index(field.name), at) for at, field in enumerate(layout.above_keys)]
        return [(array, *run) for array, columns in pairs.items() for run in _runs(columns)]


def write_shard(file: Place, records: np.ndarray, lengths: np.ndarray, days: np.ndarray) -> list[Segment]:
    bounds = np.append(page_starts(lengths), len(records))
    _clear_padding(records)
    buffer = pa.py_buffer(records.view(np.uint8))
    rows = pa.FixedSizeBinaryArray.from_buffers(pa.binary(records.itemsize), len(records), [None, buffer])
    batch = pa.record_batch({"record": rows})
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    chunk_rows = min(_CHUNK_ROWS, -(-len(records) // _FEWEST_CHUNKS))
    segments: list[Segment] = []
    with replacing(file) as path, pa.ipc.new_file(str(path), batch.schema, options=options) as writer:
        for day, first, count in zip(*np.unique(days, return_index=True, return_counts=True), strict=True):
            segment_records = records[bounds[first] : bounds[first + count]]
            chunks = min(count, -(-len(segment_records) // chunk_rows))
            cuts = bounds[first + np.arange(chunks + 1) * count // chunks]
            for start, stop in pairwise(cuts):
                writer.write_batch(batch.slice(start, stop - start))
            first_chunk = sum(segment.chunks for segment in segments)
            weight = segment_records["weight"].sum(dtype=np.float64)
            size = len(segment_records)
            segment = Segment(day=day, first_chunk=first_chunk, chunks=chunks, pages=count, rows=size, weight=weight)
            segments.append(segment)
    return segments


def _clear_padding(records: np.ndarray) -> None:
    """NumPy leaves the bytes between fields as it found them, and equal shards must have equal bytes."""
    is_padding = np.ones(records.itemsize, bool)
    for kind, offset, *_ in (records.dtype.fields or {}).values():
        is_padding[offset : offset + kind.itemsize] = False
    records.view(np.uint8).reshape(len(records), records.itemsize)[:, is_padding] = 0


class ShardReader:
    """Reads chunks, and unpacks their records to an encoder's layout."""

    def __init__(self, stored: RecordFormat, encoder: Encoder, from_catalogue: Sequence[str]) -> None:
        self._dtype = stored.dtype
        self._layout = encoder.layout
        self._copies = stored.copies_for(encoder.layout)
        listed = [field for name, field in encoder.layout.declared.items() if name in from_catalogue]
        self._listed = [(field, encoder.catalogue_inputs(field)) for field in listed]
        self._open = lru_cache(_OPEN_FILES)(_open_shard)
        self.bytes_read = 0

    def read(self, chunk: Chunk) -> np.ndarray:
        rows = self._open(chunk.file).get_batch(chunk.at).column(0)
        self.bytes_read += len(rows) * self._dtype.itemsize
        return np.frombuffer(rows.buffers()[1], self._dtype, len(rows))

    def unpack(self, records: np.ndarray) -> Examples:
        inputs = self._layout.blank(len(records))
        items = records["item"].astype(np.intp)
        for array, stored, in_inputs in self._copies:
            getattr(inputs, array)[:, in_inputs] = records[array][:, stored]
        for field, table in self._listed:
            getattr(inputs, field.array)[:, field.start : field.start + table.shape[1]] = table[items]
        lengths = np.diff(np.flatnonzero(records["starts_page"]), append=len(records))
        slots = records["slot"].astype(np.int64)
        return Examples(inputs, lengths, slots, records["positives"].copy(), records["weight"].copy())

    def examples(self, chunks: Iterable[Chunk]) -> Examples:
        return self.unpack(concatenate_records([self.read(chunk) for chunk in chunks]))


def concatenate_records(parts: list[np.ndarray]) -> np.ndarray:
    """As bytes, since NumPy would copy them field by field."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def _open_shard(file: Place) -> pa.ipc.RecordBatchFileReader:
    opened = pa.OSFile(str(file)) if isinstance(file, Path) else file.open("rb")
    return pa.ipc.open_file(opened, options=pa.ipc.IpcReadOptions(use_threads=False))


def _runs(pairs: Iterable[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Pairs of column numbers as pairs of slices, which NumPy copies much faster."""
    runs: list[tuple[slice, slice]] = []
    for one, other in pairs:
        if runs and (runs[-1][0].stop, runs[-1][1].stop) == (one, other):
            runs[-1] = slice(runs[-1][0].start, one + 1), slice(runs[-1][1].start, other + 1)
        else:
            runs.append((slice(one, one + 1), slice(other, other + 1)))
    return runs
