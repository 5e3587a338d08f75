"""Embedding tables of ids. They can be far larger than the rest, so they are trained and exported apart from it."""

import torch
from torch import Tensor, nn

from slaterank.features.vocabulary import MISSING

_SPREAD = 0.05  # of a new embedding; small, so that a rarely seen id adds little noise


class IdTable(nn.Embedding):
    """The embeddings of one feature's ids, with sparse gradients. The row of a missing id stays zero."""

    def __init__(self, feature: str, rows: int, dim: int) -> None:
        weight = torch.empty(rows, dim).normal_(std=_SPREAD)
        weight[MISSING] = 0
        super().__init__(rows, dim, padding_idx=MISSING, sparse=True, _weight=weight)
        self.feature = feature

    @torch.no_grad()
    def reset_rows(self, rows: Tensor) -> None:
        self.weight[rows] = _SPREAD * torch.randn_like(self.weight[rows])


def id_tables(network: nn.Module) -> dict[str, IdTable]:
    """Each table, under the name of its weight in the network's state."""
    return {f"{name}.weight": module for name, module in network.named_modules() if isinstance(module, IdTable)}


def dense_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """All weights but the id tables."""
    tables = id_tables(network)
    return {name: weight for name, weight in network.named_parameters() if name not in tables}
