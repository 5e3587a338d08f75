"""A trained model as ONNX graphs, checked against PyTorch."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from slaterank.decoding.backend import Backend, probabilities
from slaterank.decoding.onnx_backend import OnnxBackend
from slaterank.decoding.torch_backend import TorchBackend
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.model.model import Model
from slaterank.model.parts import Parts
from slaterank.nn.network import Network

log = logging.getLogger(__name__)

_GRAPH_BYTES = 2_000_000_000  # protobuf's limit
_LARGEST_ERROR, _MEAN_INT8_ERROR = 1e-4, 0.02  # in probability
_SMALLEST_INT8 = 4_096  # weights; below this, quantising the input costs more than it saves


class _Call(nn.Module):
    def __init__(self, network: Network, method: str) -> None:
        super().__init__()
        self.network, self.method = network, method

    def forward(self, arrays: list[Tensor]) -> Any:
        return getattr(self.network, self.method)(*arrays)


def export(model: Model, int8: bool = False) -> Model:
    parts, layout = model._parts, model._encoder.layout
    if sum(array.nbytes for array in parts.weights.values()) > _GRAPH_BYTES:
        raise ModelError("The weights are over ONNX's limit of 2 GB. Lower a feature's max_ids or dim.")
    reference = model._backend
    with _quiet():
        graphs = _trace(reference.network, layout) if isinstance(reference, TorchBackend) else parts.graphs
        _check(reference, OnnxBackend(graphs, False), layout, int8=False)
        if int8 and not parts.record.int8:
            graphs = {name: _quantise(graph) for name, graph in graphs.items()}
            _check(reference, OnnxBackend(graphs, True), layout, int8=True)
    record = parts.record.model_copy(update={"int8": int8 or parts.record.int8})
    return Model(Parts(parts.encoder, record, graphs=graphs), threads=model._threads)


def _trace(network: Network, layout: Layout) -> dict[str, bytes]:
    """Every dynamic size is traced at 2 or more, since 0 and 1 would be frozen."""
    inputs = [torch.from_numpy(array) for array in _probe(layout, 6)]
    with torch.no_grad():
        states = network.encode(*inputs).unflatten(0, (2, 3))
    cache = torch.zeros(2, 5, network.cache_width)
    return {
        "encode": _graph(network, "encode", inputs, Inputs._fields, ["states"], 1),
        "shown": _graph(network, "shown", [states], ["states"], ["logits"], 2),
        "step": _graph(network, "step", [states, cache], ["states", "cache"], ["logits", "entries"], 2),
    }


def _graph(
    network: Network, method: str, arrays: list[Tensor], names: Sequence[str], outputs: list[str], dynamic_axes: int
) -> bytes:
    shapes = [dict.fromkeys(range(dynamic_axes), torch.export.Dim.DYNAMIC) for _ in arrays]
    program = torch.onnx.export(
        _Call(network, method).eval(),
        (arrays,),
        input_names=list(names),
        output_names=outputs,
        dynamic_shapes=(shapes,),
        verbose=False,
    )
    assert program
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.input, *proto.graph.output):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return proto.SerializeToString()


def _quantise(graph: bytes) -> bytes:
    proto = onnx.load_from_string(graph)
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in proto.graph.initializer}
    products = [node for node in proto.graph.node if node.op_type in ("MatMul", "Gemm")]
    small = [node.name for node in products if sizes.get(node.input[1], 0) < _SMALLEST_INT8]
    del proto.graph.value_info[:]  # the quantiser transposes weights, and would trip over their recorded shapes
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(
            proto,
            path := Path(folder) / "int8.onnx",
            op_types_to_quantize=["MatMul"],
            nodes_to_exclude=[*small, *(f"{name}_MatMul" for name in small)],
            per_channel=True,
            reduce_range=True,  # else AVX2 saturates, and a row's error depends strongly on the others
            weight_type=QuantType.QInt8,
        )
        return path.read_bytes()


def _probe(layout: Layout, rows: int) -> Inputs:
    """Plausible inputs, with missing values and repeated keys among them."""
    rng, inputs = np.random.default_rng(rows), layout.blank(rows)
    inputs.numbers[:] = np.where(rng.random(inputs.numbers.shape) < 0.05, -1, rng.random(inputs.numbers.shape))
    inputs.dense[:, : layout.first_derived] = rng.normal(size=(rows, layout.first_derived))
    inputs.keys[:] = rng.integers(8, size=inputs.keys.shape)
    for field in layout.fields:
        if field.table:
            inputs.ids[:, field.columns] = -np.sort(
                -rng.integers(layout.tables[field.table][0], size=(rows, field.size))
            )
        elif field.form == "vector":
            inputs.dense[:, field.columns.stop - 1] = 0
    return inputs


def _check(reference: Backend, exported: Backend, layout: Layout, int8: bool) -> None:
    def scores(engine: Backend) -> np.ndarray:
        logits = []
        for pages, items in ((1, 1), (3, 11), (1, 40)):
            states = engine.encode(_probe(layout, pages * items)).reshape(pages, items, -1)
            logits.append(engine.shown(states))
            cache = np.zeros((pages, 0, engine.cache_width), np.float32)
            for slot in range(min(items, 11)):
                step, entries = engine.step(np.ascontiguousarray(states[:, slot:]), cache)
                cache = np.concatenate([cache, entries[:, :1]], axis=1)
                logits.append(step)
        return probabilities(np.concatenate([part.ravel() for part in logits]), funnel=False)

    errors = np.abs(scores(reference) - scores(exported))
    if not (errors.mean() <= _MEAN_INT8_ERROR if int8 else errors.max() <= _LARGEST_ERROR):
        fix = "Export without --int8." if int8 else "Check the library versions against constraints.txt."
        raise ModelError(f"The export's probabilities differ from PyTorch's by up to {errors.max():.2g}. {fix}")
    log.info(f"{'int8' if int8 else 'float32'} graphs: probabilities within {errors.max():.1g} of the model's.")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser warn of things that no user can act on."""
    loggers = [logging.getLogger(name) for name in ("", "torch.onnx", "onnxscript", "onnx_ir")]
    levels, handlers = [logger.level for logger in loggers], list(loggers[0].handlers)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        loggers[0].handlers = handlers
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
