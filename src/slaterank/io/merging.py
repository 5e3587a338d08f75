"""Merging small Parquet files into one, in bounded memory."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from slaterank.io.atomic import replacing
from slaterank.io.storage import Place

GROUP_BYTES = 2 << 20  # of the rows that are in memory at once


def merge_files(files: Sequence[Place], target: Place) -> None:
    """It has all their columns. One whose type differs between the files becomes text."""
    types: dict[str, pa.DataType] = {}
    for file in files:
        with file.open("rb") as opened:
            for field in pq.read_schema(opened):
                known = types.get(field.name, pa.null())
                is_alike = known in (pa.null(), field.type)
                types[field.name] = field.type if is_alike else known if field.type == pa.null() else pa.string()
    schema = pa.schema(types)
    with replacing(target) as partial, pq.ParquetWriter(partial, schema, compression="zstd") as writer:
        waiting: list[pa.Table] = []
        for file in files:
            with file.open("rb") as opened, pq.ParquetFile(opened) as parquet:
                for group in range(parquet.num_row_groups):
                    waiting.append(_with_schema(parquet.read_row_group(group, use_threads=False), schema))
                    if sum(table.nbytes for table in waiting) > GROUP_BYTES:
                        writer.write_table(pa.concat_tables(waiting))
                        waiting = []
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def _with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [table[field.name] if field.name in table.column_names else pa.nulls(len(table)) for field in schema]
    return pa.table([column.cast(field.type) for column, field in zip(columns, schema, strict=True)], schema=schema)
