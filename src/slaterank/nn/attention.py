"""Causal self-gated attention, down a whole page or for one slot's candidates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

GATES = ("x", "q", "k", "out")
FARTHEST = 8  # slots further apart than this share one bias
_BIAS_PER_SLOT = -0.3  # of distance, at the start
_QUERY_KEY_SCALE = 3  # times the usual, at the start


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

    own_share: Tensor  # of an item's own value, that its attention to itself passes on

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
        self.register_buffer("own_share", torch.ones(1), persistent=False)

    @torch.no_grad()
    def init_with_sink(self) -> None:
        """Ours: an item's attention to itself adds nothing, as with an attention sink, so the output can count repeats.

        Otherwise an item that attends to one like itself gets back the value that it would have had anyway.
        Queries and keys start equal, so that like items attend to each other. The output starts at zero.
        """
        self.register_buffer("own_share", torch.zeros(1))
        query, key, _ = self.qkv.weight.split(self.width)
        query *= _QUERY_KEY_SCALE
        key.copy_(query)
        self.qkv.bias[2 * self.width :] = 1
        self.distance_bias.copy_(_BIAS_PER_SLOT * torch.arange(FARTHEST + 1)[:, None])
        self.out.weight.zero_()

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
        distances = page_distances(q.shape[2], q.device)
        scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[3]) + self._bias(distances)
        weights = scores.softmax(-1) * torch.where(distances == 0, self.own_share, 1)
        return self._join(weights.to(v.dtype) @ v, projected)

    def attend_step(self, projected: Projections, keys: Tensor, values: Tensor) -> Tensor:
        """`project` of [P, C, D] -> [P, C, D]. Each sees the placed `keys` and `values` [P, T, D], and itself."""
        q, k, v, keys, values = map(self._split, (projected.query, projected.key, projected.value, keys, values))
        scores = torch.cat([q @ keys.transpose(2, 3), (q * k).sum(-1, keepdim=True)], -1) / math.sqrt(q.shape[3])
        weights = (scores + self._bias(step_distances(keys.shape[2] + 1, q.device) - 1)).softmax(-1)
        return self._join(weights[..., :-1] @ values + self.own_share * weights[..., -1:] * v, projected)

    def _bias(self, distances: Tensor) -> Tensor:
        """[i, j] -> [H, i, j]"""
        bias = nn.functional.embedding(distances.clamp(0, FARTHEST), self.distance_bias).permute(2, 0, 1)
        return bias.masked_fill(distances < 0, -math.inf)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, self.width // self.heads)).transpose(1, 2)

    def _join(self, heads: Tensor, projected: Projections) -> Tensor:
        joined = heads.transpose(1, 2).flatten(2)
        return self.out(joined if projected.out_gate is None else joined * projected.out_gate)
