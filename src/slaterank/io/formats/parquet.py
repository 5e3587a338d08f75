"""Parquet, read in batches so that one giant row group needs no more memory than small ones."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.errors import DataError
from slaterank.io.formats import raw
from slaterank.io.formats.arrow_types import series_of_arrow
from slaterank.io.formats.raw import RawBatch, Wanted
from slaterank.io.storage import Place

_BATCH_VALUES = 8_000_000  # counting each entry of a list


def read_parquet(file: Place, wanted: Wanted, row_groups: Sequence[int] | None = None) -> Iterator[RawBatch]:
    # Spark's INT96 times would wrap around as nanoseconds, from the year 2262 on.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with file.open("rb") as opened, pq.ParquetFile(opened, **options) as parquet:
        names = parquet.schema_arrow.names
        chosen = [name for name in names if wanted(name)] or names[:1]
        if twice := [name for name in chosen if names.count(name) > 1]:
            raise DataError(f"{file} has two columns named '{twice[0]}'. Rename one.")
        start = sum(parquet.metadata.row_group(at).num_rows for at in range(row_groups[0] if row_groups else 0))
        for part in parquet.iter_batches(_batch_rows(parquet.metadata, chosen), row_groups, chosen, use_threads=False):
            columns = {name: series_of_arrow(part.column(name), str(file), name) for name in chosen}
            yield RawBatch(str(file), names, columns, part.num_rows, start)
            start += part.num_rows


def row_group_sizes(file: Place) -> list[int]:
    with file.open("rb") as opened:
        metadata = pq.read_metadata(opened)
    return [metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)]


def text_columns(file: Place) -> list[str]:
    with file.open("rb") as opened:
        schema = pq.read_schema(opened)
    return [field.name for field in schema if field.type in (pa.string(), pa.large_string(), pa.string_view())]


def _batch_rows(metadata: pq.FileMetaData, chosen: list[str]) -> int:
    """Fewer rows where they hold long lists."""
    values_per_row = 1.0
    wanted = set(chosen)
    for group in map(metadata.row_group, range(0, metadata.num_row_groups, 1 + metadata.num_row_groups // 16)):
        columns = map(group.column, range(group.num_columns))
        values = sum(column.num_values for column in columns if column.path_in_schema.partition(".list.")[0] in wanted)
        values_per_row = max(values_per_row, values / max(group.num_rows, 1))
    return max(1, min(raw.BATCH_ROWS // 2, int(_BATCH_VALUES / values_per_row)))
