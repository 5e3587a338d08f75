"""Loading the compiled decoder, and the structures that `native_decoder.c` declares."""

import ctypes
import os
from ctypes import c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

KERNELS = {1: "avx2", 2: "vnni"}
_PANEL, _DEPTH, _LEVELS = 16, 8, 63  # outputs and inputs that are stored together, and a weight's largest size


def _structure(name: str, *fields: tuple[str, Any]) -> Any:
    """Each of `fields` is some names with one type."""
    return type(
        name, (ctypes.Structure,), {"_fields_": [(own, kind) for names, kind in fields for own in names.split()]}
    )


Linear = _structure("Linear", ("inputs outputs", c_int64), ("weights scales sums bias", c_void_p))
Norm = _structure("Norm", ("weight bias", c_void_p))
Layer = _structure(
    "Layer", ("attention_norm feed_norm", Norm), ("gate qkv out feed_in feed_out", Linear), ("distance_bias", c_void_p)
)
States = _structure("States", ("vector query key value out_gate pair_features pointwise", c_void_p))
Decoder = _structure(
    "Decoder",
    ("kernel width heads hidden layer_count targets residual gate_x gate_q gate_k gate_out", c_int64),
    ("keys numbers vector_count pair_width", c_int64),
    ("vector_sizes decays pair_weight pair_bias", c_void_p),
    ("relations_out", Linear),
    ("layers", c_void_p),
    ("norm", Norm),
    ("head_weight head_bias", c_void_p),
)


class Memory:
    """Keeps alive the arrays that structures point to."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def address(self, values: Any, dtype: Any = np.float32) -> int:
        self._arrays.append(np.array(values, dtype, order="C"))
        return self._arrays[-1].ctypes.data

    def linear(self, weight: np.ndarray, bias: np.ndarray) -> Any:
        """Quantise `weight` [outputs, inputs] with a scale per output, and lay it out in panels."""
        outputs, inputs = weight.shape
        padded = np.pad(weight.astype(np.float32), ((0, -outputs % _PANEL), (0, -inputs % _DEPTH)))
        scales = np.abs(padded).max(axis=1) / _LEVELS + 1e-30
        levels = np.rint(padded / scales[:, None])
        panels = levels.reshape(-1, _PANEL, padded.shape[1] // 4, 4).swapaxes(1, 2)
        floats = (scales, levels.sum(axis=1) * scales, np.pad(bias, (0, -outputs % _PANEL)))
        return Linear(inputs, outputs, self.address(panels, np.int8), *map(self.address, floats))


@cache
def library() -> Any:
    """None where it was not built, or where the processor lacks AVX2."""
    spec = find_spec(f"{__package__}.native_decoder")
    if spec is None or spec.origin is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    if not loaded.best_kernel():
        return None
    loaded.step.argtypes = [c_void_p] * 3 + [c_int64] * 2 + [c_void_p] * 3 + [c_int64] * 2 + [c_void_p] * 3
    loaded.apply_linear.argtypes = [c_int64, c_void_p, c_void_p, c_int64, c_void_p]
    return loaded


def is_available() -> bool:
    return os.environ.get("SLATERANK_NATIVE") != "0" and library() is not None


def apply_linear(kernel: int, layer: Any, x: np.ndarray) -> np.ndarray:
    x, y = np.ascontiguousarray(x, np.float32), np.empty((len(x), layer.outputs), np.float32)
    if not library().apply_linear(kernel, ctypes.addressof(layer), x.ctypes.data, len(x), y.ctypes.data):
        raise MemoryError
    return y


@cache
def best_kernel() -> int:
    """A wider kernel is used only once it has given exactly the AVX2 kernel's result here."""
    rng, memory, best = np.random.default_rng(0), Memory(), int(library().best_kernel())
    layer, x = memory.linear(rng.normal(size=(40, 70)), np.zeros(40)), rng.normal(size=(7, 70))
    return best if np.array_equal(apply_linear(best, layer, x), apply_linear(1, layer, x)) else 1
