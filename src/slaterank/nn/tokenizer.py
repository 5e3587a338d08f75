"""From an item's inputs to its tokens."""

from collections.abc import Callable, Sequence
from typing import cast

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
        group_of_column = torch.arange(len(dims)).repeat_interleave(self.widths)
        self.register_buffer("group_of_column", group_of_column, persistent=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., sum(dims)] -> the same. `mask` [...] is true for real rows, and false for padding."""
        if self.training:
            squares = x.detach().reshape(-1, x.shape[-1]).float().square()
            if mask is not None:
                squares = torch.where(mask.bool().reshape(-1, 1), squares, 0)
            of_groups = squares.new_zeros(len(self.dims)).index_add_(0, self.group_of_column, squares.sum(0))
            self.observe(of_groups, len(squares) if mask is None else mask.bool().sum())
        return x * self.factors().index_select(0, self.group_of_column)

    def factors(self) -> Tensor:
        """[groups]: what each is multiplied by."""
        rms = torch.where(self.rms > 0, self.rms, 1.0)  # a group that was always zero passes unscaled
        return self.scale / (rms + self.eps)

    @torch.no_grad()
    def observe(self, squares: Tensor, rows: Tensor | int) -> None:
        """Take in each group's sum of squares over so many real rows. One that is all zero keeps its running RMS."""
        totals = nn.functional.pad(squares, (0, 1))
        totals[-1:] += rows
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

    @property
    def linears(self) -> Sequence[nn.Linear]:
        return cast(Sequence[nn.Linear], self.layers)

    def forward(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """[..., sum(dims)] -> [..., G, D]"""
        tokens = [activation(layer(piece)) for layer, piece in zip(self.layers, x.split(self.dims, -1), strict=True)]
        return torch.cat(tokens, -1).unflatten(-1, (sum(self.tokens), self.width))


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
