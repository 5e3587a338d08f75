"""An external sort: frames go in in any order, and come out by key in bounded memory.

DuckDB's ORDER BY was measured in its place, on 3 million log rows and one thread. With memory limits of 128 and 400 MB
it took 1.6 and 1.3 times as long, and its process peaked at 2.6 and 3.2 times the memory.
"""

import tempfile
from collections.abc import Iterator
from itertools import pairwise
from typing import IO

import numpy as np
import polars as pl
import pyarrow as pa

KEY = "@key"
RUN_BYTES = 64 << 20
_PIECES_PER_RUN = 256


class ExternalSort:
    """Holds frames with a `KEY` column. Iterating yields sorted chunks, and never splits rows of one key.

    A column whose type differs between frames becomes text, which keeps every id exact.
    """

    def __init__(self, run_bytes: int | None = None) -> None:
        self._run_bytes = run_bytes or RUN_BYTES
        self._held: list[pl.DataFrame] = []
        self._held_bytes = 0.0
        self._types: dict[str, pl.DataType] = {}
        self._file: IO[bytes] | None = None  # nameless, so that no crash leaves it behind
        self._pieces: list[tuple[int, int, int, int]] = []  # lowest key, highest key, offset, bytes

    def add(self, frame: pl.DataFrame) -> None:
        if len(frame):
            self._held.append(frame)
            self._held_bytes += frame.estimated_size()
            self._note_types(frame)
        if self._held_bytes > self._run_bytes:
            self._spill()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if self._file is None:
            if self._held:
                yield self._stacked(self._held).sort(KEY, maintain_order=True)
            return
        self._spill()
        low, high = (np.array([piece[end] for piece in self._pieces], np.int64) for end in (0, 1))
        step = max(_PIECES_PER_RUN // 2, len(low) // _PIECES_PER_RUN)  # at least one per run, or reads would multiply
        bounds = [*np.unique(np.sort(low)[::step]).tolist(), int(high.max()) + 1]
        for start, stop in pairwise(bounds):
            pieces = self._stacked([self._read(at) for at in np.flatnonzero((low < stop) & (high >= start)).tolist()])
            yield pieces.filter(pl.col(KEY).is_between(start, stop - 1)).sort(KEY, maintain_order=True)

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def _note_types(self, frame: pl.DataFrame) -> None:
        for name, dtype in frame.schema.items():
            known = self._types.get(name, pl.Null())
            if known == pl.Null:
                self._types[name] = dtype
            elif dtype not in (known, pl.Null):
                self._types[name] = pl.List(pl.String) if known == pl.List and dtype == pl.List else pl.String()

    def _spill(self) -> None:
        if not self._held:
            return
        # Arrow's plain strings let a piece hold only its own bytes; Polars' views would drag the whole run's along.
        run = self._stacked(self._held).sort(KEY, maintain_order=True).to_arrow()
        self._held = []
        self._held_bytes = 0
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        for piece in run.to_batches(-(-len(run) // _PIECES_PER_RUN)):
            keys = piece[KEY]
            offset = self._file.seek(0, 2)
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, piece.schema, options=options) as writer:
                writer.write_batch(piece)
            self._pieces.append((keys[0].as_py(), keys[-1].as_py(), offset, self._file.write(sink.getvalue())))

    def _read(self, at: int) -> pl.DataFrame:
        assert self._file
        _, _, offset, size = self._pieces[at]
        self._file.seek(offset)
        return pl.read_ipc_stream(self._file.read(size))

    def _stacked(self, frames: list[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(map(self._with_common_types, frames), rechunk=True)

    def _with_common_types(self, frame: pl.DataFrame) -> pl.DataFrame:
        differing = [name for name, dtype in frame.schema.items() if dtype != self._types[name]]
        return frame.with_columns(frame[name].cast(self._types[name]) for name in differing)
