"""Choosing what runs an exported model: ONNX Runtime, with the compiled module wherever that can do the same."""

from functools import partial

from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.position_bias import PositionBias
from slaterank.decoding.item_graphs import ItemGraphs
from slaterank.decoding.native import library
from slaterank.decoding.native.backend import checked_backend
from slaterank.decoding.native.page import CompiledSearch
from slaterank.decoding.onnx_backend import Graph, OnnxBackend
from slaterank.decoding.scorer import Scorer
from slaterank.features.layout import Inputs, Layout
from slaterank.model.migrations.graphs import earlier_backend
from slaterank.model.parts import Export, Record


def open_exported(
    export: Export,
    record: Record,
    layout: Layout,
    bias: PositionBias,
    pair_effects: PairEffects,
    sample: Inputs,
    threads: int | None,
) -> Scorer:
    """The compiled module is used only if it scores the `sample` as the graphs do."""
    backend, bias = earlier_backend(layout, export, record.int8, bias, threads)
    if backend is None:
        graphs = {name: Graph(graph, threads) for name, graph in export.graphs.items()}
        item_tower = ItemGraphs(layout, graphs["tower"], graphs.get("catalogue"), export.tables)
        backend = OnnxBackend(layout, item_tower, graphs.get("first-layer"), graphs["step"], record.int8)

    scorer = Scorer(backend, layout, bias, pair_effects)
    can_compile = record.int8 and export.step_weights and library.is_available()
    if can_compile and isinstance(backend, OnnxBackend):
        native = checked_backend(layout, backend, export.step_weights, sample)
        if native:
            scorer.backend = native
            scorer.compile_search = partial(CompiledSearch, backend=native)
    return scorer
