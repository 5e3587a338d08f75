"""A trained model as ONNX graphs, id tables and the compiled module's weights; and those graphs in int8."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch

from slaterank.decoding.native.weights import NORM_EPSILON
from slaterank.decoding.torch_backend import TorchBackend
from slaterank.io.arrays import Arrays, Buffer
from slaterank.io.storage import Place
from slaterank.model.export_check import check_export
from slaterank.model.graph_templates import graphs_of, quiet_libraries
from slaterank.model.migrations.graphs import check_quantisable
from slaterank.model.parts import Export
from slaterank.model.ranker import Ranker
from slaterank.nn.network import Network
from slaterank.nn.relations import LIKENESS_SCALE
from slaterank.nn.tables import id_tables

log = logging.getLogger(__name__)

SMALLEST_INT8 = 4_096  # weights; below this, quantising the input costs more than it saves
# In int8 a row's result depends on the others, and an item's cached share must not.
_KEPT_FLOAT = "catalogue"
_STEP_MODULES = ("decoder", "head", "relations")


def export(ranker: Ranker, int8: bool = False, templates: Place | None = None) -> Ranker:
    """`templates` is a folder that keeps traced graphs from one export to the next."""
    exported = ranker
    backend = ranker.scorer.backend
    if ranker.training and isinstance(backend, TorchBackend):
        network = backend.network
        tables = {table.name: ranker.training.weights[name] for name, table in id_tables(network).items()}
        graphs = graphs_of(network, ranker.training.weights, ranker.sample_rows(), templates)
        parts = Export(graphs, tables, step_weights(network))
        exported = replace(ranker, training=None, export=parts)
        check_export(ranker, exported)
    if int8 and not ranker.record.int8:
        assert exported.export
        check_quantisable(exported.export)
        log.info("Quantising to int8.")
        with quiet_libraries():
            floats = exported.export.graphs
            graphs = {name: graph if name == _KEPT_FLOAT else _quantise(graph) for name, graph in floats.items()}
        record = ranker.record.model_copy(update={"int8": True})
        exported = replace(exported, export=replace(exported.export, graphs=graphs), record=record)
        check_export(ranker, exported)
    return exported


def step_weights(network: Network) -> Arrays:
    """All that `Network.step` uses. Large matrices are in float16, which is ample for a network that runs in 7 bits."""
    if not network.decoder.layers:
        return {}
    chosen = {name: weight for name, weight in network.state_dict().items() if name.partition(".")[0] in _STEP_MODULES}
    chosen[NORM_EPSILON] = torch.tensor([network.decoder.norm.eps])
    if relations := network.relations:
        is_likeness = torch.arange(relations.pair.in_features) < relations.likenesses
        chosen["relations.pair.weight"] = (relations.pair.weight * torch.where(is_likeness, LIKENESS_SCALE, 1)).T
        chosen["relations.decays"] = relations.decays
    arrays = {name: tensor.detach().numpy() for name, tensor in chosen.items()}
    large = [name for name, array in arrays.items() if array.ndim > 1 and array.size >= SMALLEST_INT8]
    return arrays | {name: arrays[name].astype(np.float16) for name in large}


def _quantise(graph: Buffer) -> bytes:
    """Only plain matrices are quantised. ONNX Runtime has no scale per channel for a mixer's stack of them."""
    from onnxruntime.quantization import QuantType, quantize_dynamic  # after `onnx_backend` has turned telemetry off

    proto = onnx.load_from_string(bytes(graph))
    matrices = [tensor for tensor in proto.graph.initializer if len(tensor.dims) == 2]
    large = {matrix.name for matrix in matrices if np.prod(matrix.dims) >= SMALLEST_INT8}
    products = [node for node in proto.graph.node if node.op_type in ("MatMul", "Gemm")]
    spared = [node.name for node in products if node.input[1] not in large]
    del proto.graph.value_info[:]  # the quantiser transposes weights, and would trip over their recorded shapes
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(
            proto,
            path := Path(folder) / "int8.onnx",
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=[*spared, *(f"{name}_MatMul" for name in spared)],
            per_channel=True,
            reduce_range=True,  # else AVX2 saturates, and a row's error depends strongly on the others
            weight_type=QuantType.QInt8,
        )
        return path.read_bytes()
