"""An export's embeddings, as the structures of `embed.c`."""

from typing import Any

import numpy as np

from slaterank.decoding.backend import Embedded, cache_widths
from slaterank.decoding.native import library as native
from slaterank.decoding.native.weights import Weights
from slaterank.features.layout import Field, Inputs, Layout
from slaterank.io.arrays import Arrays

# Each form's number in `embed.c`. A model with any other form is embedded by ONNX Runtime.
_FORMS = {"piecewise": 0, "linear": 0, "vector": 1, "derived": 1, "bucket": 2, "category": 3, "tags": 4, "history": 5}


def can_embed(layout: Layout) -> bool:
    return all(field.form in _FORMS for field in layout.fields)


class NativeEmbedder:
    def __init__(self, layout: Layout, arrays: Arrays, weights: Weights) -> None:
        self._layout = layout
        self._arrays = arrays
        self._weights = weights
        self._memory = native.Memory()
        self._tables = {name: self._floats(f"tables.{at}.weight") for at, name in enumerate(layout.tables)}
        self._own_modules = [field.name for field in layout.fields if field.form in ("bucket", "history")]
        self._widths = sum(layout.groups.values()), cache_widths(layout)[2], len(layout.targets)
        self._blank = layout.blank(0)
        address = self._memory.address
        rank = layout.upstream_rank if "extrapolation.slope" in arrays else None
        self._embedder = native.Embedder(
            *(array.shape[1] for array in self._blank),
            *(self._widths[0], len(layout.fields), rank.start if rank else -1),
            self._memory.structures(native.Field, [self._field(field) for field in layout.fields]),
            *map(self._floats, ("centre", "gain", "energy_factors")),
            address(arrays.get("extrapolation.slope", [])),
            address([field.start for field in layout.above_numbers], np.int64),
            address([field.start for field in layout.above_vectors], np.int64),
        )

    def __call__(self, inputs: Inputs) -> Embedded:
        count = len(inputs.ids)
        (width, *other_widths) = self._widths
        typed = [np.ascontiguousarray(own, blank.dtype) for own, blank in zip(inputs, self._blank, strict=True)]
        others = (np.zeros((count, own), np.float32) for own in other_widths)
        embedded = Embedded(np.empty((count, width), np.float32), *others)
        decoder = self._weights.decoder
        native.call("embed", self._embedder, decoder, native.pointers(typed), count, native.pointers(embedded))
        return embedded

    def _field(self, field: Field) -> Any:
        own = native.Field(_FORMS[field.form], field.start, field.size, field.width)
        if field.form == "category" and field.name == self._layout.item:
            own.start = 0  # as in `Inputs.ids`
        own.table = self._tables.get(field.table or "")
        if field.name in self._own_modules and not field.is_derived:
            module = f"own.{self._own_modules.index(field.name)}"
            if field.form == "bucket":
                own.bins = self._layout.config.features[field.name].bins
                own.table = self._floats(f"{module}.weight")
            else:
                names = ("query.weight", "query.bias", "recency")
                own.query_weight, own.query_bias, own.recency = (self._floats(f"{module}.{name}") for name in names)
        return own

    def _floats(self, name: str) -> int:
        return self._memory.address(self._arrays[f"embedder.{name}"])
