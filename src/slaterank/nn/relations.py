"""A candidate's relations to the items above it. Ours: attention alone learns these very slowly from labels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slaterank.features.layout import Layout

MEMORIES = (0.3, 0.75, 1.0)  # an item d slots above weighs memory ** (d - 1)
PAIR_UNITS = 16


class Relations(nn.Module):
    """Compares an item with each one above: the same category, how similar a vector, how much larger a number.

    A few learned units see all of one pair's comparisons together, and can find "the same kind, but dearer".
    """

    memories: Tensor
    number_columns: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.vectors = [field.columns for field in layout.above_vectors]
        self.keys, self.numbers = len(layout.above_keys), len(layout.above_numbers)
        likenesses = self.keys + len(self.vectors)
        self.parts = [self.keys, self.numbers, *(field.size for field in layout.above_vectors)]
        self.pair = nn.Linear(likenesses + self.numbers, PAIR_UNITS)
        self.out = nn.Linear((likenesses + PAIR_UNITS + self.numbers) * len(MEMORIES), layout.config.model.width)
        nn.init.zeros_(self.out.weight)
        self.register_buffer("memories", torch.tensor(MEMORIES)[:, None], persistent=False)
        columns = torch.tensor([field.start for field in layout.above_numbers], dtype=torch.long)
        self.register_buffer("number_columns", columns, persistent=False)

    def traits(self, numbers: Tensor, dense: Tensor, keys: Tensor) -> Tensor:
        """[R, sum(parts)]: what is compared."""
        traits = [keys] if self.keys else []
        if self.numbers:
            chosen = numbers.index_select(1, self.number_columns)
            traits.append(torch.where(chosen < 0, 0.0, 4 * chosen - 2))
        for columns in self.vectors:
            traits.append(F.normalize(dense[:, columns], dim=1) * (1 - dense[:, columns][:, -1:]))
        return torch.cat(traits, 1)

    def forward(self, own: Tensor, others: Tensor, distances: Tensor) -> Tensor:
        """Traits [P, i, ·] and [P, j, ·], where j stands `distances` [i or 1, j] above i -> [P, i, D]"""
        (keys, numbers, *vectors), (their_keys, their_numbers, *their_vectors) = map(self._split, (own, others))
        likeness = [((keys[:, :, None] == their_keys[:, None]) & (keys[:, :, None] > 0)).float()] if self.keys else []
        for vector, theirs in zip(vectors, their_vectors, strict=True):
            likeness.append((vector @ theirs.transpose(1, 2)).relu().square()[..., None])
        count = self.pair.in_features - self.numbers
        units: Tensor = self.pair.bias
        if likeness:
            units = units + F.linear(torch.cat(likeness, -1), 4 * self.pair.weight[:, :count])
        if self.numbers:  # a linear map of a difference, taken per item and not per pair
            weight = self.pair.weight[:, count:]
            units = units + F.linear(numbers, weight)[:, :, None] - F.linear(their_numbers, weight)[:, None]
        above = distances[:, None]
        weights = self.memories ** (above - 1).clamp(min=0) * (above > 0)  # [i or 1, memories, j]
        summary = [(weights @ torch.cat([*likeness, units.relu()], -1)).log1p()]
        if self.numbers:
            shares = weights / weights.sum(-1, keepdim=True).clamp(min=1)
            # Their mean, not the gap to it. The net would read an item's own numbers off the gap, which slot 1 lacks.
            summary.append((shares @ their_numbers[:, None]).expand(-1, own.shape[1], -1, -1))
        return self.out(torch.cat(summary, -1).transpose(2, 3).flatten(2))

    def _split(self, traits: Tensor) -> list[Tensor]:
        return list(traits.split(self.parts, -1))
