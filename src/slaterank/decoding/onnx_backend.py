"""Exported graphs behind the engine's three calls."""

import numpy as np
import onnxruntime as ort

from slaterank.features.layout import Inputs

GRAPHS = ("encode", "shown", "step")


class OnnxBackend:
    def __init__(self, graphs: dict[str, bytes], int8: bool, threads: int | None = None) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or 0, 3
        options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen, and shapes vary
        options.add_session_config_entry("session.force_spinning_stop", "1")  # three sessions share the cores
        self._encode, self._shown, self._step = (
            ort.InferenceSession(graphs[name], options, providers=["CPUExecutionProvider"]) for name in GRAPHS
        )
        self.alone = int8  # activations are scaled per call
        self.cache_width = self._step.get_outputs()[1].shape[2]
        self._read = [port.name for port in self._encode.get_inputs()]

    def encode(self, inputs: Inputs) -> np.ndarray:
        return self._encode.run(None, {name: getattr(inputs, name) for name in self._read})[0]

    def shown(self, states: np.ndarray) -> np.ndarray:
        return self._shown.run(None, {"states": states})[0]

    def step(self, states: np.ndarray, cache: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits, entries = self._step.run(None, {"states": states, "cache": np.ascontiguousarray(cache)})
        return logits, entries
