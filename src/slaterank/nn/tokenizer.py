"""From an item's inputs to its tokens."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn


class GroupEnergyNorm(nn.Module):
    """y_g = x_g / (ema_rms_g + eps) * scale_g, for consecutive groups of `dims` columns.

    One running number per group, not a norm per row: a row twice as long stays twice as long.
    """

    rms: Tensor
    group_of: Tensor

    def __init__(self, dims: Sequence[int], momentum: float = 0.01, eps: float = 1e-6) -> None:
        super().__init__()
        self.dims = list(dims)
        self.momentum = momentum
        self.eps = eps
        self.scale = nn.Parameter(torch.ones(len(self.dims)))
        self.register_buffer("rms", torch.zeros(len(self.dims)))  # 0 until the group is seen to be other than zero
        group_of = torch.repeat_interleave(torch.tensor(self.dims))
        self.register_buffer("group_of", group_of, persistent=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., sum(dims)] -> the same. `mask` [...] is true for real rows, and false for padding."""
        if self.training:
            self._observe(x.detach() if mask is None else x.detach()[mask.bool()])
        return x * self.factors()

    def factors(self) -> Tensor:
        """[sum(dims)]: what each column is multiplied by."""
        rms = torch.where(self.rms > 0, self.rms, 1.0)  # a group that was always zero passes unscaled
        return (self.scale / (rms + self.eps)).index_select(0, self.group_of)

    @torch.no_grad()
    def _observe(self, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        totals = rows.new_zeros(len(self.dims) + 1).index_add_(0, self.group_of, rows.square().sum(0))
        totals[-1] = len(rows)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
        rms = (totals[:-1] / (totals[-1].clamp(min=1) * totals.new_tensor(self.dims))).sqrt().to(self.rms.dtype)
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

    def forward(self, x: Tensor, activation: Callable[[Tensor], Tensor] = lambda tokens: tokens) -> Tensor:
        """[..., sum(dims)] -> [..., G, D]. Each part is activated while it is still in the processor's cache."""
        parts = [activation(layer(part)) for layer, part in zip(self.layers, x.split(self.dims, -1), strict=True)]
        return torch.cat(parts, -1).unflatten(-1, (sum(self.tokens), self.width))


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

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[..., sum(parts)] -> [..., G, D]"""
        return self.project(self.norm(x, mask) if self.norm else x, self.activation)
