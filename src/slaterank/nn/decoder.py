"""The causal decoder down a page."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from slaterank.nn.attention import SelfGatedAttention


class Block(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int, gates: Sequence[str]) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), SelfGatedAttention(width, heads, gates)
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, ffn), nn.SiLU(), nn.Linear(ffn, width))

    def project(self, x: Tensor) -> list[Tensor]:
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
        self.width, self.cache_width = width, 2 * layers * width
        self.layers = nn.ModuleList(Block(width, heads, ffn or 4 * width, gates) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    @property
    def blocks(self) -> Sequence[Block]:
        return cast(Sequence[Block], self.layers)

    def project(self, x: Tensor) -> list[Tensor]:
        """The first layer's Q, K and V, which no slot changes. Given back as `first`, they are not computed again."""
        return self.blocks[0].project(x) if self.layers else []

    def forward(self, x: Tensor, first: Sequence[Tensor] = ()) -> Tensor:
        """[P, S, D] -> [P, S, D]"""
        for at, block in enumerate(self.blocks):
            x = x + block.attention.attend(first if first and not at else block.project(x))
            x = x + block.feed(x)
        return self.norm(x)

    def empty_cache(self, pages: int) -> Tensor:
        return self.norm.weight.new_zeros(pages, 0, self.cache_width)

    def step(self, x: Tensor, cache: Tensor, first: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """Candidates [P, C, D] below `cache` [P, T, cache_width] -> [P, C, D], and entries [P, C, cache_width]."""
        cached = cache.split(self.width, -1)
        entries: list[Tensor] = []
        for at, block in enumerate(self.blocks):
            projected = first if first and not at else block.project(x)
            x = x + block.attention.attend_step(projected, cached[2 * at], cached[2 * at + 1])
            x = x + block.feed(x)
            entries += projected[1:3]
        return self.norm(x), torch.cat(entries, -1) if entries else x[..., :0]
