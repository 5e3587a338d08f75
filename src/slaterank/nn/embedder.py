"""From encoded arrays to one wide row per item, group after group. Each `Field.form` has its embedding here."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slaterank.features.layout import Field, Layout
from slaterank.features.vocabulary import MISSING, UNKNOWN

ID_DROPOUT = 0.2  # of single ids, which teaches the network what to make of unknown ones
EMBEDDING_DROPOUT = 0.5  # of all a row's embeddings at once, since any one of them is enough to memorise an item
RATES_DROPOUT = 0.25  # of a search log's pages, which then learn to rank by the text alone
VECTOR_COMPONENTS = 64  # that a training row keeps of a wider vector. Given whole, it lets the network memorise items
DENSE_CLIP = 5.0  # standard deviations
TABLE_SPREAD = 0.05  # of a new embedding; small, so that a rarely seen id adds little noise
_RAMPED_FORMS = ("piecewise", "linear")
_DENSE_FORMS = ("vector", "derived")


class HistoryAttention(nn.Module):
    """The candidate attends over a history's items, with a learned bias for recent ones."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, dim)
        self.recency = nn.Parameter(torch.zeros(length))

    def forward(self, item: Tensor, history: Tensor, real: Tensor) -> Tensor:
        """[R, dim], [R, length, dim], [R, length] -> [R, 2 dim]: the pooled history, and its product with the item."""
        scores = (self.query(item)[:, None] @ history.transpose(1, 2))[:, 0] + self.recency[: real.shape[1]]
        pooled = (scores.masked_fill(~real, -1e4).softmax(-1)[:, None] @ history)[:, 0]
        return torch.cat([pooled, pooled * item * math.sqrt(item.shape[1])], -1)


class Ramps(nn.Module):
    """Piecewise-linear encoding of all numbers at once: per bin a ramp from -1 to 1, then a flag for missing."""

    source: Tensor
    slope: Tensor
    offset: Tensor
    is_flag: Tensor

    def __init__(self, fields: list[Field]) -> None:
        super().__init__()
        columns = [(field.start, field.width - 1, at) for field in fields for at in range(field.width)]
        source, bins, at = torch.tensor(columns).T
        is_flag = (at == bins).float()
        buffers = {"source": source.clone(), "slope": 2 * bins * (1 - is_flag), "offset": -(2 * at + 1) * (1 - is_flag)}
        for name, column in (buffers | {"is_flag": is_flag}).items():
            self.register_buffer(name, column, persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        """[R, numbers] -> [R, sum of the fields' widths]"""
        if not torch.compiler.is_exporting():
            values = numbers.index_select(1, self.source)
        else:  # ONNX Runtime gathers rows several times as fast as columns
            values = numbers.T.index_select(0, self.source).T
        return torch.where(values < 0, self.is_flag, (values * self.slope + self.offset).clamp(-1, 1))


class _Span(NamedTuple):
    """Neighbouring fields that are one slice of the ramps, or of the dense inputs."""

    of_ramps: bool
    start: int
    stop: int


class Embedder(nn.Module):
    centre: Tensor
    gain: Tensor
    keep_rates: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.item = layout.item
        specs = layout.config.features
        self.table_at = {name: at for at, name in enumerate(layout.tables)}
        self.tables = nn.ModuleList(_table(*shape) for shape in layout.tables.values())
        own = [field for field in layout.fields if field.form in ("bucket", "history")]
        self.own_at = {field.name: at for at, field in enumerate(own)}
        self.bins = {field.name: specs[field.name].bins for field in own}
        self.own = nn.ModuleList(
            nn.Embedding(self.bins[field.name] + 1, field.width)
            if field.form == "bucket"
            else HistoryAttention(field.width // 2, field.size)
            for field in own
        )
        # Derived inputs are standardised by what training saw. Vectors are only clipped.
        self.register_buffer("centre", torch.zeros(max(1, layout.sizes["dense"])))
        self.register_buffer("gain", torch.ones_like(self.centre))
        self.register_buffer("keep_rates", torch.ones_like(self.centre), persistent=False)
        for field in layout.fields:
            if field.form == "vector" and (width := field.size - 1) > VECTOR_COMPONENTS:
                self.keep_rates[field.start : field.start + width] = VECTOR_COMPONENTS / width
        self._drops_components = bool((self.keep_rates < 1).any())
        self.optional_rates = layout.optional_rates
        ramped = [field for field in layout.fields if field.form in _RAMPED_FORMS]
        self.ramps = Ramps(ramped) if ramped else None
        self._pieces = _pieces(layout.fields)

    def forward(self, numbers: Tensor, ids: Tensor, dense: Tensor) -> Tensor:
        """Arrays [R, ·] -> [R, sum of the groups' widths]"""
        dense = ((dense - self.centre) * self.gain).clamp(-DENSE_CLIP, DENSE_CLIP)
        if self.training and self._drops_components:
            dense = dense * self._component_mask(len(dense))
        if self.training and self.optional_rates:
            dense[: int(len(dense) * RATES_DROPOUT), self.optional_rates] = 0
        ramps = self.ramps(numbers) if self.ramps else numbers
        item = self._lookup(self.item, self._hidden(ids[:, 0], UNKNOWN)) if self.item in self.table_at else dense
        kept = nn.functional.dropout(torch.ones_like(dense[:, :1]), EMBEDDING_DROPOUT, self.training)
        parts = []
        for piece in self._pieces:
            if isinstance(piece, _Span):
                parts.append((ramps if piece.of_ramps else dense)[:, piece.start : piece.stop])
            else:
                embedded = self._embed(piece, numbers, ids, item)
                parts.append(embedded * kept if piece.table and self.training else embedded)
        return torch.cat(parts, 1)

    def _embed(self, field: Field, numbers: Tensor, ids: Tensor, item: Tensor) -> Tensor:
        match field.form:
            case "bucket":
                values = numbers[:, field.start]
                bins = self.bins[field.name]
                buckets = torch.where(values < 0, bins, (values * bins).long().clamp(max=bins - 1))
                return self.own[self.own_at[field.name]](buckets)
            case "category" if field.name == self.item:
                return item
            case "category":
                return self._lookup(field.name, self._hidden(ids[:, field.start], UNKNOWN))
            case "tags":
                listed = self._list(field, ids)
                count = (listed != MISSING).float().sum(1, keepdim=True)
                return self._lookup(field.name, listed).sum(1) / count.clamp(min=1).sqrt()
            case "history":
                listed = self._list(field, ids)
                return self.own[self.own_at[field.name]](item, self._lookup(self.item, listed), listed != MISSING)
        raise ValueError(f"The form '{field.form}' has no embedding.")

    def _component_mask(self, rows: int) -> Tensor:
        """Inverted dropout of wide vectors. Drawing a mask per row would take longer than their projection."""
        masks = (torch.rand(min(rows, 97), len(self.gain), device=self.gain.device) < self.keep_rates) / self.keep_rates
        return masks[torch.randint(len(masks), (rows,), device=masks.device)]

    def _list(self, field: Field, ids: Tensor) -> Tensor:
        """A list loses its hidden ids. Unknown ones in their place would tell the network its length."""
        listed = ids[:, field.columns]
        if not torch.compiler.is_exporting() and listed.is_cpu:
            listed = listed[:, : max(1, int(listed.any(0).sum()))]  # lists are padded at the end
        return self._hidden(listed, MISSING)

    def _hidden(self, ids: Tensor, replacement: int) -> Tensor:
        if not self.training:
            return ids
        return ids.masked_fill((torch.rand(ids.shape, device=ids.device) < ID_DROPOUT) & (ids != MISSING), replacement)

    def _lookup(self, table: str, ids: Tensor) -> Tensor:
        return self.tables[self.table_at[table]](ids)


def _table(rows: int, dim: int) -> nn.Embedding:
    weight = torch.empty(rows, dim).normal_(std=TABLE_SPREAD)
    weight[MISSING] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=MISSING, sparse=True)


def _pieces(fields: list[Field]) -> list[Field | _Span]:
    """The fields in order, with neighbours that are slices of one tensor joined into one slice."""
    pieces: list[Field | _Span] = []
    ramps_used = 0
    for field in fields:
        if field.form in _RAMPED_FORMS:
            span = _Span(True, ramps_used, ramps_used := ramps_used + field.width)
        elif field.form in _DENSE_FORMS:
            span = _Span(False, field.start, field.columns.stop)
        else:
            pieces.append(field)
            continue
        last = pieces[-1] if pieces else None
        if isinstance(last, _Span) and (last.of_ramps, last.stop) == (span.of_ramps, span.start):
            pieces[-1] = last._replace(stop=span.stop)
        else:
            pieces.append(span)
    return pieces
