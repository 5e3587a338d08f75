"""From encoded arrays to one wide row, group after group. Each `Field.form` has its embedding here."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from slaterank.features.layout import SCOPES, Field, Layout, Scope
from slaterank.features.vocabulary import MISSING, UNKNOWN
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.tables import IdTable, TableRows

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

    numbers: Tensor  # these four are `Inputs`, [R, ·]
    ids: Tensor
    dense: Tensor
    keys: Tensor
    first_rows: Tensor  # [P], by `Layout.page_bounds`
    page_of_row: Tensor  # [R]
    embeddings: dict[str, Tensor]  # per `Layout.lookups`: [R or P, ids, dim]
    draws: Tensor | None = None  # [R, 1]: in training, uniform numbers for the dropout of all of a row's embeddings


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
    hidden_ids: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.tables = nn.ModuleList(IdTable(name, *shape) for name, shape in layout.tables.items())
        self._table_at = {name: at for at, name in enumerate(layout.tables)}
        with_modules = [field for field in layout.fields if field.form in ("bucket", "history")]
        self.own_at = {field.name: at for at, field in enumerate(with_modules)}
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

        # What a hidden id becomes. A list loses it, since an unknown id in its place would give the length away.
        self.register_buffer("hidden_ids", torch.full((layout.sizes["ids"],), UNKNOWN), persistent=False)
        for field in layout.fields:
            if field.form in _LIST_FORMS:
                self.hidden_ids[field.columns] = MISSING

        self._pieces = {scope: _pieces(layout.fields_of(scope)) for scope in SCOPES}
        ramped = {scope: [f for f in layout.fields_of(scope) if f.form in _RAMPED_FORMS] for scope in SCOPES}
        self.ramps = nn.ModuleDict({scope: Ramps(fields) for scope, fields in ramped.items() if fields})

    def gather(self, inputs: DeviceInputs, tables: dict[str, TableRows] | None = None) -> Gathered:
        """Look up the ids, in the whole tables by default. An exported model does this in `decoding/item_graphs.py`."""
        tables = tables or {
            name: TableRows(self.table(name).weight, self.table(name).rarity) for name in self._table_at
        }
        draws = torch.rand_like(inputs.dense[:, :1]) if self.training else None
        ids = self._with_some_hidden(inputs.ids, tables) if self.training else inputs.ids
        page_ids = ids.index_select(0, inputs.first_rows)
        embeddings = {}
        for name, (table, columns, per_page) in self.layout.lookups.items():
            looked_up = (page_ids if per_page else ids)[:, columns][:, : inputs.list_lengths[name]]
            embeddings[name] = nn.functional.embedding(looked_up, tables[table].weight, padding_idx=MISSING)
        pages = inputs.first_rows, inputs.page_of_row
        return Gathered(inputs.numbers, ids, inputs.dense, inputs.keys, *pages, embeddings, draws)

    def forward(self, gathered: Gathered, scope: Scope) -> Tensor:
        """-> [R or P, sum of the widths of that scope's groups]"""
        if scope == "page":
            gathered = _first_rows_only(gathered)
        ramps = self.ramps[scope](gathered.numbers) if scope in self.ramps else gathered.numbers
        parts = []
        for piece in self._pieces[scope]:
            if isinstance(piece, _Span):
                columns = slice(piece.start, piece.stop)
                parts.append(ramps[:, columns] if piece.of_ramps else self._standardised(gathered.dense, columns))
            elif piece.table and gathered.draws is not None:
                rate = EMBEDDING_DROPOUT * self.table(piece.table).mean_rarity
                parts.append(self._embed(piece, gathered) * ((gathered.draws >= rate) / (1 - rate)))
            else:
                parts.append(self._embed(piece, gathered))
        return torch.cat(parts, 1)

    def table(self, feature: str) -> IdTable:
        return cast(IdTable, self.tables[self._table_at[feature]])

    def _with_some_hidden(self, ids: Tensor, tables: dict[str, TableRows]) -> Tensor:
        rarity = torch.ones(ids.shape, device=ids.device)
        for table, columns, _ in self.layout.lookups.values():
            rarity[:, columns] = tables[table].rarity[ids[:, columns]]
        is_hidden = (torch.rand_like(rarity) < ID_DROPOUT * rarity) & (ids != MISSING)
        return torch.where(is_hidden, self.hidden_ids, ids)

    def _embed(self, field: Field, gathered: Gathered) -> Tensor:
        match field.form:
            case "bucket":
                values = gathered.numbers[:, field.start]
                bins = self.bins[field.name]
                buckets = torch.where(values < 0, bins, (values * bins).long().clamp(max=bins - 1))
                return self.own[self.own_at[field.name]](buckets)
            case "category":
                return gathered.embeddings[field.name].flatten(1)
            case "tags":
                count = (gathered.ids[:, field.columns] != MISSING).float().sum(1, keepdim=True)
                return gathered.embeddings[field.name].sum(1) / count.clamp(min=1).sqrt()
            case "history":
                history = gathered.embeddings[field.name]
                page_ids = gathered.ids[:, field.start : field.start + history.shape[1]][gathered.first_rows]
                item = gathered.embeddings[self.layout.item].flatten(1)
                own_history = history.index_select(0, gathered.page_of_row)
                real = page_ids.index_select(0, gathered.page_of_row) != MISSING
                return self.own[self.own_at[field.name]](item, own_history, real)
        raise ValueError(f"The form '{field.form}' has no embedding.")

    def _standardised(self, dense: Tensor, columns: slice) -> Tensor:
        values = ((dense[:, columns] - self.centre[columns]) * self.gain[columns]).clamp(-DENSE_CLIP, DENSE_CLIP)
        if not self.training:
            return values
        if any(columns.start <= field.start < columns.stop for field in self._wide_vectors):
            values = values * _component_mask(len(values), self.keep_rates[columns])
        rates = self.layout.optional_rates
        if rates and columns.start <= rates.start < columns.stop:
            values[: int(len(values) * RATES_DROPOUT), rates.start - columns.start : rates.stop - columns.start] = 0
        return values


def _first_rows_only(gathered: Gathered) -> Gathered:
    rows = gathered.first_rows
    draws = None if gathered.draws is None else gathered.draws[rows]
    numbers, ids, dense = (array.index_select(0, rows) for array in (gathered.numbers, gathered.ids, gathered.dense))
    return gathered._replace(numbers=numbers, ids=ids, dense=dense, draws=draws)


def _component_mask(rows: int, keep_rates: Tensor) -> Tensor:
    """Inverted dropout of the components of wide vectors."""
    draws = torch.rand(min(rows, _DISTINCT_MASKS), len(keep_rates), device=keep_rates.device)
    masks = (draws < keep_rates) / keep_rates
    return masks[torch.randint(len(masks), (rows,), device=masks.device)]


def _pieces(fields: list[Field]) -> list[Field | _Span]:
    """The fields in order, with neighbours that are slices of one tensor joined into one slice."""
    pieces: list[Field | _Span] = []
    ramps_used = 0
    for field in fields:
        if field.form in _RAMPED_FORMS:
            span = _Span(of_ramps=True, start=ramps_used, stop=ramps_used + field.width)
            ramps_used += field.width
        elif field.form in _DENSE_FORMS:
            span = _Span(of_ramps=False, start=field.start, stop=field.columns.stop)
        else:
            pieces.append(field)
            continue
        last = pieces[-1] if pieces else None
        if isinstance(last, _Span) and (last.of_ramps, last.stop) == (span.of_ramps, span.start):
            pieces[-1] = last._replace(stop=span.stop)
        else:
            pieces.append(span)
    return pieces
