"""A linear layer's weights in 7 bits, laid out for linear.c, and the choice of its kernel."""

from functools import cache
from typing import Any

import numpy as np

from slaterank.decoding.native.library import Memory, call, library

_LEVELS = 63  # a weight's largest size
_CACHE_LINE = 64  # bytes


def quantised(memory: Memory, kernel: int, weight: np.ndarray, bias: np.ndarray) -> Any:
    """`weight` [outputs, inputs] as a `Linear`, with a scale per output."""
    compiled = library()
    outputs, inputs = weight.shape
    output_padding = -outputs % compiled.SPAN
    padded = np.pad(weight.astype(np.float32), ((0, output_padding), (0, -inputs % compiled.DEPTH)))
    scales = np.abs(padded).max(axis=1) / _LEVELS + 1e-30
    levels = np.rint(padded / scales[:, None])
    panels = levels.reshape(len(padded) // compiled.PANEL, compiled.PANEL, padded.shape[1] // 4, 4).swapaxes(1, 2)
    return memory.new(
        "Linear",
        kernel=kernel,
        inputs=inputs,
        outputs=outputs,
        weights=_aligned(panels),
        scales=scales,
        sums=levels.sum(axis=1) * scales,
        bias=np.pad(bias, (0, output_padding)),
    )


def apply_linear(kernel: int, weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    memory = Memory()
    layer = quantised(memory, kernel, weight, np.zeros(len(weight)))
    y = np.empty((len(x), len(weight)), np.float32)
    call("apply_linear", layer, memory.pointer("float", x), len(x), memory.pointer("float", y))
    return y


@cache
def best_kernel() -> int:
    """A wider kernel is used only once it has given exactly the AVX2 kernel's result here."""
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(40, 70))
    x = rng.normal(size=(7, 70))
    widest = library().best_kernel()
    is_same = np.array_equal(apply_linear(widest, weight, x), apply_linear(library().AVX2, weight, x))
    return widest if is_same else library().AVX2


def _aligned(levels: np.ndarray) -> np.ndarray:
    """As int8, from the start of a cache line. A load that spans two lines takes twice as long."""
    room = np.empty(levels.size + _CACHE_LINE, np.int8)
    start = -room.ctypes.data % _CACHE_LINE
    aligned = room[start : start + levels.size]
    aligned[:] = levels.ravel()
    return aligned
