"""The whole network, as the three calls that page building needs: `encode`, `shown` and `step`.

They give relevance logits. Position bias is added outside them, so that it stays apart from relevance.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slaterank.features.layout import FACTORS, SCOPES, Field, Layout
from slaterank.nn.attention import Projections, page_distances, step_distances
from slaterank.nn.decoder import PageDecoder
from slaterank.nn.embedder import Embedder, Gathered
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.mixers import LinearMixer, make_mixer
from slaterank.nn.product import ProductTerm
from slaterank.nn.relations import Relations
from slaterank.nn.shares import Share, Shares
from slaterank.nn.tables import TableRows
from slaterank.nn.tokenizer import GroupTokenizer, PartTokenizer

_TREND_SCALE = 3  # the trend moves so much faster than one slot's own term, since all slots share it


class ItemStates(NamedTuple):
    """What is known of items before they have a slot. A part that the network does not use is one column of zeros."""

    vector: Tensor
    query: Tensor  # these four are the first decoder layer's projections
    key: Tensor
    value: Tensor
    out_gate: Tensor
    pair_features: Tensor
    pointwise: Tensor  # logits, from the item alone


class KVCache(NamedTuple):
    """Of the items placed, [P, T, ·]. Keys and values hold the layers side by side."""

    keys: Tensor
    values: Tensor
    pair_features: Tensor


class PositionTerm(nn.Module):
    """Ours: a learned logit per slot, plus a trend in the log of the slot. Past the last logged slot it stays."""

    def __init__(self, slots: int, targets: int) -> None:
        super().__init__()
        self.slot = nn.Parameter(torch.zeros(slots, targets))
        self.trend = nn.Parameter(torch.zeros(targets))

    def forward(self, slots: Tensor) -> Tensor:
        """[...] from 0 -> [..., L]"""
        slots = slots.clamp(max=len(self.slot) - 1)
        return nn.functional.embedding(slots, self.slot) + _TREND_SCALE * self.trend * (slots[..., None] + 1.0).log()


class PointwiseHead(nn.Module):
    """Ours: logits from the item's vector alone. Its feed-forward layer is where the groups interact."""

    def __init__(self, width: int, targets: int) -> None:
        super().__init__()
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.norm = nn.LayerNorm(width)
        self.out = nn.Linear(width, targets)

    def forward(self, x: Tensor) -> Tensor:
        """[R, D] -> [R, L]"""
        return _in_float32(self.out, self.norm(x + self.feed(x)))


class RankExtrapolation(nn.Module):
    """Ours: below the upstream ranks that the log shows often, the logits go on falling.

    The encoder codes such a rank as 1 + its depth in the tail, by `features/rank_prior.py`.
    """

    def __init__(self, column: int, targets: int) -> None:
        super().__init__()
        self.column = column
        self.slope = nn.Parameter(torch.zeros(targets))  # training replaces it; see `fit_tail_slope`

    def forward(self, numbers: Tensor) -> Tensor:
        """[R, numbers] -> logits [R, L]"""
        return (numbers[:, self.column, None] - 1).relu() * self.slope


def part_of(field: Field, tokenizer: str) -> str:
    """The name of the projection that a field goes through. A derived group stays one part among `field` tokens."""
    if tokenizer == "flat":
        return "all inputs"
    return field.name if tokenizer == "field" and not field.is_derived else field.group


class Network(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        model = layout.config.model
        targets = len(layout.targets)
        self.parts: Counter[str] = Counter()
        for field in layout.fields:
            self.parts[part_of(field, model.tokenizer)] += field.width
        groups = list(layout.groups.values())
        parts = list(self.parts.values())
        self.embedder = Embedder(layout)
        self.tokenizer = (
            GroupTokenizer(groups, model.width, [model.tokens.get(name, 1) for name in self.parts], model.energy_norm)
            if model.tokenizer == "group"
            else PartTokenizer(groups, parts, model.width, model.energy_norm, silu=model.tokenizer == "flat")
        )
        self.mixer = make_mixer(model, sum(self.tokenizer.project.tokens))
        self.shares = None
        if layout.is_additive:
            assert isinstance(self.tokenizer, GroupTokenizer) and isinstance(self.mixer, LinearMixer)
            self.shares = Shares(layout, self.tokenizer, self.mixer)
        self.pointwise = PointwiseHead(model.width, targets) if model.residual else None
        rank = layout.upstream_rank if model.residual else None
        self.extrapolation = RankExtrapolation(rank.start, targets) if rank else None
        self.position = PositionTerm(layout.slots, targets)
        self.relations = Relations(layout) if layout.has_relations else None
        self.decoder = PageDecoder(model.width, model.layers, model.heads, model.hidden, model.gates)
        for layer in self.decoder.blocks:
            layer.attention.init_with_sink()
        self.head = nn.Linear(model.width, targets)  # with `residual`, of the correction
        self.product = ProductTerm(layout) if layout.page_factors else None

    @torch.no_grad()
    def start_at(self, base_logits: Tensor) -> None:
        """Start by predicting about these logits [L] for every item.

        The correction's head keeps its random weights. At zero it would pass no gradient to the relations, whose own
        output starts at zero, and how soon training left that saddle point would depend on the seed.
        """
        first = self.pointwise.out if self.pointwise else self.head
        first.weight.mul_(0.1)
        self.head.bias.zero_()
        first.bias.copy_(base_logits)

    def encode(
        self, inputs: DeviceInputs, real: Tensor | None = None, tables: dict[str, TableRows] | None = None
    ) -> ItemStates:
        """Inputs [R, ·] -> states [R, ·]. `real` [R] is false for rows that are only padding."""
        gathered = self.embedder.gather(inputs, tables)
        vectors, pair_features, pointwise = self.item_tower(gathered, real=real)
        return ItemStates(vectors, *self.first_layer(vectors), pair_features, pointwise)

    def item_share(self, gathered: Gathered) -> Share:
        """What the item fields add to the tokens, and to the product term."""
        assert self.shares
        share = self.shares.of("item", self.embedder(gathered, "item"))
        factors = self.product.item_share(gathered) if self.product else None
        return share if factors is None else share | {FACTORS: factors}

    def item_tower(
        self, gathered: Gathered, item_share: Share | None = None, real: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The items' vectors, pair features and pointwise logits. A server gives the `item_share` from its cache."""
        inputs = gathered.inputs
        of_tokens = item_share and {group: part for group, part in item_share.items() if group != FACTORS}
        x = self._item_vectors(gathered, of_tokens, real)
        unused = torch.zeros_like(x[:, :1])
        pair_features = unused
        if self.relations:
            pair_features = self.relations.pair_features(inputs.numbers, inputs.dense, inputs.keys)
        pointwise = self.pointwise(x) if self.pointwise else unused.repeat(1, len(self.layout.targets))
        if self.extrapolation:
            pointwise = pointwise + self.extrapolation(inputs.numbers)
        if self.product:
            factors = item_share.get(FACTORS) if item_share else self.product.item_share(gathered)
            pointwise = pointwise + self.product(gathered, factors)
        return x, pair_features, pointwise

    def first_layer(self, vectors: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The query, key, value and output gate of the decoder's first layer, which no slot changes."""
        unused = torch.zeros_like(vectors[:, :1])
        first = self.decoder.blocks[0].project(vectors) if self.decoder.layers else Projections(unused, unused, unused)
        return first.query, first.key, first.value, unused if first.out_gate is None else first.out_gate

    def shown(self, states: ItemStates) -> Tensor:
        """Pages [P, S, ·] -> logits [P, S, L], each item given those above it"""
        x = states.vector
        if self.relations:
            x = x + self.relations(states.pair_features, states.pair_features, page_distances(x.shape[1], x.device))
        return self._logits(self.decoder(x, self._first_projections(states)), states)

    def step(self, states: ItemStates, cache: KVCache) -> tuple[Tensor, KVCache]:
        """Candidates [P, C, ·] below the cache -> logits [P, C, L], and the cache entry [P, C, ·] of each"""
        x = states.vector
        width = self.decoder.width
        if self.relations:
            distances = step_distances(cache.keys.shape[1], x.device)
            x = x + self.relations(states.pair_features, cache.pair_features, distances)
        keys = cache.keys.split(width, -1)
        values = cache.values.split(width, -1)
        x, projections = self.decoder.decode(x, keys, values, self._first_projections(states))
        new_keys = torch.cat([projected.key for projected in projections] or [states.key], -1)
        new_values = torch.cat([projected.value for projected in projections] or [states.value], -1)
        return self._logits(x, states), KVCache(new_keys, new_values, states.pair_features)

    def _item_vectors(self, gathered: Gathered, item_share: Share | None, real: Tensor | None) -> Tensor:
        scopes = SCOPES if item_share is None else ("page", "pair")
        embedded = {scope: self.embedder(gathered, scope) for scope in scopes}
        if not self.shares:
            row = torch.cat(list(embedded["pair"].values()), 1)
            normed = self.tokenizer.norm(row, real) if self.tokenizer.norm else row
            return self.mixer(self.tokenizer.project(normed, self.tokenizer.activation))

        if self.training:
            self.shares.observe_energy(embedded, gathered.inputs, real)
        shares = {scope: self.shares.of(scope, of_scope) for scope, of_scope in embedded.items()}
        of_item = shares["item"] if item_share is None else item_share
        return self.shares.vectors(shares["page"], of_item, shares["pair"], gathered.inputs.page_of_row)

    def _logits(self, decoded: Tensor, states: ItemStates) -> Tensor:
        """Ours: with `residual` the decoder corrects the pointwise logit, which also has a loss of its own.

        Otherwise, on a log in the old ranker's order, it learns an item's relevance from the items above it.
        """
        if self.pointwise and not self.decoder.layers:
            return states.pointwise
        logits = _in_float32(self.head, decoded)
        return states.pointwise + logits if self.pointwise else logits

    def _first_projections(self, states: ItemStates) -> list[Tensor]:
        has_out_gate = "out" in self.layout.config.model.gates
        return [states.query, states.key, states.value, *([states.out_gate] if has_out_gate else [])]


def _in_float32(head: nn.Linear, x: Tensor) -> Tensor:
    """Autocast would round the logits to bfloat16, whose steps are coarser than the differences between items."""
    if not torch.is_autocast_enabled(x.device.type):
        return head(x)
    with torch.autocast(x.device.type, enabled=False):
        return head(x.float())
