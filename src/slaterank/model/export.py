"""A trained model as ONNX graphs, and for int8 the compiled module's weights."""

import contextlib
import gc
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config

from slaterank.decoding.backend import cache_widths
from slaterank.decoding.onnx_backend import CACHE_PORTS
from slaterank.decoding.torch_backend import TorchBackend
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs
from slaterank.io.arrays import Arrays, Buffer
from slaterank.model.export_check import check_export
from slaterank.model.ranker import Ranker
from slaterank.model.sample import sample_rows
from slaterank.nn.network import Embedded, ItemStates, KVCache, Network
from slaterank.nn.relations import LIKENESS_SCALE

log = logging.getLogger(__name__)

_GRAPH_BYTES = 2_000_000_000  # protobuf's limit
SMALLEST_INT8 = 4_096  # weights; below this, quantising the input costs more than it saves
_MANY_FIELDS = 300


class _Call(nn.Module):
    """One of the network's calls, on flat lists of tensors."""

    def __init__(self, network: Network, method: str) -> None:
        super().__init__()
        self.network = network
        self.method = method

    def forward(self, arrays: list[Tensor]) -> Any:
        if self.method == "embed":
            outputs = list(self.network.embed(*arrays))
        elif self.method == "states":
            outputs = list(self.network.item_states(Embedded(*arrays)))
        else:
            states = ItemStates(*arrays[: len(ItemStates._fields)])
            cache = arrays[len(ItemStates._fields) :]
            logits, entries = self.network.step(states, KVCache(*cache)) if cache else (self.network.shown(states), ())
            outputs = [logits, *entries]
        return [output.clone() for output in outputs]  # an output may not be an input, or another output


def export(ranker: Ranker, int8: bool = False) -> Ranker:
    exported = ranker
    backend = ranker.scorer.backend
    if ranker.training and isinstance(backend, TorchBackend):
        if sum(array.nbytes for array in ranker.training.weights.values()) > _GRAPH_BYTES:
            raise ModelError("The weights are over ONNX's limit of 2 GB. Lower a feature's max_ids or dim.")
        graphs = _trace(backend.network, sample_rows(ranker))
        exported = replace(ranker, training=None, graphs=graphs, native_weights=_native_weights(backend.network))
        check_export(ranker, exported)
    if int8 and not ranker.record.int8:
        log.info("Quantising to int8.")
        with _quiet():
            graphs = {name: own if name == "embed" else _quantise(own) for name, own in exported.graphs.items()}
        exported = replace(exported, graphs=graphs, record=ranker.record.model_copy(update={"int8": True}))
        check_export(ranker, exported)
    return exported


def _native_weights(network: Network) -> Arrays:
    """Large matrices are in float16, which is ample for a network that runs in 7 bits."""
    if not network.decoder.layers:
        return {}
    modules = ["embedder", "extrapolation", "decoder", "head", "relations"]
    if network.layout.config.model.mixer == "linear":
        modules += ["tokenizer", "mixer", "pointwise"]
    chosen = {name: own for name, own in network.state_dict().items() if name.partition(".")[0] in modules}
    norm = network.tokenizer.norm
    chosen["embedder.energy_factors"] = norm.factors() if norm else torch.ones(sum(network.parts.values()))
    if relations := network.relations:
        scales = torch.where(torch.arange(relations.pair.in_features) < relations.likenesses, LIKENESS_SCALE, 1)
        chosen |= {"relations.pair.weight": (relations.pair.weight * scales).T, "relations.decays": relations.decays}
    arrays = {name: tensor.detach().numpy() for name, tensor in chosen.items()}
    large = [name for name, array in arrays.items() if array.ndim > 1 and array.size >= SMALLEST_INT8]
    return arrays | {name: arrays[name].astype(np.float16) for name in large}


def _trace(network: Network, sample: Inputs) -> dict[str, Buffer]:
    """Every dynamic size is traced at 2 or more, since 0 and 1 would be frozen."""
    inputs = [torch.from_numpy(array) for array in sample.take(np.arange(6) % len(sample.ids))]
    with torch.no_grad():
        embedded = list(network.embed(*inputs))
        states = [part.unflatten(0, (2, 3)).clone() for part in network.encode(*inputs)]
    cache = [torch.zeros(2, 5, width) for width in cache_widths(network.layout)]
    slow = " With so many inputs, it can take a minute." * (len(network.layout.fields) > _MANY_FIELDS)
    calls: dict[str, tuple[list[Tensor], Sequence[str], Sequence[str]]] = {
        "embed": (inputs, Inputs._fields, Embedded._fields),
        "states": (embedded, Embedded._fields, [f"item_{name}" for name in ItemStates._fields]),
        "shown": (states, ItemStates._fields, ["logits"]),
        "step": (
            [*states, *cache],
            [*ItemStates._fields, *CACHE_PORTS],
            ["logits", *(f"new_{name}" for name in KVCache._fields)],
        ),
    }
    graphs: dict[str, Buffer] = {}
    for at, (name, call) in enumerate(calls.items(), 1):
        log.info(f"Tracing graph {at} of {len(calls)}, `{name}`.{slow * (name == 'embed')}")
        with _quiet(), _fast_tracing():
            graphs[name] = _graph(network, name, *call)
    return graphs


def _graph(network: Network, method: str, arrays: list[Tensor], inputs: Sequence[str], outputs: Sequence[str]) -> bytes:
    shapes = [dict.fromkeys(range(array.ndim - 1), torch.export.Dim.AUTO) for array in arrays]
    call = _Call(network, method).eval()
    program = torch.onnx.export(
        call, (arrays,), input_names=list(inputs), output_names=list(outputs), dynamic_shapes=(shapes,), verbose=False
    )
    assert program
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.input, *proto.graph.output):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    return proto.SerializeToString()


def _quantise(graph: Buffer) -> bytes:
    """Only plain matrices are quantised. ONNX Runtime has no scale per channel for a mixer's stack of them."""
    from onnxruntime.quantization import QuantType, quantize_dynamic  # after `onnx_backend` has turned telemetry off

    proto = onnx.load_from_string(bytes(graph))
    large = {
        tensor.name
        for tensor in proto.graph.initializer
        if len(tensor.dims) == 2 and np.prod(tensor.dims) >= SMALLEST_INT8
    }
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


@contextlib.contextmanager
def _fast_tracing() -> Iterator[None]:
    """Garbage collection takes a fifth of a trace. With symbolic sizes, the fake tensors' cache loses as much."""
    was_collecting = gc.isenabled()
    has_cache = hasattr(dynamo_config, "fake_tensor_cache_enabled")  # it is not a public setting
    gc.disable()
    try:
        with dynamo_config.patch({"fake_tensor_cache_enabled": False} if has_cache else {}):
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser warn of things that no user can act on."""
    loggers = [logging.getLogger(name) for name in ("", "torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    handlers = list(loggers[0].handlers)
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        loggers[0].handlers = handlers
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
