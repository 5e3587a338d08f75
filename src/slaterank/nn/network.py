"""The whole network, as the three calls that page building needs."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from slaterank.features.layout import Field, Layout
from slaterank.nn.attention import page_distances, step_distances
from slaterank.nn.decoder import PageDecoder
from slaterank.nn.embedder import Embedder
from slaterank.nn.mixers import make_mixer
from slaterank.nn.relations import Relations
from slaterank.nn.tokenizer import GroupTokenizer, PartTokenizer


class State(NamedTuple):
    """What is known of items before they have a slot."""

    x: Tensor
    first: list[Tensor]  # the first layer's projections
    traits: Tensor | None


class Head(nn.Module):
    """Logits; in a funnel, of each label given the one before. Ours: the slot's own effect is a separate term."""

    def __init__(self, width: int, labels: int, slots: int) -> None:
        super().__init__()
        self.merit = nn.Linear(width, labels)
        self.slot, self.trend = nn.Parameter(torch.zeros(slots, labels)), nn.Parameter(torch.zeros(labels))

    def forward(self, x: Tensor, slots: Tensor) -> Tensor:
        """[P, n, D] in `slots` [n or 1] -> [P, n, L]"""
        slots = slots.clamp(max=len(self.slot) - 1)
        return self.merit(x) + self.slot.index_select(0, slots) + self.trend * 3 * (slots[:, None] + 1.0).log()


def part_of(field: Field, tokenizer: str) -> str:
    """The name of the projection that a field goes through. A derived group stays one part among `field` tokens."""
    if tokenizer == "flat":
        return "all inputs"
    return field.name if tokenizer == "field" and field.form != "derived" else field.group


class Network(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, model = layout, layout.config.model
        self.parts: Counter[str] = Counter()
        for field in layout.fields:
            self.parts[part_of(field, model.tokenizer)] += field.width
        groups, parts = list(layout.groups.values()), list(self.parts.values())
        self.embedder = Embedder(layout)
        self.tokenizer = (
            GroupTokenizer(groups, model.width, [model.tokens.get(name, 1) for name in self.parts], model.energy_norm)
            if model.tokenizer == "group"
            else PartTokenizer(groups, parts, model.width, model.energy_norm, silu=model.tokenizer == "flat")
        )
        self.mixer = make_mixer(model, sum(self.tokenizer.project.tokens))
        self.relations = (
            Relations(layout) if layout.above_keys or layout.above_numbers or layout.above_vectors else None
        )
        self.decoder = PageDecoder(model.width, model.layers, model.heads, model.hidden, model.gates)
        for block in self.decoder.blocks:
            block.attention.start_quiet()
        self.head = Head(model.width, len(layout.config.labels), layout.slots)
        self._projections = (3 + ("out" in model.gates)) * bool(model.layers)
        self._traits = sum(self.relations.parts) if self.relations else 0
        self.cache_width = max(1, self.decoder.cache_width + self._traits)

    def encode(self, numbers: Tensor, ids: Tensor, dense: Tensor, keys: Tensor, real: Tensor | None = None) -> Tensor:
        """Arrays [R, ·] -> [R, state]: all that is known of an item before it has a slot."""
        x = self.mixer(self.tokenizer(self.embedder(numbers, ids, dense), real))
        traits = [self.relations.traits(numbers, dense, keys)] if self.relations else []
        return torch.cat([x, *self.decoder.project(x), *traits], 1)

    def shown(self, state: Tensor) -> Tensor:
        """Pages [P, S, state] -> logits [P, S, L]"""
        x, first, traits = self._unpack(state)
        if self.relations:
            x = x + self.relations(traits, traits, page_distances(x.shape[1], x.device))
        return self.head(self.decoder(x, first), torch.arange(x.shape[1], device=x.device))

    def step(self, state: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """Candidates [P, C, state] below `cache` [P, T, cache_width] -> logits [P, C, L], and their cache entries."""
        (x, first, traits), placed = self._unpack(state), cache.shape[1]
        if self.relations:
            cache, above = cache.split([self.decoder.cache_width, self._traits], -1)
            x = x + self.relations(traits, above, step_distances(placed, x.device))
        x, entries = self.decoder.step(x, cache, first)
        logits = self.head(x, torch.arange(1, device=x.device) + placed)
        if not self.decoder.layers:
            return logits, x[..., :1]  # nothing reads it: the cache only counts the slots
        return logits, entries if traits is None else torch.cat([entries, traits], -1)

    def _unpack(self, state: Tensor) -> State:
        parts = list(
            state.split([self.decoder.width] * (1 + self._projections) + [self._traits] * bool(self._traits), -1)
        )
        return State(parts[0], parts[1 : 1 + self._projections], parts[-1] if self._traits else None)
