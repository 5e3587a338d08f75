"""Writing a user's file again with other rows, in the format that it has."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.io.atomic import replacing
from slaterank.io.discovery import COMPRESSIONS, format_of
from slaterank.io.storage import Place

_HEADER_BYTES = 1 << 16


def rewrite(file: Place, frames: Iterator[pl.DataFrame]) -> None:
    """The frames hold the cells as they were read, and may come from the file itself."""
    kind = format_of(file)
    with replacing(file) as partial:
        if kind == "parquet":
            first = next(frames).to_arrow()
            with pq.ParquetWriter(partial, first.schema, compression="zstd") as writer:
                writer.write_table(first)
                for frame in frames:
                    writer.write_table(frame.to_arrow().cast(first.schema))
            return
        compression = COMPRESSIONS.get(file.suffix.lower())
        separator = _separator_of(file, compression)
        with pa.output_stream(partial, compression=compression) as sink:
            for at, frame in enumerate(frames):
                if kind == "json":
                    text = frame.write_ndjson()
                else:
                    text = frame.write_csv(include_header=not at, separator=separator)
                sink.write(text.encode())


def _separator_of(file: Place, compression: str | None) -> str:
    """Decimal commas are read as such only beside the separator that the file had."""
    with file.open("rb") as opened:
        start = pa.input_stream(opened, compression=compression).read(_HEADER_BYTES)
    return max("\t;,", key=lambda mark: min(line.count(mark.encode()) for line in start.splitlines()[:2]))
