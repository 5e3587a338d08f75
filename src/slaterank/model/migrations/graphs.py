"""The graphs of an earlier format's export, as a backend."""

from collections.abc import Mapping

import numpy as np

from slaterank.decoding.backend import Backend, ItemStates, KVCache
from slaterank.decoding.onnx_backend import Graph, OnnxBackend, input_widths
from slaterank.decoding.scorer import PositionBias
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Buffer

_DOMINANT = 1e8


def earlier_backend(
    version: int,
    layout: Layout,
    graphs: Mapping[str, Buffer],
    int8: bool,
    bias: PositionBias | None,
    threads: int | None,
) -> tuple[Backend, PositionBias | None]:
    """And the position bias that goes with it."""
    if version == 1:
        packed = PackedGraphs(layout, graphs, int8, threads)
        return packed, packed.position_bias

    # Format 2 has the id tables inside `embed`, whose results go to `states`.
    embed = Graph(graphs["embed"], threads)
    embed.check_widths(input_widths(layout))
    states = Graph(graphs["states"], threads)

    def item_tower(inputs: Inputs) -> ItemStates:
        embedded = dict(zip(("row", "pair_features", "rank_logits"), embed(inputs._asdict()), strict=True))
        return ItemStates(*states(embedded))

    return OnnxBackend(layout, item_tower, Graph(graphs["step"], threads), int8), bias


class PackedGraphs:
    """Format 1 packs all states in one array, and its graphs hold the position bias."""

    def __init__(self, layout: Layout, graphs: Mapping[str, Buffer], int8: bool, threads: int | None) -> None:
        self.name = "onnx-int8" if int8 else "onnx"
        self.one_page_per_call = int8
        self._encode, self._shown, self._step = (Graph(graphs[name], threads) for name in ("encode", "shown", "step"))
        self._encode.check_widths(input_widths(layout))
        self.cache_widths: tuple[int, ...] = (self._step.session.get_outputs()[1].shape[2], 0, 0)
        self.position_bias = PositionBias(self._position_logits(layout), np.ones(1))

    def encode(self, inputs: Inputs) -> ItemStates:
        (packed,) = self._encode(inputs._asdict())
        return ItemStates(packed, *[np.zeros((len(packed), 1), np.float32)] * (len(ItemStates._fields) - 1))

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        (logits,) = self._shown({"states": states.vector[rows]})
        return logits - self.position_bias.logits.take(np.arange(rows.shape[1]), axis=0, mode="clip")

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        logits, entries = self._step({"states": states.vector[rows], "cache": cache.keys})
        position_logits = self.position_bias.logits.take(cache.keys.shape[1], axis=0, mode="clip")
        return logits - position_logits, KVCache(entries, entries[..., :0], entries[..., :0])

    def _position_logits(self, layout: Layout) -> np.ndarray:
        """An item vector so large that it swamps all that the decoder adds leaves only the slot to move the logits."""
        width = layout.config.model.width
        probe = np.zeros_like(self.encode(layout.blank(2)).vector[None, :1])
        probe[..., :width] = _DOMINANT * np.cos(np.arange(width))
        cache = np.zeros((1, layout.slots, self.cache_widths[0]), np.float32)
        logits = np.vstack(
            [self._step({"states": probe, "cache": cache[:, :slot]})[0][0] for slot in range(layout.slots)]
        )
        return (logits - logits[0]).astype(np.float64)
