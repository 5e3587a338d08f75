"""Exported graphs as a backend, on ONNX Runtime."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from slaterank.decoding.backend import ItemStates, KVCache, cache_widths, shown_by_steps
from slaterank.errors import ModelError
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Buffer

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read when ONNX Runtime is first imported

import onnxruntime as ort

CACHE_PORTS = [f"cached_{name}" for name in KVCache._fields]
_ERRORS_ONLY = 3


class Graph:
    """One session, which takes the inputs that it has and ignores the others."""

    def __init__(self, graph: Buffer, threads: int | None) -> None:
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = _ERRORS_ONLY
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen, and shapes vary
        options.add_session_config_entry("session.force_spinning_stop", "1")  # several sessions share the cores
        self.session = ort.InferenceSession(bytes(graph), options, providers=["CPUExecutionProvider"])
        self.ports: dict[str, list[int | str]] = {port.name: port.shape for port in self.session.get_inputs()}
        self.outputs: list[str] = [port.name for port in self.session.get_outputs()]

    def check_widths(self, widths: Mapping[str, int]) -> None:
        """Refuse a graph that was traced for inputs of other widths."""
        for name, width in widths.items():
            if name in self.ports and self.ports[name][-1] != width:
                raise ModelError(
                    f"its graphs do not fit its config: they take {self.ports[name][-1]} columns of `{name}`,"
                    f" and the config gives {width}. Only `rank` may be edited."
                )

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self.session.run(self.outputs, {name: np.ascontiguousarray(arrays[name]) for name in self.ports})


class OnnxBackend:
    def __init__(
        self,
        layout: Layout,
        item_tower: Callable[[Inputs], ItemStates],
        first_layer: Graph | None,
        step: Graph,
        int8: bool,
    ) -> None:
        self.name = "onnx-int8" if int8 else "onnx"
        self.one_page_per_call = int8  # activations are scaled per call
        self.cache_widths = cache_widths(layout)
        self.item_tower = item_tower
        self._first_layer = first_layer
        self._step = step
        step.check_widths(dict(zip(CACHE_PORTS, self.cache_widths, strict=True)))

    def encode(self, inputs: Inputs) -> ItemStates:
        states = self.item_tower(inputs)
        if not self._first_layer:
            return states
        query, key, value, out_gate = self._first_layer({"vector": states.vector})
        return states._replace(query=query, key=key, value=value, out_gate=out_gate)

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return shown_by_steps(self, states, rows)

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        logits, *entries = self._step(states.take(rows)._asdict() | dict(zip(CACHE_PORTS, cache, strict=True)))
        return logits, KVCache(*entries)


def input_widths(layout: Layout) -> dict[str, int]:
    return {name: array.shape[1] for name, array in layout.blank(0)._asdict().items()}


def folded(graph: bytes) -> bytes:
    """With all that is constant computed, by the optimisations that hold on any processor."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    options.log_severity_level = _ERRORS_ONLY
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder) / "folded.onnx")
        ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()
