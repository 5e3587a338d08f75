"""Polars to Arrow without converting strings. Both have string views, which also compress and load much faster."""

import numpy as np
import polars as pl
import pyarrow as pa

_FIXED_BUFFERS = 2  # of a view array: validity and views. Strings of over 12 bytes are in further ones


def array_of(series: pl.Series) -> pa.Array:
    return series.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())


def batch_of(frame: pl.DataFrame) -> pa.RecordBatch:
    """It holds only its own strings, although `frame` may be a few rows that share the buffers of a large one."""
    return pa.record_batch([_compact_array(series) for series in frame], frame.columns)


def _compact_array(series: pl.Series) -> pa.Array:
    array = array_of(series)
    values = array.values if pa.types.is_large_list(array.type) else array
    if not len(values):  # lists without entries may point into another array's, which PyArrow 20 finds invalid
        return pa.array(array.to_pylist(), array.type)
    if pa.types.is_string_view(values.type) and len(values.buffers()) > _FIXED_BUFFERS:
        own_rows = series.gather(np.arange(len(series)))  # a slice of lists still has the other rows' entries
        return array_of(pl.Series(own_rows.to_arrow()))  # through plain strings, which are copied
    return array
