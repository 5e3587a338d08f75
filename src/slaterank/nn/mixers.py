"""From an item's tokens to one vector. Every `forward` maps [R, G, D] to [R, D]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slaterank.config import Architecture


def make_mixer(model: Architecture, tokens: int) -> nn.Module:
    match model.mixer:
        case "linear":
            return LinearMixer(tokens, model.width)
        case "attention":
            return AttentionMixer(model.width, model.heads, unshared_tokens=0)
        case "group_attention":
            return AttentionMixer(model.width, model.heads, unshared_tokens=tokens)
        case "rankmixer":
            return RankMixer(tokens, model.width)


class TokenLinear(nn.Module):
    """A linear layer with separate weights for each token."""

    def __init__(self, tokens: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tokens, inputs, outputs).uniform_(-1, 1) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.zeros(tokens, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """[R, G, inputs] -> [R, G, outputs]"""
        return (x.transpose(0, 1) @ self.weight).transpose(0, 1) + self.bias


def _linear(unshared_tokens: int, inputs: int, outputs: int) -> nn.Module:
    return TokenLinear(unshared_tokens, inputs, outputs) if unshared_tokens else nn.Linear(inputs, outputs)


def _feed_forward(unshared_tokens: int, width: int) -> nn.Module:
    hidden = 2 * width
    return nn.Sequential(_linear(unshared_tokens, width, hidden), nn.SiLU(), _linear(unshared_tokens, hidden, width))


class LinearMixer(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(tokens * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.linear(tokens.flatten(1))


class AttentionMixer(nn.Module):
    """One pre-norm Transformer block over the tokens, then their mean. `unshared_tokens` tokens share none."""

    def __init__(self, width: int, heads: int, unshared_tokens: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.feed_norm = nn.LayerNorm(width)
        self.qkv = _linear(unshared_tokens, width, 3 * width)
        self.out = _linear(unshared_tokens, width, width)
        self.feed = _feed_forward(unshared_tokens, width)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        tokens = tokens + self.out(torch.cat(F.scaled_dot_product_attention(q, k, v).unbind(1), -1))
        return (tokens + self.feed(self.feed_norm(tokens))).mean(1)


class RankMixer(nn.Module):
    """New token h joins head h of every token; each then has its own feed-forward net (arXiv 2507.15551).

    Ours: where the token count does not divide the width, the width is padded with zeros until it does.
    """

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.padding = -width % tokens
        padded = width + self.padding
        self.mix_norm = nn.LayerNorm(padded)
        self.feed_norm = nn.LayerNorm(padded)
        self.feed = _feed_forward(tokens, padded)
        self.out = nn.Linear(padded, width)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = F.pad(tokens, (0, self.padding))
        tokens = self.mix_norm(tokens + tokens.unflatten(-1, (self.tokens, -1)).transpose(1, 2).flatten(2))
        return self.out(self.feed_norm(tokens + self.feed(tokens)).mean(1))
