"""An int8 export that runs in C. ONNX Runtime still runs any mixer but the linear one."""

from collections.abc import Callable, Mapping

import numpy as np

from slaterank.decoding.backend import Embedded, ItemStates, KVCache, cache_widths, shown_by_steps
from slaterank.decoding.native import library as native
from slaterank.decoding.native.embedder import NativeEmbedder, can_embed
from slaterank.decoding.native.library import pointers
from slaterank.decoding.native.weights import Weights
from slaterank.decoding.onnx_backend import Graph
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays, Buffer

_FLOAT_BYTES = 4


class NativeBackend:
    one_page_per_call = True  # the compiled search takes one page

    def __init__(
        self, layout: Layout, graphs: Mapping[str, Buffer], weights: Arrays, threads: int | None = None
    ) -> None:
        self.weights = Weights(layout, weights)
        self.cache_widths = cache_widths(layout)
        self.name = f"native-int8-{native.KERNELS[self.weights.kernel]}"
        self._embed: Callable[[Inputs], Embedded]
        if can_embed(layout):
            self._embed = NativeEmbedder(layout, weights, self.weights)
        else:
            graph = Graph(graphs["embed"], threads)
            self._embed = lambda inputs: Embedded(*graph(inputs._asdict()))
        self._item_states = None if self.weights.tokenizer else Graph(graphs["states"], threads)

    def encode(self, inputs: Inputs) -> ItemStates:
        embedded = self._embed(inputs)
        if self._item_states:
            return ItemStates(*self._item_states(embedded._asdict()))
        decoder = self.weights.decoder
        count = len(embedded.row)
        vector, query, key, value = np.empty((4, count, decoder.width), np.float32)
        out_gate = np.zeros((count, decoder.width if decoder.gate_out >= 0 else 1), np.float32)
        states = ItemStates(vector, query, key, value, out_gate, embedded.pair_features, embedded.rank_logits)
        native.call("item_states", self.weights.tokenizer, decoder, embedded.row.ctypes.data, count, pointers(states))
        return states

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return shown_by_steps(self, states, rows)

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        """The cache's arrays are those of `KVCache.allocate`, or their first slots."""
        decoder = self.weights.decoder
        rows = np.ascontiguousarray(rows, np.int64)
        logits = np.empty((*rows.shape, decoder.targets), np.float32)
        keys, values = np.empty((2, *rows.shape, self.cache_widths[0]), np.float32)
        entries = KVCache(keys, values, states.pair_features[rows])
        slots = cache.keys.strides[0] // (_FLOAT_BYTES * self.cache_widths[0])
        placed = cache.keys.shape[1]
        inputs = (decoder, pointers(states), rows.ctypes.data, *rows.shape, pointers(cache), slots, placed)
        native.call("score_paths", *inputs, logits.ctypes.data, pointers(entries))
        return logits, entries
