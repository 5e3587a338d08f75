"""Embedding tables of ids. They can be far larger than the rest, so they are trained and exported apart from it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from slaterank.features.layout import FACTORS
from slaterank.features.vocabulary import MISSING, RESERVED

_RARE_SPREAD = 0.05  # of a new embedding; small, so that a rarely seen id adds little noise
_COMMON_SPREAD = 1.0  # as large as the other inputs, so that attention can tell common ids apart from the start
_COMMON_PAGES = 5_000  # an id that was on so many is half way to common. On RankLens, 1,000 does as well


class TableRows(NamedTuple):
    """A whole id table, or those of its rows that a training step uses."""

    weight: Tensor
    rarity: Tensor


class IdTable(nn.Embedding):
    """The embeddings of one feature's ids. The row of a missing id stays zero."""

    rarity: Tensor  # [rows]: from 1 for an id that was never seen, towards 0. Only training uses it

    def __init__(self, name: str, rows: int, dim: int) -> None:
        weight = torch.empty(rows, dim).normal_(std=_RARE_SPREAD)
        weight[MISSING] = 0
        super().__init__(rows, dim, padding_idx=MISSING, _weight=weight)
        self.name = name  # in `Layout.tables`
        self.feature = name.removesuffix(FACTORS)
        self.register_buffer("rarity", torch.ones(1).expand(rows), persistent=False)
        self.mean_rarity = 1.0  # over the log's rows

    @torch.no_grad()
    def init_by_counts(self, pages: Tensor) -> None:
        """`pages` [rows]: on how many each row's ids were. Only rare ids are easily memorised."""
        self.rarity = _COMMON_PAGES / (_COMMON_PAGES + pages)
        self.rarity[:RESERVED] = 1
        self.mean_rarity = float((pages @ self.rarity + 1) / (pages.sum() + 1))
        self.weight *= 1 + (_COMMON_SPREAD / _RARE_SPREAD - 1) * (1 - self.rarity[:, None]) ** 2

    def rows_to_train(self, rows: Tensor) -> TableRows:
        """A copy, whose dense gradient is the table's sparse one."""
        return TableRows(self.weight.detach()[rows].requires_grad_(), self.rarity[rows])

    @torch.no_grad()
    def reset_rows(self, rows: Tensor) -> None:
        self.weight[rows] = _RARE_SPREAD * torch.randn_like(self.weight[rows])


class FactorTable(IdTable):
    """One feature's factors in the product term. The unknown id's row stays zero too, so that such an id is neutral."""

    def __init__(self, name: str, rows: int, dim: int) -> None:
        super().__init__(name, rows, dim)
        self.weight.data[:RESERVED] = 0

    def init_by_counts(self, pages: Tensor) -> None:
        """All factors start small."""


def id_tables(network: nn.Module) -> dict[str, IdTable]:
    """Each table, under the name of its weight in the network's state."""
    return {f"{name}.weight": module for name, module in network.named_modules() if isinstance(module, IdTable)}


def dense_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """All weights but the id tables."""
    tables = id_tables(network)
    return {name: weight for name, weight in network.named_parameters() if name not in tables}
