"""Encoded arrays as the network's tensors.

Whatever decides a shape is worked out here, in NumPy. So the network never waits for a GPU to tell it one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slaterank.features.layout import Inputs, Layout
from slaterank.features.vocabulary import RESERVED
from slaterank.io.arrays import Arrays


class DeviceInputs(NamedTuple):
    numbers: Tensor  # these three are those of `Inputs`, [R, ·]
    dense: Tensor
    keys: Tensor
    first_rows: Tensor  # [P]. These two are `Layout.page_bounds`
    page_of_row: Tensor  # [R]
    ids: dict[str, Tensor]  # per `Layout.lookups`, [R or P, ids]

    @classmethod
    def of(cls, layout: Layout, inputs: Inputs, device: torch.device) -> "DeviceInputs":
        return _on_device(*_arrays(layout, inputs), device)


def with_local_ids(layout: Layout, inputs: Inputs, device: torch.device) -> tuple[DeviceInputs, Arrays]:
    """The inputs with places among each table's distinct rows in this batch as their ids, and those rows.

    The reserved rows always come first, so they keep their ids.
    """
    arrays, ids = _arrays(layout, inputs)
    table_rows = {}
    for table in layout.tables:
        names = [name for name, lookup in layout.lookups.items() if lookup.table == table]
        rows = np.unique(np.concatenate([np.arange(RESERVED), *(ids[name].ravel() for name in names)]))
        ids |= {name: rows.searchsorted(ids[name]) for name in names}
        table_rows[table] = rows
    return _on_device(arrays, ids, device), table_rows


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def take_columns(x: Tensor, columns: Tensor) -> Tensor:
    """ONNX Runtime gathers rows several times as fast as columns."""
    return x.T.index_select(0, columns).T if torch.compiler.is_exporting() else x.index_select(1, columns)


def _arrays(layout: Layout, inputs: Inputs) -> tuple[list[np.ndarray], Arrays]:
    """Lists are padded at the end, and what is padding in every row need not be looked up."""
    first_rows, page_of_row = layout.page_bounds(inputs)
    padded = layout.looked_up_ids(inputs, first_rows)
    ids = {name: lists[:, : max(1, lists.any(axis=0).sum())].astype(np.int64) for name, lists in padded.items()}
    return [inputs.numbers, inputs.dense, inputs.keys, first_rows, page_of_row], ids


def _on_device(arrays: list[np.ndarray], ids: Arrays, device: torch.device) -> DeviceInputs:
    numbers, dense, keys, first_rows, page_of_row = (to_device(array, device) for array in arrays)
    id_tensors = {name: to_device(array, device) for name, array in ids.items()}
    return DeviceInputs(numbers, dense, keys, first_rows, page_of_row, id_tensors)
