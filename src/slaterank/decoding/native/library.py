"""Loading the compiled module, and the structures that its C files declare."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

KERNELS = {1: "avx2", 2: "vnni"}
_PANEL = 16
_DEPTH = 8
_LEVELS = 63  # outputs and inputs that are stored together, and a weight's largest size
_SPAN = 32  # outputs that a kernel computes at once
_CACHE_LINE = 64  # bytes


def _structure(name: str, *fields: tuple[str, Any]) -> Any:
    """Each of `fields` is some names with one type."""
    return type(
        name, (ctypes.Structure,), {"_fields_": [(own, kind) for names, kind in fields for own in names.split()]}
    )


Linear = _structure("Linear", ("kernel inputs outputs", c_int64), ("weights scales sums bias", c_void_p))
Norm = _structure("Norm", ("weight bias", c_void_p))
Layer = _structure(
    "Layer", ("attention_norm feed_norm", Norm), ("gate qkv out feed_in feed_out", Linear), ("distance_bias", c_void_p)
)
Field = _structure(
    "Field", ("form start size width bins", c_int64), ("table query_weight query_bias recency", c_void_p)
)
Embedder = _structure(
    "Embedder",
    ("numbers ids dense keys width field_count rank_column", c_int64),
    ("fields centre gain energy_factors rank_slopes number_columns vector_starts", c_void_p),
)
Decoder = _structure(
    "Decoder",
    ("width heads hidden layer_count targets residual gate_x gate_q gate_k gate_out", c_int64),
    ("keys numbers vector_count pair_width", c_int64),
    ("vector_sizes decays pair_weight pair_bias", c_void_p),
    ("relations_out", Linear),
    ("layers", c_void_p),
    ("norm", Norm),
    ("head_weight head_bias", c_void_p),
)
Tokenizer = _structure(
    "Tokenizer",
    ("inputs part_count has_silu", c_int64),
    ("tokens mixers", c_void_p),
    ("feed_norm norm", Norm),
    ("feed_in feed_out", Linear),
    ("head_weight head_bias", c_void_p),
)
Rule = _structure("Rule", ("form amount span key_width key_count", c_int64), ("keys per_slot", c_void_p))
PairTable = _structure("PairTable", ("size", c_int64), ("logits", c_void_p))
Scorer = _structure(
    "Scorer",
    ("tie logit_clip lasting_share decay headroom", c_double),
    ("bias_slots examined_slots reach table_count", c_int64),
    ("position_logits examination parents tables", c_void_p),
)
Page = _structure(
    "Page",
    ("candidates size shortlist depth rule_count has_pins", c_int64),
    ("value_weights categories pins is_pinned rules placed logits severity", c_void_p),
)
_ARGUMENTS = {
    "apply_linear": [c_void_p, c_void_p, c_int64, c_void_p],
    "embed": [c_void_p, c_void_p, c_void_p, c_int64, c_void_p],
    "item_states": [c_void_p, c_void_p, c_void_p, c_int64, c_void_p],
    "score_paths": [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64, c_void_p, c_void_p],
    "fill_page": [c_void_p, c_void_p, c_void_p, c_void_p],
}


class Memory:
    """Keeps alive what structures point to."""

    def __init__(self) -> None:
        self._kept: list[Any] = []

    def address(self, values: Any, dtype: Any = np.float32) -> int:
        array = np.ascontiguousarray(values, dtype)
        self._kept.append(array if array.flags.aligned else array.copy())
        return self._kept[-1].ctypes.data

    def structures(self, kind: Any, entries: Sequence[Any]) -> int:
        self._kept.append((kind * len(entries))(*entries))
        return ctypes.addressof(self._kept[-1])

    def linear(self, kernel: int, weight: np.ndarray, bias: np.ndarray) -> Any:
        """Quantise `weight` [outputs, inputs] with a scale per output, and lay it out in panels."""
        outputs, inputs = weight.shape
        padded = np.pad(weight.astype(np.float32), ((0, -outputs % _SPAN), (0, -inputs % _DEPTH)))
        scales = np.abs(padded).max(axis=1) / _LEVELS + 1e-30
        levels = np.rint(padded / scales[:, None])
        panels = levels.reshape(-1, _PANEL, padded.shape[1] // 4, 4).swapaxes(1, 2)
        floats = (scales, levels.sum(axis=1) * scales, np.pad(bias, (0, -outputs % _SPAN)))
        return Linear(kernel, inputs, outputs, self._aligned(panels), *map(self.address, floats))

    def _aligned(self, levels: np.ndarray) -> int:
        """As int8, from the start of a cache line. A load that spans two lines takes twice as long."""
        self._kept.append(room := np.empty(levels.size + _CACHE_LINE, np.int8))
        start = -room.ctypes.data % _CACHE_LINE
        room[start : start + levels.size] = levels.ravel()
        return room.ctypes.data + start


@cache
def library() -> Any:
    """None where it was not built, or where the processor lacks AVX2."""
    spec = find_spec(f"{__package__}.compiled")
    if spec is None or spec.origin is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    if not loaded.best_kernel():
        return None
    for name, types in _ARGUMENTS.items():
        getattr(loaded, name).argtypes = types
    return loaded


def is_available() -> bool:
    return os.environ.get("SLATERANK_NATIVE") != "0" and library() is not None


def pointers(arrays: Sequence[np.ndarray]) -> Any:
    """A tuple of arrays, such as `ItemStates`, as a C structure of pointers. It does not keep them alive."""
    return (c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])


def call(function: str, *arguments: Any) -> None:
    """Structures go by reference."""
    passed = (ctypes.addressof(own) if isinstance(own, ctypes.Structure) else own for own in arguments)
    if not getattr(library(), function)(*passed):
        raise MemoryError


def apply_linear(kernel: int, weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    memory = Memory()
    y = np.empty((len(x), len(weight)), np.float32)
    call("apply_linear", memory.linear(kernel, weight, np.zeros(len(weight))), memory.address(x), len(x), y.ctypes.data)
    return y


@cache
def best_kernel() -> int:
    """A wider kernel is used only once it has given exactly the AVX2 kernel's result here."""
    rng = np.random.default_rng(0)
    best = int(library().best_kernel())
    weight = rng.normal(size=(40, 70))
    x = rng.normal(size=(7, 70))
    return best if np.array_equal(apply_linear(best, weight, x), apply_linear(1, weight, x)) else 1
