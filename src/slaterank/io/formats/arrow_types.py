"""Arrow columns to Polars, with the types of warehouse exports turned into plain ones."""

import uuid
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from slaterank import limits
from slaterank.errors import DataError

_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_SPARK_SPARSE = 0
_UUID_BYTES = 16


def series_of_arrow(array: Any, origin: str, name: str) -> pl.Series:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    try:
        return pl.Series(_plain(array)).alias("")
    except (pa.ArrowException, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(
            f"{origin}, column '{name}': its type, {array.type}, cannot be read: {error}."
            " Export it as text, a number or a list."
        ) from None


def _plain(array: Any) -> Any:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage)
    if pa.types.is_dictionary(kind):
        return _plain(array.dictionary_decode())
    if pa.types.is_timestamp(kind) and kind.tz:
        return array.cast(pa.timestamp(kind.unit, "UTC"))  # the same moment; Polars knows no fixed offsets
    if pa.types.is_decimal(kind):
        return _decimals(array)
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return _bytes_as_text(array)
    if pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR_FIELDS:
        return pa.array(map(dense_spark_vector, array.to_pylist()), pa.list_(pa.float64()))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _plain_list(array)
    return array


def _plain_list(array: Any) -> Any:
    values = array.values
    plain = _plain(values)
    if plain is values:
        return array
    offsets = pa.array(array.offsets.to_numpy(), pa.int64())
    return pa.LargeListArray.from_arrays(offsets, plain, mask=array.is_null())


def _decimals(array: Any) -> Any:
    """Decimals may be ids or prices. Whole ones stay exact, as integers or else as text; the others become floats."""
    coded = pc.dictionary_encode(array)
    distinct = coded.dictionary.to_pylist()
    if any(value != int(value) for value in distinct):
        plain = pa.array(map(float, distinct), pa.float64())
    elif all(abs(value) < 2**63 for value in distinct):
        plain = pa.array(map(int, distinct), pa.int64())
    else:
        plain = pa.array([str(int(value)) for value in distinct], pa.string())
    return plain.take(coded.indices)


def _bytes_as_text(array: Any) -> Any:
    """Hive and Impala store text as bytes. Other bytes are an opaque id, written as a UUID or in hexadecimal."""
    is_uuid = array.type == pa.binary(_UUID_BYTES)

    def spell(value: bytes) -> str:
        if is_uuid:
            return str(uuid.UUID(bytes=value))
        text = value.decode(errors="replace")
        return value.hex() if "\ufffd" in text else text

    coded = pc.dictionary_encode(array)
    return pa.array(map(spell, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)


def dense_spark_vector(cell: dict[str, Any] | None) -> list[float] | None:
    if cell is None or cell["type"] != _SPARK_SPARSE:
        return cell["values"] if cell else None
    size = cell["size"] or 0
    indices = cell["indices"] or []
    if size > limits.VECTOR_WIDTH or not all(0 <= index < size for index in indices):
        raise ValueError(f"a sparse vector of size {size:,} is damaged, or over the limit of {limits.VECTOR_WIDTH:,}")
    dense = [0.0] * size
    for index, value in zip(indices, cell["values"] or [], strict=True):
        dense[index] = value
    return dense
