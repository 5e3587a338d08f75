"""Choosing what runs an exported model: ONNX Runtime, with the compiled module wherever that can do the same."""

from __future__ import annotations

from typing import TYPE_CHECKING

from slaterank.decoding.item_graphs import ItemGraphs
from slaterank.decoding.native import library
from slaterank.decoding.native.backend import checked_backend
from slaterank.decoding.native.page import CompiledSearch
from slaterank.decoding.onnx_backend import Graph, OnnxBackend
from slaterank.decoding.scorer import Scorer
from slaterank.model.migrations.graphs import earlier_backend

if TYPE_CHECKING:
    from slaterank.model.ranker import Ranker


def open_exported(ranker: Ranker, threads: int | None) -> Scorer:
    export = ranker.export
    layout = ranker.encoder.layout
    record = ranker.record
    bias = ranker.position_bias
    assert export
    if record.graph_format:
        backend, bias = earlier_backend(record.graph_format, layout, export.graphs, record.int8, bias, threads)
    else:
        item_tower = ItemGraphs(layout, export.graphs, export.tables, threads)
        backend = OnnxBackend(layout, item_tower, Graph(export.graphs["step"], threads), record.int8)
    assert bias

    scorer = Scorer(backend, layout, bias, ranker.pair_effects)
    can_compile = record.int8 and export.step_weights and library.is_available()
    if can_compile and isinstance(backend, OnnxBackend):
        native = checked_backend(layout, backend, export.step_weights, ranker.sample_rows())
        if native:
            scorer.backend = native
            scorer.compiled_search = CompiledSearch(scorer, native)
    return scorer
