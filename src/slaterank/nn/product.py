"""Ours: a product of the page's ids and the item's, as in a factorization machine.

A feed-forward net hardly learns a dot product (arXiv 2005.09683), so tastes get a term of their own:
⟨Σ page fields' factors, Σ item fields' factors⟩, with a weight per target and factor.
"""

import torch
from torch import Tensor, nn

from slaterank.features.layout import Field, Layout, factor_table
from slaterank.nn.embedder import Gathered

_START_OF_LATER_TARGETS = 0.3  # the weight of an order given its click, where tastes matter less


class ProductTerm(nn.Module):
    strength: Tensor  # [L], from 0 to 1. It is 1 in training, and then set by validation

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        factors = layout.config.model.factors
        self.layout = layout
        self.fields = [*layout.page_factors, *layout.item_factors]
        self.maps = nn.ParameterList(torch.eye(factors) for _ in self.fields)  # one linear map per field
        start = torch.where(torch.tensor(layout.targets.is_root), 1.0, _START_OF_LATER_TARGETS)
        self.per_target = nn.Parameter(start[:, None].repeat(1, factors))
        self.register_buffer("strength", torch.ones(len(layout.targets)))
        self._cached = [field for field in layout.item_factors if layout.scopes[field] == "item"]
        self._uncached = [field for field in layout.item_factors if field not in self._cached]

    def item_share(self, gathered: Gathered) -> Tensor | None:
        """[R, factors]: the sum of the catalogue's fields, which a server keeps from one request to the next."""
        return self._sum(self._cached, gathered) if self._cached else None

    def forward(self, gathered: Gathered, item_share: Tensor | None) -> Tensor:
        """-> logits [R, L]"""
        page = self._sum(self.layout.page_factors, gathered)
        if self.layout.is_additive:  # the page's ids were looked up once a page
            page = page.index_select(0, gathered.inputs.page_of_row)
        item_terms = [] if item_share is None else [item_share]
        item_terms += [self._sum(self._uncached, gathered)] if self._uncached else []
        item = sum(item_terms[1:], item_terms[0])
        return (page * item) @ (self.per_target.T * self.strength)

    def _sum(self, fields: list[Field], gathered: Gathered) -> Tensor:
        maps = [self.maps[self.fields.index(field)] for field in fields]
        return torch.cat([_factors(field, gathered) for field in fields], 1) @ torch.cat(maps)


def _factors(field: Field, gathered: Gathered) -> Tensor:
    lookup = factor_table(field.name)
    return gathered.embeddings[lookup].flatten(1) if field.form == "category" else gathered.pooled(lookup)
