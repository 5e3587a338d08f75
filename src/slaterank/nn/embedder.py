"""From encoded arrays to one wide row per item, group after group."""

import math

import torch
from torch import Tensor, nn

from slaterank.features.layout import Field, Layout
from slaterank.features.vocabulary import MISSING, UNKNOWN

ID_DROPOUT = 0.2  # of single ids, which teaches the net what to make of unknown ones
EMBEDDING_DROPOUT = 0.5  # of all a row's embeddings at once, since any one of them is enough to memorise an item
VECTOR_COMPONENTS = 64  # that a training row keeps of a wider vector. Given whole, it lets the net memorise items
_DENSE_CLIP, _TABLE_SPREAD = 5.0, 0.05


class HistoryAttention(nn.Module):
    """The candidate attends over a history's items, with a learned liking for recent ones."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, dim)
        self.recency = nn.Parameter(torch.zeros(length))

    def forward(self, item: Tensor, history: Tensor, real: Tensor) -> Tensor:
        """[R, dim], [R, length, dim], [R, length] -> [R, 2 dim]: what it found, and how that agrees with it."""
        scores = (history * self.query(item)[:, None]).sum(-1) + self.recency[: real.shape[1]]
        found = (scores.masked_fill(~real, -1e4).softmax(-1)[..., None] * history).sum(1)
        return torch.cat([found, found * item * math.sqrt(item.shape[1])], -1)


class Ramps(nn.Module):
    """All piecewise and linear numbers at once: per bin a ramp from -1 to 1, then a flag for missing."""

    source: Tensor
    bins: Tensor
    at: Tensor

    def __init__(self, fields: list[Field]) -> None:
        super().__init__()
        columns = [(field.start, field.width - 1, at) for field in fields for at in range(field.width)]
        source, bins, at = torch.tensor(columns).T
        for name, column in {"source": source.clone(), "bins": bins.float(), "at": at.float()}.items():
            self.register_buffer(name, column, persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        """[R, numbers] -> [R, sum of the fields' widths]"""
        u, flag = numbers.index_select(1, self.source), (self.at == self.bins).float()
        return torch.where(u < 0, flag, ((u * self.bins - self.at).clamp(0, 1) * 2 - 1) * (1 - flag))


class Embedder(nn.Module):
    centre: Tensor
    gain: Tensor
    shares: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.fields, self.item, specs = layout.fields, layout.item, layout.config.features
        self.table_at = {name: at for at, name in enumerate(layout.tables)}
        self.tables = nn.ModuleList(_table(*shape) for shape in layout.tables.values())
        own = [field for field in self.fields if field.form in ("bucket", "history")]
        self.own_at = {field.name: at for at, field in enumerate(own)}
        self.own = nn.ModuleList(
            nn.Embedding(specs[field.name].bins + 1, field.width)
            if field.form == "bucket"
            else HistoryAttention(field.width // 2, field.size)
            for field in own
        )
        self.bins = {field.name: specs[field.name].bins for field in own}
        # Derived inputs are standardised by what training saw. Vectors are only clipped.
        self.register_buffer("centre", torch.zeros(max(1, layout.sizes["dense"])))
        self.register_buffer("gain", torch.ones(max(1, layout.sizes["dense"])))
        self.register_buffer("shares", torch.ones_like(self.gain), persistent=False)
        for field in self.fields:
            if field.form == "vector" and (width := field.size - 1) > VECTOR_COMPONENTS:
                self.shares[field.start : field.start + width] = VECTOR_COMPONENTS / width
        ramped = [field for field in self.fields if field.form in ("piecewise", "linear")]
        self.ramps = Ramps(ramped) if ramped else None
        self.runs = _runs(self.fields)

    def forward(self, numbers: Tensor, ids: Tensor, dense: Tensor) -> Tensor:
        """Arrays [R, ·] -> [R, sum of the groups' widths]"""
        whole = {"dense": ((dense - self.centre) * self.gain).clamp(-_DENSE_CLIP, _DENSE_CLIP)}
        if self.training:
            whole["dense"] = whole["dense"] * (torch.rand_like(dense) < self.shares) / self.shares
        if self.ramps:
            whole["numbers"] = self.ramps(numbers)
        item = self._lookup(self.item, self._dropped(ids[:, 0], UNKNOWN)) if self.item in self.table_at else dense
        kept = nn.functional.dropout(torch.ones_like(dense[:, :1]), EMBEDDING_DROPOUT, self.training)
        parts = []
        for run in self.runs:
            if isinstance(run, Field):
                embedded = self._embed(run, numbers, ids, item)
                parts.append(embedded * kept if run.table and self.training else embedded)
            else:
                parts.append(whole[run[0]][:, run[1] : run[2]])
        return torch.cat(parts, 1)

    def _dropped(self, ids: Tensor, into: int) -> Tensor:
        """In training, some ids are hidden. A list just loses them: unknown ones would tell the net its length."""
        if not self.training:
            return ids
        return ids.masked_fill((torch.rand(ids.shape, device=ids.device) < ID_DROPOUT) & (ids != MISSING), into)

    def _lookup(self, table: str, ids: Tensor) -> Tensor:
        return self.tables[self.table_at[table]](ids)

    def _embed(self, field: Field, numbers: Tensor, ids: Tensor, item: Tensor) -> Tensor:
        if field.table is None:
            u, bins = numbers[:, field.start], self.bins[field.name]
            return self.own[self.own_at[field.name]](torch.where(u < 0, bins, (u * bins).long().clamp(max=bins - 1)))
        if field.form == "category" and field.table == self.item:
            return item
        if field.form == "category":
            return self._lookup(field.table, self._dropped(ids[:, field.start], UNKNOWN))
        listed = ids[:, field.columns]
        if not torch.compiler.is_exporting() and listed.is_cpu:
            listed = listed[:, : max(1, int(listed.any(0).sum()))]  # lists are padded at the end
        listed = self._dropped(listed, MISSING)
        rows, real = self._lookup(field.table, listed), listed != MISSING
        if field.form == "history":
            return self.own[self.own_at[field.name]](item, rows, real)
        return rows.sum(1) / real.float().sum(1, keepdim=True).clamp(min=1).sqrt()


def _table(rows: int, dim: int) -> nn.Embedding:
    weight = torch.empty(rows, dim).normal_(std=_TABLE_SPREAD)
    weight[MISSING] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=MISSING, sparse=True)


def _runs(fields: list[Field]) -> list[Field | tuple[str, int, int]]:
    """The fields in order, with neighbours that are slices of one tensor joined into one slice."""
    runs: list[Field | tuple[str, int, int]] = []
    used = {"numbers": 0, "dense": 0}
    for field in fields:
        if field.table or field.form == "bucket":
            runs.append(field)
            continue
        start = used[field.array]
        used[field.array] += field.width
        if runs and isinstance(last := runs[-1], tuple) and last[0] == field.array:
            start = last[1]
            runs.pop()
        runs.append((field.array, start, used[field.array]))
    return runs
