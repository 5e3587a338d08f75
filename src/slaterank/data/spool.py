"""An external sort: frames go in in any order, and come out by key in bounded memory."""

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


class Spool:
    """Holds frames with a `KEY` column. Iterating yields sorted chunks, and never splits rows of one key."""

    def __init__(self, run_bytes: int | None = None) -> None:
        self._run_bytes = run_bytes or RUN_BYTES
        self._held: list[pl.DataFrame] = []
        self._held_bytes = 0.0
        self._file: IO[bytes] | None = None  # nameless, so that no crash leaves it behind
        self._pieces: list[tuple[int, int, int, int]] = []  # lowest key, highest key, offset, bytes

    def add(self, frame: pl.DataFrame) -> None:
        if len(frame):
            self._held.append(frame)
            self._held_bytes += frame.estimated_size()
        if self._held_bytes > self._run_bytes:
            self._spill()

    def __iter__(self) -> Iterator[pl.DataFrame]:
        if self._file is None:
            if self._held:
                yield _sorted(self._held)
            return
        self._spill()
        low, high = (np.array([piece[end] for piece in self._pieces], np.int64) for end in (0, 1))
        step = max(_PIECES_PER_RUN // 2, len(low) // _PIECES_PER_RUN)  # at least one per run, or reads would multiply
        bounds = [*np.unique(np.sort(low)[::step]).tolist(), int(high.max()) + 1]
        for start, stop in pairwise(bounds):
            inside = pl.col(KEY).is_between(start, stop - 1)
            yield _sorted(
                [self._read(at).filter(inside) for at in np.flatnonzero((low < stop) & (high >= start)).tolist()]
            )

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def _spill(self) -> None:
        if not self._held:
            return
        run, self._held, self._held_bytes = _sorted(self._held), [], 0
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        for piece in run.iter_slices(-(-len(run) // _PIECES_PER_RUN)):
            # Arrow's plain strings hold only this piece's bytes; Polars' views would drag the whole run's along.
            table, offset = piece.to_arrow(), self._file.seek(0, 2)
            sink = pa.BufferOutputStream()
            options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
            with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
                writer.write_table(table)
            self._pieces.append((piece[KEY][0], piece[KEY][-1], offset, self._file.write(sink.getvalue())))

    def _read(self, at: int) -> pl.DataFrame:
        assert self._file
        _, _, offset, size = self._pieces[at]
        self._file.seek(offset)
        return pl.read_ipc_stream(self._file.read(size))


def _sorted(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return concat(frames).sort(KEY, maintain_order=True)


def concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Stack frames. A column whose type differs between files becomes text, which keeps every id exact."""
    mixed = [name for name in frames[0].columns if len({frame.schema[name] for frame in frames}) > 1]
    if mixed:
        frames = [frame.with_columns(frame[name].cast(pl.String) for name in mixed) for frame in frames]
    return pl.concat(frames, rechunk=True)
