"""Where a training step multiplies in bfloat16. Weights, the loss and all scoring stay in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

NARROWEST = 256  # width, on a CPU. In a narrower network the conversions cost about as much as the products gain
SMALLEST_WEIGHT = 128 * 128  # the same holds of a layer with fewer weights
_SIZES_PER_DOUBLING = 8  # so padding adds at most an eighth to the rows
_SMALLEST_PADDING_STEP = 32


def mixed_precision(device: torch.device, width: int) -> AbstractContextManager[Any]:
    """The context for a forward pass. It uses bfloat16 only where the hardware has it."""
    if device.type == "cuda":
        return torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_bf16_supported(including_emulation=False))
    if width >= NARROWEST and torch.cpu.get_capabilities().get("avx512_bf16"):
        return Bfloat16Linears()
    return nullcontext()


class Bfloat16Linears(TorchFunctionMode):
    """Runs the large linear layers in bfloat16, with their rows padded to one of a few sizes.

    On a CPU, oneDNN compiles and caches a kernel for each shape, and batches of whole pages have many shapes.
    Under `torch.autocast` the compiling can take longer than the step, and the cache can grow to 1 GB.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is F.linear and not keywords and arguments[1].numel() >= SMALLEST_WEIGHT:
            return _padded_linear(*arguments)
        return function(*arguments, **(keywords or {}))


def padded_size(rows: int) -> int:
    power_of_two = 1 << (rows.bit_length() - 1)
    step = max(power_of_two // _SIZES_PER_DOUBLING, _SMALLEST_PADDING_STEP)
    return rows + -rows % step


def _padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x.flatten(0, -2).bfloat16()
    padded = F.pad(rows, (0, 0, 0, padded_size(len(rows)) - len(rows)))
    product = F.linear(padded, weight.bfloat16(), None if bias is None else bias.bfloat16())
    return product[: len(rows)].float().unflatten(0, x.shape[:-1])
