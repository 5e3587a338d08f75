"""Encoded arrays as the network's tensors.

Whatever decides a shape is worked out here, in NumPy. So the network never waits for a GPU to tell it one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slaterank.features.layout import Inputs, Layout
from slaterank.features.vocabulary import RESERVED


class DeviceInputs(NamedTuple):
    numbers: Tensor  # these four are `Inputs`, [R, ·]
    ids: Tensor
    dense: Tensor
    keys: Tensor
    first_rows: Tensor  # these two are `Layout.page_bounds`
    page_of_row: Tensor
    list_lengths: dict[str, int]  # per `Layout.lookups`. Lists are padded at the end, and that need not be looked up

    @classmethod
    def of(cls, layout: Layout, inputs: Inputs, device: torch.device) -> "DeviceInputs":
        is_used = inputs.ids.max(axis=0) > 0
        lengths = {name: max(1, int(is_used[lookup.columns].sum())) for name, lookup in layout.lookups.items()}
        numbers, ids, dense, keys = (to_device(array, device) for array in inputs)
        first_rows, page_of_row = (to_device(array, device) for array in layout.page_bounds(inputs))
        return cls(numbers, ids, dense, keys, first_rows, page_of_row, lengths)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def with_local_ids(layout: Layout, inputs: Inputs) -> tuple[Inputs, dict[str, np.ndarray]]:
    """Each table's distinct rows in a batch, and the inputs with places among those as their ids.

    The reserved rows always come first, so they keep their ids.
    """
    ids = inputs.ids.copy()
    table_rows = {}
    for table in layout.tables:
        columns = [lookup.columns for lookup in layout.lookups.values() if lookup.table == table]
        rows = np.unique(np.concatenate([np.arange(RESERVED), *(inputs.ids[:, part].ravel() for part in columns)]))
        for part in columns:
            ids[:, part] = rows.searchsorted(inputs.ids[:, part])
        table_rows[table] = rows
    return inputs._replace(ids=ids), table_rows
