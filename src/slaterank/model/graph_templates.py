"""Graphs without their weights. A layout is traced once, and each night's weights are then put in within a second."""

import contextlib
import hashlib
import io
import logging
import warnings
from collections.abc import Iterator
from importlib.metadata import version

import numpy as np
import onnx

from slaterank.decoding.onnx_backend import folded
from slaterank.features.layout import Inputs
from slaterank.io.arrays import Arrays, Buffer, arrays_of, arrays_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.io.storage import Place
from slaterank.nn.network import Network

_WEIGHT_PREFIX = "network."  # of the inputs that stand for weights


def graphs_of(network: Network, weights: Arrays, sample: Inputs, kept_in: Place | None = None) -> dict[str, Buffer]:
    """`kept_in` is a folder of templates. One that is missing or damaged is traced, and kept there."""
    file = kept_in and template_file(kept_in, network)
    templates = file and _read(file)
    if not templates:
        from slaterank.model.tracing import trace

        templates = trace(network, sample)
        if file:
            data = arrays_to_bytes({name: np.frombuffer(graph, np.uint8) for name, graph in templates.items()})
            write_bytes(file, hashlib.sha256(data).digest() + data)
    return {name: _with_weights(template, weights) for name, template in templates.items()}


def template_file(folder: Place, network: Network) -> Place:
    """It is named by all that the graphs depend on. The id tables' lengths are not among that."""
    layout = network.layout
    fields = (layout.scopes, layout.above_keys, layout.above_numbers, layout.above_vectors, layout.upstream_rank)
    lookups = (layout.lookups, layout.page_factors, layout.item_factors, [dim for _, dim in layout.tables.values()])
    versions = [version(name) for name in ("slaterank", "torch", "onnxscript")]
    described = f"{versions}{layout.config.model}{len(layout.targets)}{fields}{lookups}"
    return folder / f"{hashlib.sha256(described.encode()).hexdigest()[:16]}.graphs"


def _read(file: Place) -> dict[str, Buffer] | None:
    stored = file.read_bytes() if file.is_file() else b""
    checksum, data = stored[:32], stored[32:]
    is_whole = checksum == hashlib.sha256(data).digest()
    return {name: array.tobytes() for name, array in arrays_of(data).items()} if is_whole else None


def _with_weights(template: Buffer, weights: Arrays) -> bytes:
    """What depends on the weights alone is folded, or a scope's share of the mixer could not be quantised."""
    model = onnx.load_from_string(bytes(template))
    for port in [port for port in model.graph.input if port.name.startswith(_WEIGHT_PREFIX)]:
        model.graph.input.remove(port)
        weight = weights[port.name.removeprefix(_WEIGHT_PREFIX)]
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, port.name))
    return folded(model.SerializeToString())


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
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
