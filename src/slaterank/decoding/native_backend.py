"""An int8 export with its decoder in C. Items are still encoded by ONNX Runtime."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from slaterank.decoding import native_library as native
from slaterank.decoding.backend import ItemStates, KVCache, cache_widths, shown_by_steps
from slaterank.decoding.onnx_backend import Graph
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays, Buffer

_GATES = ("x", "q", "k", "out")


class NativeBackend:
    one_page_per_call = True  # the encoding graph scales its activations per call

    def __init__(
        self, layout: Layout, graphs: Mapping[str, Buffer], weights: Arrays, threads: int | None = None
    ) -> None:
        self.name = f"native-int8-{native.KERNELS[native.best_kernel()]}"
        self.cache_widths = cache_widths(layout)
        self._encode, self._weights, self._memory = Graph(graphs["encode"], threads), weights, native.Memory()
        self._targets = len(layout.targets)
        self._layers = (native.Layer * layout.config.model.layers)(*map(self._layer, range(layout.config.model.layers)))
        self._decoder = self._whole(layout)
        self._last_states: tuple[ItemStates | None, Any] = None, None

    def encode(self, inputs: Inputs) -> ItemStates:
        return ItemStates(*self._encode(inputs._asdict()))

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return shown_by_steps(self, states, rows)

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        """The cache's arrays are those of `KVCache.allocate`, or their first slots."""
        known, pointers = self._last_states
        if known is not states:
            pointers = native.States(*(array.ctypes.data for array in states))
            self._last_states = states, pointers
        rows = np.ascontiguousarray(rows, np.int64)
        logits = np.empty((*rows.shape, self._targets), np.float32)
        entries = np.empty((2, *rows.shape, self.cache_widths[0]), np.float32)
        slots, address = cache.keys.strides[0] // (4 * self.cache_widths[0]), entries.ctypes.data
        cached = (array.ctypes.data for array in cache)
        inputs = (ctypes.addressof(self._decoder), ctypes.addressof(pointers), rows.ctypes.data, *rows.shape, *cached)
        if not native.library().step(
            *inputs, slots, cache.keys.shape[1], logits.ctypes.data, address, address + entries.strides[0]
        ):
            raise MemoryError
        return logits, KVCache(entries[0], entries[1], states.pair_features[rows])

    def _whole(self, layout: Layout) -> Any:
        model, address, weights = layout.config.model, self._memory.address, self._weights
        gates = [gate for gate in _GATES if gate in model.gates]
        return native.Decoder(
            native.best_kernel(),
            *(model.width, model.heads, model.hidden, model.layers, self._targets, model.residual),
            *(gates.index(gate) if gate in gates else -1 for gate in _GATES),
            *(len(layout.above_keys), len(layout.above_numbers), len(layout.above_vectors), self.cache_widths[2]),
            address([field.size for field in layout.above_vectors], np.int64),
            *(address(weights.get(f"relations.{name}", [])) for name in ("decays", "pair.weight", "pair.bias")),
            self._linear("relations.out"),
            ctypes.addressof(self._layers),
            self._norm("decoder.norm"),
            address(weights["head.weight"]),
            address(weights["head.bias"]),
        )

    def _layer(self, at: int) -> Any:
        name = f"decoder.layers.{at}"
        linears = ("attention.gate", "attention.qkv", "attention.out", "feed.1", "feed.3")
        return native.Layer(
            self._norm(f"{name}.norm"),
            self._norm(f"{name}.feed.0"),
            *(self._linear(f"{name}.{own}") for own in linears),
            self._memory.address(self._weights[f"{name}.attention.distance_bias"]),
        )

    def _norm(self, name: str) -> Any:
        return native.Norm(*(self._memory.address(self._weights[f"{name}.{own}"]) for own in ("weight", "bias")))

    def _linear(self, name: str) -> Any:
        """One that the network lacks has no outputs."""
        if f"{name}.weight" not in self._weights:
            return native.Linear()
        return self._memory.linear(self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])
