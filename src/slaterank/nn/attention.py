"""Causal self-gated attention, down a whole page or for one slot's candidates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

GATES = ("x", "q", "k", "out")
FARTHEST = 8  # slots further apart than this share one bias
_SELF_BIAS = 5.0  # e^5 is about 150, so at first an item gives nearly all its attention to itself


class Projections(NamedTuple):
    """All that attention needs of one item, and that no other item changes. Each is [..., D]."""

    query: Tensor
    key: Tensor
    value: Tensor
    out_gate: Tensor | None = None


def page_distances(slots: int, device: torch.device) -> Tensor:
    """[S, S]: how far slot j stands above slot i. Slot i may see j where this is 0 or more."""
    at = torch.arange(slots, device=device)
    return at[:, None] - at


def step_distances(placed: int, device: torch.device) -> Tensor:
    """[1, T]: how far each placed item stands above the slot being filled."""
    return placed - torch.arange(placed, device=device)[None]


class SelfGatedAttention(nn.Module):
    """X' = X⊙g_X, Q = (X'W_Q)⊙g_Q, K = (X'W_K)⊙g_K, V = X'W_V, where each gate is sigmoid(XW + b).

    The `out` gate multiplies the attention's output. Ours: distance between slots is a learned bias per head.
    """

    def __init__(self, width: int, heads: int = 4, gates: Sequence[str] = ("x", "q", "k")) -> None:
        super().__init__()
        if width % heads or set(gates) - set(GATES):
            raise ValueError(
                f"Give heads ({heads}) that divide the width ({width}), and gates ({gates}) among {GATES}."
            )
        self.width = width
        self.heads = heads
        self.gates = [gate for gate in GATES if gate in gates]
        self.gate = nn.Linear(width, len(self.gates) * width) if self.gates else None
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.distance_bias = nn.Parameter(torch.zeros(FARTHEST + 1, heads))

    @torch.no_grad()
    def init_as_identity(self) -> None:
        """Start with no output, and with each slot looking mostly at itself.

        The first slot can look nowhere else. If the others did, it would be unlike them, and learned from few rows.
        """
        self.out.weight.zero_()
        self.distance_bias[0] = _SELF_BIAS

    def forward(self, x: Tensor) -> Tensor:
        """[P, S, D] -> [P, S, D]. Each slot attends to itself and to those above it."""
        return self.attend(self.project(x))

    def gate_values(self, x: Tensor) -> dict[str, Tensor]:
        """[..., D] -> [..., D] per gate"""
        return dict(zip(self.gates, self.gate(x).sigmoid().split(self.width, -1), strict=True)) if self.gate else {}

    def project(self, x: Tensor) -> Projections:
        """[..., D] -> the gated Q, K and V"""
        gates = self.gate_values(x)

        def gated(name: str, values: Tensor) -> Tensor:
            return values * gates[name] if name in gates else values

        q, k, v = self.qkv(gated("x", x)).split(self.width, -1)
        return Projections(gated("q", q), gated("k", k), v, gates.get("out"))

    def attend(self, projected: Projections) -> Tensor:
        """`project` of [P, S, D] -> [P, S, D]"""
        q, k, v = map(self._split, (projected.query, projected.key, projected.value))
        scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[3]) + self._bias(page_distances(q.shape[2], q.device))
        return self._join(scores.softmax(-1) @ v, projected)

    def attend_step(self, projected: Projections, keys: Tensor, values: Tensor) -> Tensor:
        """`project` of [P, C, D] -> [P, C, D]. Each sees the placed `keys` and `values` [P, T, D], and itself."""
        q, k, v, keys, values = map(self._split, (projected.query, projected.key, projected.value, keys, values))
        scores = torch.cat([q @ keys.transpose(2, 3), (q * k).sum(-1, keepdim=True)], -1) / math.sqrt(q.shape[3])
        weights = (scores + self._bias(step_distances(keys.shape[2] + 1, q.device) - 1)).softmax(-1)
        return self._join(weights[..., :-1] @ values + weights[..., -1:] * v, projected)

    def _bias(self, distances: Tensor) -> Tensor:
        """[i, j] -> [H, i, j]"""
        bias = nn.functional.embedding(distances.clamp(0, FARTHEST), self.distance_bias).permute(2, 0, 1)
        return bias.masked_fill(distances < 0, -math.inf)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, self.width // self.heads)).transpose(1, 2)

    def _join(self, heads: Tensor, projected: Projections) -> Tensor:
        joined = heads.transpose(1, 2).flatten(2)
        return self.out(joined if projected.out_gate is None else joined * projected.out_gate)
