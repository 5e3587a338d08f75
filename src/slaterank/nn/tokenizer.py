"""From an item's inputs to its tokens."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn


class GroupEnergyNorm(nn.Module):
    """y_g = x_g / (ema_rms_g + eps) * scale_g, for consecutive groups of `dims` columns.

    One running number per group, not a norm per row: a row twice as long stays twice as long.
    """

    rms: Tensor
    widths: Tensor
    group_of_column: Tensor

    def __init__(self, dims: Sequence[int], momentum: float = 0.01, eps: float = 1e-6) -> None:
        super().__init__()
        self.dims = list(dims)
        self.momentum = momentum
        self.eps = eps
        self.scale = nn.Parameter(torch.ones(len(self.dims)))
        self.register_buffer("rms", torch.zeros(len(self.dims)))  # 0 until the group is seen to be other than zero
        self.register_buffer("widths", torch.tensor(self.dims), persistent=False)
        self.register_buffer(
            "group_of_column", torch.arange(len(dims)).repeat_interleave(self.widths), persistent=False
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., sum(dims)] -> the same. `mask` [...] is true for real rows, and false for padding."""
        return self.of_groups(x, range(len(self.dims)), None if mask is None else mask.bool())

    def of_groups(self, x: Tensor, groups: Sequence[int], counts: Tensor | None = None) -> Tensor:
        """For `x` that holds only these groups. `counts` [...] says how many real rows each of its rows stands for."""
        starts = [0, *accumulate(self.dims)]
        group_of = torch.cat([self.group_of_column[starts[group] : starts[group + 1]] for group in groups])
        if self.training:
            self._observe(x.detach(), group_of, counts)
        rms = torch.where(self.rms > 0, self.rms, 1.0)  # a group that was always zero passes unscaled
        return x * (self.scale / (rms + self.eps)).index_select(0, group_of)

    @torch.no_grad()
    def _observe(self, x: Tensor, group_of: Tensor, counts: Tensor | None) -> None:
        """A group that is absent from `x`, or all zero in it, keeps its running RMS."""
        squares = x.reshape(-1, x.shape[-1]).float().square()
        if counts is not None:
            counts = counts.reshape(-1, 1)
            squares = torch.where(counts > 0, squares * counts, 0)
        totals = squares.new_zeros(len(self.dims) + 1).index_add_(0, group_of, squares.sum(0))
        totals[-1:] += len(squares) if counts is None else counts.sum()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
        rms = (totals[:-1] / (totals[-1].clamp(min=1) * self.widths)).sqrt().to(self.rms.dtype)
        moved = torch.where(self.rms > 0, self.rms.lerp(rms, self.momentum), rms)
        self.rms.copy_(torch.where(rms > 0, moved, self.rms))


class TokenProjections(nn.Module):
    """A linear layer for each run of `dims` columns, to `tokens` tokens each."""

    def __init__(self, dims: Sequence[int], width: int, tokens: Sequence[int] | None = None) -> None:
        super().__init__()
        self.dims = list(dims)
        self.width = width
        self.tokens = list(tokens or [1] * len(dims))
        self.layers = nn.ModuleList(nn.Linear(dim, n * width) for dim, n in zip(self.dims, self.tokens, strict=True))

    def forward(self, x: Tensor, activation: Callable[[Tensor], Tensor], parts: Sequence[int] | None = None) -> Tensor:
        """[..., sum(dims)] -> [..., G, D], or the same for some `parts` alone.

        Each part is activated while it is still in the processor's cache.
        """
        parts = range(len(self.dims)) if parts is None else parts
        pieces = x.split([self.dims[part] for part in parts], -1)
        tokens = [activation(self.layers[part](piece)) for part, piece in zip(parts, pieces, strict=True)]
        return torch.cat(tokens, -1).unflatten(-1, (sum(self.tokens[part] for part in parts), self.width))

    def tokens_of(self, parts: Sequence[int]) -> list[int]:
        """Which of all the tokens these parts give."""
        part_of_token = np.repeat(np.arange(len(self.tokens)), self.tokens)
        return np.flatnonzero(np.isin(part_of_token, parts)).tolist()


class GroupTokenizer(nn.Module):
    """Per group: GroupEnergyNorm, a linear layer and SiLU. `tokens` says how many each group yields; 1 by default."""

    def __init__(
        self, dims: Sequence[int], width: int, tokens: Sequence[int] | None = None, energy_norm: bool = True
    ) -> None:
        super().__init__()
        self.norm = GroupEnergyNorm(dims) if energy_norm else None
        self.project = TokenProjections(dims, width, tokens)
        self.activation = nn.SiLU()

    def forward(self, x: Tensor | Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        """[..., sum(dims)], or one tensor per group -> [..., G, D]. `mask` [...] is true for real rows."""
        x = x if isinstance(x, Tensor) else torch.cat(list(x), -1)
        return self.project(self.norm(x, mask) if self.norm else x, self.activation)


class PartTokenizer(nn.Module):
    """One token per part, whatever the groups: `flat` has a single part, and `field` one per feature."""

    def __init__(self, groups: Sequence[int], parts: Sequence[int], width: int, energy_norm: bool, silu: bool) -> None:
        super().__init__()
        self.norm = GroupEnergyNorm(groups) if energy_norm else None
        self.project = TokenProjections(parts, width)
        self.activation = nn.SiLU() if silu else nn.Identity()
