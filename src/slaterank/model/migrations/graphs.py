"""The graphs of an earlier format's export, as a backend."""

from collections.abc import Callable, Mapping
from copy import copy

import numpy as np

from slaterank.corrections.position_bias import PositionBias
from slaterank.decoding.backend import Backend, ItemStates, KVCache
from slaterank.decoding.item_graphs import ItemGraphs
from slaterank.decoding.onnx_backend import Graph, OnnxBackend, input_widths
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Buffer
from slaterank.model.parts import Export

_DOMINANT = 1e8


def earlier_backend(
    layout: Layout, export: Export, int8: bool, bias: PositionBias, threads: int | None
) -> tuple[Backend | None, PositionBias]:
    """And the position bias that goes with it. There is no backend for graphs of the current format."""
    graphs = export.graphs
    if "encode" in graphs:
        packed = PackedGraphs(layout, graphs, int8, threads)
        return packed, packed.position_bias
    if "states" not in graphs:
        return None, bias
    item_tower = (_tower_of_format_2 if "embed" in graphs else _tower_of_format_3)(layout, export, threads)
    return OnnxBackend(layout, item_tower, None, Graph(graphs["step"], threads), int8), bias


def check_quantisable(export: Export) -> None:
    if export.graphs.keys() & {"encode", "embed"}:
        raise ModelError("This export is of release 0.2 or earlier. For --int8, export the trained folder again.")


def _tower_of_format_3(layout: Layout, export: Export, threads: int | None) -> Callable[[Inputs], ItemStates]:
    """Scope went by group, so a page field's ids were looked up for every row unless its whole group was the page's."""
    mixed_groups = {field.group for field, scope in layout.scopes.items() if scope != "page"}
    by_row = {field.name for field in layout.fields_of("page") if field.group in mixed_groups}
    layout = copy(layout)
    by_row_lookups = {name: layout.lookups[name]._replace(per_page=False) for name in by_row & layout.lookups.keys()}
    layout.lookups = layout.lookups | by_row_lookups
    catalogue = Graph(export.graphs["catalogue"], threads) if "catalogue" in export.graphs else None
    return ItemGraphs(layout, Graph(export.graphs["states"], threads), catalogue, export.tables)


def _tower_of_format_2(layout: Layout, export: Export, threads: int | None) -> Callable[[Inputs], ItemStates]:
    """It has the id tables inside `embed`, whose results go to `states`."""
    graphs = export.graphs
    embed = Graph(graphs["embed"], threads)
    embed.check_widths(input_widths(layout))
    states = Graph(graphs["states"], threads)

    def item_tower(inputs: Inputs) -> ItemStates:
        embedded = dict(zip(("row", "pair_features", "rank_logits"), embed(inputs._asdict()), strict=True))
        return ItemStates(*states(embedded))

    return item_tower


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
        steps = [self._step({"states": probe, "cache": cache[:, :slot]}) for slot in range(layout.slots)]
        logits = np.vstack([of_slot[0] for of_slot, _ in steps])
        return (logits - logits[0]).astype(np.float64)
