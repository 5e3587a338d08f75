"""Exported graphs as a backend, on ONNX Runtime."""

import os
from collections.abc import Mapping

import numpy as np

from slaterank.decoding.backend import Embedded, ItemStates, KVCache, cache_widths
from slaterank.features.layout import Inputs, Layout
from slaterank.io.arrays import Buffer

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read when ONNX Runtime is first imported

import onnxruntime as ort

CACHE_PORTS = [f"cached_{name}" for name in KVCache._fields]


class Graph:
    """One session, which takes the inputs that it has and ignores the others."""

    def __init__(self, graph: Buffer, threads: int | None) -> None:
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen, and shapes vary
        options.add_session_config_entry("session.force_spinning_stop", "1")  # several sessions share the cores
        self.session = ort.InferenceSession(bytes(graph), options, providers=["CPUExecutionProvider"])
        self._ports = [port.name for port in self.session.get_inputs()]

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self.session.run(None, {name: np.ascontiguousarray(arrays[name]) for name in self._ports})


class OnnxBackend:
    def __init__(self, layout: Layout, graphs: Mapping[str, Buffer], int8: bool, threads: int | None = None) -> None:
        self.name = "onnx-int8" if int8 else "onnx"
        self.one_page_per_call = int8  # activations are scaled per call
        self.cache_widths = cache_widths(layout)
        sessions = (Graph(graphs[name], threads) for name in ("embed", "states", "shown", "step"))
        self._embed, self._item_states, self._shown, self._step = sessions

    def encode(self, inputs: Inputs) -> ItemStates:
        embedded = Embedded(*self._embed(inputs._asdict()))
        return ItemStates(*self._item_states(embedded._asdict()))

    def shown(self, states: ItemStates, rows: np.ndarray) -> np.ndarray:
        return self._shown(states.take(rows)._asdict())[0]

    def step(self, states: ItemStates, rows: np.ndarray, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        logits, *entries = self._step(states.take(rows)._asdict() | dict(zip(CACHE_PORTS, cache, strict=True)))
        return logits, KVCache(*entries)
