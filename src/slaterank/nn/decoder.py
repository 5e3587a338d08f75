"""The causal decoder down a page."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from slaterank.nn.attention import Projections, SelfGatedAttention


class DecoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int, gates: Sequence[str]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = SelfGatedAttention(width, heads, gates)
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ffn), nn.SiLU(), nn.Linear(ffn, width))

    def project(self, x: Tensor) -> Projections:
        return self.attention.project(self.norm(x))


class PageDecoder(nn.Module):
    """Pre-norm blocks of self-gated attention. A slot sees itself and those above, so padding at the end is harmless.

    `forward` scores whole pages. `step` scores candidates for the next slot against a cache, which is a plain tensor:
    start from `empty_cache`, and append the entry of each item that you place.
    """

    def __init__(
        self,
        width: int,
        layers: int = 2,
        heads: int = 4,
        ffn: int | None = None,
        gates: Sequence[str] = ("x", "q", "k"),
    ) -> None:
        super().__init__()
        self.width = width
        self.cache_width = 2 * layers * width
        self.layers = nn.ModuleList(DecoderLayer(width, heads, ffn or 4 * width, gates) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    @property
    def blocks(self) -> Sequence[DecoderLayer]:
        return cast(Sequence[DecoderLayer], self.layers)

    def forward(self, x: Tensor, first: Sequence[Tensor] = ()) -> Tensor:
        """[P, S, D] -> [P, S, D]"""
        for at, layer in enumerate(self.blocks):
            projected = Projections(*first) if first and at == 0 else layer.project(x)
            x = x + layer.attention.attend(projected)
            x = x + layer.feed(x)
        return self.norm(x)

    def decode(
        self, x: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], first: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Projections]]:
        """Candidates [P, C, D] below each layer's `keys` and `values` [P, T, D] -> [P, C, D], and their projections."""
        projections = []
        for at, layer in enumerate(self.blocks):
            projected = Projections(*first) if first and at == 0 else layer.project(x)
            x = x + layer.attention.attend_step(projected, keys[at], values[at])
            x = x + layer.feed(x)
            projections.append(projected)
        return self.norm(x), projections

    def empty_cache(self, pages: int) -> Tensor:
        return self.norm.weight.new_zeros(pages, 0, self.cache_width)

    def step(self, x: Tensor, cache: Tensor, first: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Candidates [P, C, D] below `cache` [P, T, cache_width] -> [P, C, D], and entries [P, C, cache_width]."""
        cached = cache.split(self.width, -1)
        x, projections = self.decode(x, cached[0::2], cached[1::2], first)
        entries = [part for projected in projections for part in (projected.key, projected.value)]
        return x, torch.cat(entries, -1) if entries else x[..., :0]
