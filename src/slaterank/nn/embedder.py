"""From encoded arrays to each group's embedded inputs. Each `Field.form` has its embedding here."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from slaterank.features.layout import FACTORS, PAGE_RUN, SCOPES, Field, Layout, Scope
from slaterank.features.vocabulary import MISSING, UNKNOWN
from slaterank.nn.inputs import DeviceInputs, take_columns
from slaterank.nn.tables import FactorTable, IdTable, TableRows

# These two rates are those of rare ids. Common ones are dropped less, by `IdTable.rarity`.
ID_DROPOUT = 0.2  # of single ids, which teaches the network what to make of unknown ones
EMBEDDING_DROPOUT = 0.5  # of all a row's embeddings at once, since any one of them is enough to memorise an item
RATES_DROPOUT = 0.25  # of a search log's pages, which then learn to rank by the text alone
VECTOR_COMPONENTS = 64  # that a training row keeps of a wider vector. Given whole, it lets the network memorise items
DENSE_CLIP = 5.0  # standard deviations
_RAMPED_FORMS = ("piecewise", "linear")
_DENSE_FORMS = ("vector", "derived")
_LIST_FORMS = ("tags", "history")
_DISTINCT_MASKS = 97  # drawing one for every row would take longer than the vectors' projection


class Gathered(NamedTuple):
    """A batch's inputs, with its rows of the id tables. All that follows needs no table, and is served as a graph."""

    inputs: DeviceInputs  # in training, with some ids hidden
    embeddings: dict[str, Tensor]  # per `Layout.lookups`: [R or P, ids, dim]
    draws: Tensor | None = None  # [R, 1]: in training, uniform numbers for the dropout of all of a row's embeddings

    def pooled(self, lookup: str) -> Tensor:
        """[R or P, dim]: the sum of a list's embeddings, over the root of its length."""
        count = (self.inputs.ids[lookup] != MISSING).float().sum(1, keepdim=True)
        return self.embeddings[lookup].sum(1) / count.clamp(min=1).sqrt()


class HistoryAttention(nn.Module):
    """The candidate attends over a history's items, with a learned bias for recent ones."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, dim)
        self.recency = nn.Parameter(torch.zeros(length))

    def forward(self, item: Tensor, history: Tensor, real: Tensor, inputs: DeviceInputs) -> Tensor:
        """[R, dim], [P, length, dim], [P, length] -> [R, 2 dim]: the pooled history, and its product with the item."""
        rows = torch.arange(item.shape[0], device=item.device)
        grid = inputs.first_rows[:, None] + torch.arange(PAGE_RUN, device=item.device)
        cells = inputs.page_of_row * PAGE_RUN + rows - inputs.first_rows.index_select(0, inputs.page_of_row)

        queries = nn.functional.embedding(torch.minimum(grid, rows[-1:]), self.query(item))
        scores = queries @ history.transpose(1, 2) + self.recency[: real.shape[1]]
        weights = scores.masked_fill(~real[:, None], -1e4).softmax(-1)
        pooled = (weights @ history).flatten(0, 1).index_select(0, cells)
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
        values = take_columns(numbers, self.source)
        return torch.where(values < 0, self.is_flag, (values * self.slope + self.offset).clamp(-1, 1))


class _Span(NamedTuple):
    """Neighbouring fields that are one slice of the ramps, of the vectors or of the derived inputs."""

    source: str
    start: int
    stop: int


class Embedder(nn.Module):
    centre: Tensor
    gain: Tensor
    keep_rates: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.tables = nn.ModuleList(
            (FactorTable if name.endswith(FACTORS) else IdTable)(name, *shape) for name, shape in layout.tables.items()
        )
        self._table_at = {name: at for at, name in enumerate(layout.tables)}
        with_modules = [field for field in layout.fields if field.form in ("bucket", "history")]
        self.module_of_field = {field.name: at for at, field in enumerate(with_modules)}
        self.bins = {field.name: layout.config.features[field.name].bins for field in with_modules}
        self.own = nn.ModuleList(
            nn.Embedding(self.bins[field.name] + 1, field.width)
            if field.form == "bucket"
            else HistoryAttention(field.width // 2, field.size)
            for field in with_modules
        )

        # Derived inputs are standardised by what training saw. Vectors are only clipped.
        self.register_buffer("centre", torch.zeros(max(1, layout.sizes["dense"])))
        self.register_buffer("gain", torch.ones_like(self.centre))
        self.register_buffer("keep_rates", torch.ones_like(self.centre), persistent=False)
        self._wide_vectors = [f for f in layout.fields if f.form == "vector" and f.size - 1 > VECTOR_COMPONENTS]
        for field in self._wide_vectors:
            self.keep_rates[field.start : field.columns.stop - 1] = VECTOR_COMPONENTS / (field.size - 1)

        self._lists = {field.name for field in layout.fields if field.form in _LIST_FORMS}
        self._pieces = {scope: _pieces(layout.fields_of(scope), layout.first_derived) for scope in SCOPES}
        ramped = {scope: [f for f in layout.fields_of(scope) if f.form in _RAMPED_FORMS] for scope in SCOPES}
        self.ramps = nn.ModuleDict({scope: Ramps(fields) for scope, fields in ramped.items() if fields})

    def gather(self, inputs: DeviceInputs, tables: dict[str, TableRows] | None = None) -> Gathered:
        """Look up the ids, in the whole tables by default. An exported model does this in `decoding/item_graphs.py`."""
        tables = tables or {
            name: TableRows(self.table(name).weight, self.table(name).rarity) for name in self._table_at
        }
        draws = torch.rand_like(inputs.dense[:, :1]) if self.training else None
        ids = dict(inputs.ids)
        embeddings = {}
        for name, lookup in self.layout.lookups.items():
            table = tables[lookup.table]
            if name.endswith(FACTORS):
                rows = ids[name].masked_fill(ids[name] == UNKNOWN, MISSING)  # which gets no gradient
                embeddings[name] = nn.functional.embedding(rows, table.weight, padding_idx=MISSING)
                continue
            if self.training:
                ids[name] = self._with_some_hidden(name, ids[name], table.rarity)
            embeddings[name] = nn.functional.embedding(ids[name], table.weight, padding_idx=MISSING)
        return Gathered(inputs._replace(ids=ids), embeddings, draws)

    def forward(self, gathered: Gathered, scope: Scope) -> dict[str, Tensor]:
        """Per group with fields of that scope -> [R or P, the sum of their widths]"""
        if scope == "page" and self._pieces[scope]:
            gathered = _first_rows_only(gathered)
        numbers = gathered.inputs.numbers
        sources = {"vector": gathered.inputs.dense}
        if scope in self.ramps:
            sources["ramps"] = self.ramps[scope](numbers)
        if scope == "pair" and self.layout.first_derived < self.layout.sizes["dense"]:
            sources["derived"] = self._standardised(gathered.inputs.dense)
        embedded = {}
        for group, pieces in self._pieces[scope].items():
            parts = [self._piece(piece, gathered, sources) for piece in pieces]
            embedded[group] = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return embedded

    def table(self, feature: str) -> IdTable:
        return cast(IdTable, self.tables[self._table_at[feature]])

    def _with_some_hidden(self, name: str, ids: Tensor, rarity: Tensor) -> Tensor:
        """A list loses a hidden id, since an unknown id in its place would give the length away."""
        is_hidden = (torch.rand(ids.shape, device=ids.device) < ID_DROPOUT * rarity[ids]) & (ids != MISSING)
        return ids.masked_fill(is_hidden, MISSING if name in self._lists else UNKNOWN)

    def _piece(self, piece: Field | _Span, gathered: Gathered, sources: dict[str, Tensor]) -> Tensor:
        if isinstance(piece, _Span):
            columns = slice(piece.start, piece.stop)
            source = sources[piece.source]
            return self._vectors(source, columns) if piece.source == "vector" else source[:, columns]
        if piece.table and gathered.draws is not None:
            rate = EMBEDDING_DROPOUT * self.table(piece.table).mean_rarity
            return self._embed(piece, gathered) * ((gathered.draws >= rate) / (1 - rate))
        return self._embed(piece, gathered)

    def _embed(self, field: Field, gathered: Gathered) -> Tensor:
        match field.form:
            case "bucket":
                values = gathered.inputs.numbers[:, field.start]
                bins = self.bins[field.name]
                buckets = torch.where(values < 0, bins, (values * bins).long().clamp(max=bins - 1))
                return self.own[self.module_of_field[field.name]](buckets)
            case "category":
                return gathered.embeddings[field.name].flatten(1)
            case "tags":
                return gathered.pooled(field.name)
            case "history":
                item = gathered.embeddings[self.layout.item].flatten(1)
                real = gathered.inputs.ids[field.name] != MISSING
                attention = self.own[self.module_of_field[field.name]]
                return attention(item, gathered.embeddings[field.name], real, gathered.inputs)
        raise ValueError(f"The form '{field.form}' has no embedding.")

    def _vectors(self, dense: Tensor, columns: slice) -> Tensor:
        values = dense[:, columns].clamp(-DENSE_CLIP, DENSE_CLIP)
        if self.training and any(columns.start <= field.start < columns.stop for field in self._wide_vectors):
            values *= _component_mask(len(values), self.keep_rates[columns])
        return values

    def _standardised(self, dense: Tensor) -> Tensor:
        """All derived inputs."""
        first = self.layout.first_derived
        values = ((dense[:, first:] - self.centre[first:]) * self.gain[first:]).clamp(-DENSE_CLIP, DENSE_CLIP)
        if self.training and (rates := self.layout.optional_rates):
            values[: int(len(values) * RATES_DROPOUT), rates.start - first : rates.stop - first] = 0
        return values


def _first_rows_only(gathered: Gathered) -> Gathered:
    inputs = gathered.inputs
    rows = inputs.first_rows
    inputs = inputs._replace(numbers=inputs.numbers.index_select(0, rows), dense=inputs.dense.index_select(0, rows))
    return gathered._replace(inputs=inputs, draws=None if gathered.draws is None else gathered.draws[rows])


def _component_mask(rows: int, keep_rates: Tensor) -> Tensor:
    """Inverted dropout of the components of wide vectors."""
    draws = torch.rand(min(rows, _DISTINCT_MASKS), len(keep_rates), device=keep_rates.device)
    masks = (draws < keep_rates) / keep_rates
    return masks.index_select(0, torch.randint(len(masks), (rows,), device=masks.device))


def _pieces(fields: list[Field], first_derived: int) -> dict[str, list[Field | _Span]]:
    """Each group's fields in order, with neighbours that are slices of one tensor joined into one slice."""
    pieces: dict[str, list[Field | _Span]] = {}
    ramps_used = 0
    for field in fields:
        of_group = pieces.setdefault(field.group, [])
        if field.form in _RAMPED_FORMS:
            span = _Span("ramps", ramps_used, ramps_used + field.width)
            ramps_used += field.width
        elif field.form in _DENSE_FORMS:
            start = field.start - first_derived if field.is_derived else field.start
            span = _Span(field.form, start, start + field.size)
        else:
            of_group.append(field)
            continue
        last = of_group[-1] if of_group else None
        if isinstance(last, _Span) and (last.source, last.stop) == (span.source, span.start):
            of_group[-1] = last._replace(stop=span.stop)
        else:
            of_group.append(span)
    return pieces
