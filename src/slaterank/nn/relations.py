"""A candidate's relations to the items above it. Ours: attention alone learns these very slowly from labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slaterank.features.layout import Layout
from slaterank.nn.inputs import take_columns

DECAYS = (0.3, 0.75, 1.0)  # an item d slots above weighs decay ** (d - 1): the neighbour, the last few, and all
PAIR_UNITS = 16
LIKENESS_SCALE = 4  # likenesses lie between 0 and 1, and numbers between -2 and 2. This gives them the same range


class Relations(nn.Module):
    """Compares an item with each one above: the same category, how similar a vector, how much larger a number.

    A few learned units see all of one pair's comparisons together, and can find "the same kind, but dearer".
    """

    decays: Tensor
    number_columns: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.vector_columns = [field.columns for field in layout.above_vectors]
        self.keys = len(layout.above_keys)
        self.numbers = len(layout.above_numbers)
        self.likenesses = self.keys + len(self.vector_columns)
        self.sizes = [self.keys, self.numbers, *(field.size for field in layout.above_vectors)]
        self.pair = nn.Linear(self.likenesses + self.numbers, PAIR_UNITS)
        self.out = nn.Linear((self.likenesses + PAIR_UNITS + self.numbers) * len(DECAYS), layout.config.model.width)
        nn.init.zeros_(self.out.weight)
        self.register_buffer("decays", torch.tensor(DECAYS)[:, None], persistent=False)
        columns = torch.tensor([field.start for field in layout.above_numbers], dtype=torch.long)
        self.register_buffer("number_columns", columns, persistent=False)

    def pair_features(self, numbers: Tensor, dense: Tensor, keys: Tensor) -> Tensor:
        """[R, sum(sizes)]: what is compared. Category keys, then centred numbers, then unit vectors."""
        parts = [keys] if self.keys else []
        if self.numbers:
            chosen = take_columns(numbers, self.number_columns)
            parts.append(torch.where(chosen < 0, 0.0, 4 * chosen - 2))
        for columns in self.vector_columns:
            vectors = dense[:, columns]
            norms = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
            parts.append(vectors * ((1 - vectors[:, -1:]) / norms.clamp(min=1e-12)))
        return torch.cat(parts, 1)

    def forward(self, candidates: Tensor, others: Tensor, distances: Tensor) -> Tensor:
        """Pair features [P, i, ·] and [P, j, ·], where j stands `distances` [i or 1, j] above i -> [P, i, D]"""
        keys, numbers, *vectors = candidates.split(self.sizes, -1)
        their_keys, their_numbers, *their_vectors = others.split(self.sizes, -1)
        likeness = [((keys[:, :, None] == their_keys[:, None]) & (keys[:, :, None] > 0)).float()] if self.keys else []
        for vector, theirs in zip(vectors, their_vectors, strict=True):
            likeness.append((vector @ theirs.transpose(1, 2)).relu().square()[..., None])

        units: Tensor = self.pair.bias
        if self.numbers:  # a linear map of a difference, taken per item and not per pair
            weight = self.pair.weight[:, self.likenesses :]
            units = F.linear(numbers, weight, units)[:, :, None] - F.linear(their_numbers, weight)[:, None]
        above = distances[:, None]
        weights = self.decays ** (above - 1).clamp(min=0) * (above > 0)  # [i or 1, decays, j]
        sums = []
        if likeness:
            alike = torch.cat(likeness, -1)
            units = units + F.linear(alike, LIKENESS_SCALE * self.pair.weight[:, : self.likenesses])
            sums.append(weights @ alike)
        summary = [torch.cat([*sums, weights @ units.relu()], -1).log1p()]
        if self.numbers:
            # The mean of the numbers above, not the gap to it: the network would read the item's own number off a gap.
            shares = weights / weights.sum(-1, keepdim=True).clamp(min=1)
            means = (shares.flatten(0, 1) @ their_numbers).unflatten(1, (-1, len(DECAYS)))
            summary.append(means.expand(-1, candidates.shape[1], -1, -1))
        return self.out(torch.cat(summary, -1).transpose(2, 3).flatten(2))
