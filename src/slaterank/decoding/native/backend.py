"""An int8 export whose steps run in C. Its item tower stays a traced graph."""

import logging

import numpy as np

from slaterank.decoding.backend import ItemStates, KVCache, shown_by_steps
from slaterank.decoding.native import quantising
from slaterank.decoding.native.library import Memory, call, library
from slaterank.decoding.native.weights import DecoderWeights
from slaterank.decoding.onnx_backend import OnnxBackend
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Arrays

log = logging.getLogger(__name__)

_CHECKED_SLOTS = 12
_MEAN_ERROR = 0.1  # in logits, between the two int8 forms of one network


class NativeBackend:
    one_page_per_call = True  # the item tower's activations are scaled per call

    def __init__(self, layout: Layout, graphs: OnnxBackend, weights: Arrays) -> None:
        kernel = quantising.best_kernel()
        self.name = "native-int8-vnni" if kernel == library().VNNI else "native-int8-avx2"
        self.weights = DecoderWeights(layout, weights, kernel)
        self.cache_widths = graphs.cache_widths
        self._item_tower = graphs.item_tower
        self._state_widths = [layout.config.model.width, self.cache_widths[2], len(layout.targets)]

    def encode(self, inputs: Inputs) -> ItemStates:
        """Without the first layer's projections, which C computes for the candidates that it scores."""
        states = self._item_tower(inputs)
        widths = [array.shape[1] for array in (states.vector, states.pair_features, states.pointwise)]
        if widths != self._state_widths:  # C would read past their ends
            raise ModelError("its graphs do not fit its config: their item states have other widths.")
        return states

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return shown_by_steps(self, states, rows)

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        paths, count = rows.shape
        placed = cache.keys.shape[1]
        logits = np.empty((paths, count, self.weights.decoder.targets), np.float32)
        keys, values = np.empty((2, paths, count, self.cache_widths[0]), np.float32)
        entries = KVCache(keys, values, states.pair_features[rows])
        memory = Memory()
        call(
            "score_paths",
            self.weights.decoder,
            memory.states(states),
            memory.pointer("int64_t", rows),
            paths,
            count,
            memory.of_arrays("Cache", cache),
            placed,
            memory.pointer("float", logits),
            memory.of_arrays("Cache", entries),
        )
        return logits, entries


def checked_backend(layout: Layout, graphs: OnnxBackend, weights: Arrays, sample: Inputs) -> NativeBackend | None:
    """None, with a warning, unless C knows every weight and gives the graph's logits on this machine."""
    backend = NativeBackend(layout, graphs, weights)
    if backend.weights.unknown:
        reason = f"it does not know the weight `{min(backend.weights.unknown)}`"
    else:
        pages = np.arange(4 * _CHECKED_SLOTS).reshape(-1, _CHECKED_SLOTS) % len(sample.ids)
        found, expected = (either.shown(either.encode(sample), pages) for either in (backend, graphs))
        error = np.abs(found - expected).mean()
        if error <= _MEAN_ERROR:
            return backend
        reason = f"its logits differ from the graph's by {error:.2g}"
    log.warning(f"The compiled module is not used for this model, since {reason}. Pages are right, but slower.")
    return None
