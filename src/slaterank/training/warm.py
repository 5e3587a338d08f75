"""Starting from an earlier model. Weights are matched by what they mean, so that whatever still fits is kept."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slaterank.decoding.torch_backend import TorchBackend
from slaterank.features.encoder import Encoder
from slaterank.features.kinds.category import Category
from slaterank.model.ranker import Ranker
from slaterank.nn.network import Network, part_of
from slaterank.nn.relations import DECAYS, PAIR_UNITS
from slaterank.nn.tables import FactorTable, id_tables
from slaterank.training.optimiser import Optimiser

log = logging.getLogger(__name__)

_PRODUCT = "the product term"


class Piece(NamedTuple):
    """Part of a tensor. `what` tells users about it, and with `detail` identifies it in any network."""

    what: str
    detail: object
    tensor: str
    index: Any = ...
    input: bool = False  # a new input to a layer that is otherwise kept starts at zero, and so changes nothing
    grows: bool = False  # rows may have been added


def carry_over(start: Ranker, optimiser: Optimiser, encoder: Encoder) -> None:
    backend = start.scorer.backend
    assert isinstance(backend, TorchBackend) and start.training
    old = {piece[:2]: piece for piece in _pieces(backend.network)}
    sources = backend.network.state_dict() | {name: torch.tensor(a) for name, a in start.training.optimiser.items()}
    targets = optimiser.network.state_dict() | optimiser.state
    kept = []
    fresh = []
    for piece in _pieces(optimiser.network):
        before = old.get(piece[:2])
        if before and _copy(sources[before.tensor], before, targets[piece.tensor], piece):
            _copy_optimiser_state(sources, before, targets, piece)
            kept.append(piece)
            del old[piece[:2]]
        else:
            fresh.append(piece)
    trained = {piece.tensor for piece in kept}
    if "product.per_target" in trained:  # a new field's factors then learn from the other side's, and can start at zero
        trained |= set(optimiser.factor_tables)
    for piece in fresh:
        if piece.input and piece.tensor in trained:
            targets[piece.tensor][piece.index] = 0
    _reset_reassigned_rows(start.encoder, encoder, optimiser)
    for name, average in optimiser.average.items():
        average.copy_(targets[name])
    _report([piece.what for piece in fresh], [piece.what for piece in old.values()])


def _copy_optimiser_state(sources: dict[str, Tensor], before: Piece, targets: dict[str, Tensor], piece: Piece) -> None:
    for kind in ("squares", "exp_avg", "exp_avg_sq", "step"):
        if (source := sources.get(f"{kind}/{before.tensor}")) is None:
            continue
        target = targets[f"{kind}/{piece.tensor}"]
        if kind == "step":
            target.copy_(source)
        else:
            _copy(source, before, target, piece)


def _reset_reassigned_rows(old: Encoder, new: Encoder, optimiser: Optimiser) -> None:
    """A row that an evicted id gave to a newcomer starts afresh."""
    for weight_name, table in id_tables(optimiser.network).items():
        before, after = old.features.all.get(table.feature), new.features.all[table.feature]
        if isinstance(before, Category) and isinstance(after, Category):
            old_owners = before.vocabulary.hash_of_rows()
            new_owners = after.vocabulary.hash_of_rows()
            shared = min(len(old_owners), len(new_owners))
            rows = torch.from_numpy(np.flatnonzero(old_owners[:shared] != new_owners[:shared]))
            table.reset_rows(rows)
            optimiser.state[f"squares/{weight_name}"][rows] = 0


def _report(fresh: list[str], left_over: list[str]) -> None:
    new = dict.fromkeys(fresh)
    dropped = dict.fromkeys(what for what in left_over if what not in new)
    if not left_over:
        log.info("All the earlier model's weights are kept.")
    if new:
        log.warning(f"New or not kept, and learned anew: {'; '.join(new)}.")
    if dropped:
        log.warning(f"Not kept, since the new model has no use for it: {'; '.join(dropped)}.")


def _copy(source: Tensor, before: Piece, target: Tensor, piece: Piece) -> bool:
    source = source[before.index]
    target = target[piece.index]
    if piece.grows and source.shape[1:] == target.shape[1:]:
        source, target = source[: len(target)], target[: len(source)]
    if source.shape == target.shape:
        target.copy_(source)
    return source.shape == target.shape


def _pieces(network: Network) -> list[Piece]:
    pieces = [*_embedder(network), *_tokenizer(network), *_relations(network), *_product(network), *_head(network)]
    model = network.layout.config.model
    cut = {piece.tensor for piece in pieces}
    for name in network.state_dict():
        if name in cut or name == "product.strength":  # training always has the whole term
            continue
        if ".gate." in name:
            for gate, index in _spans(dict.fromkeys(network.decoder.blocks[0].attention.gates, model.width)):
                pieces.append(Piece(f"the gate {gate}", name, name, index))
        elif name.startswith("mixer."):
            pieces.append(Piece("the mixer", (model.mixer, model.tokenizer, name), name))
        else:
            pieces.append(Piece(f"the {name.partition('.')[0]}", name, name))
    return pieces


def _spans(sizes: dict[Any, int]) -> Iterator[tuple[Any, slice]]:
    start = 0
    for key, size in sizes.items():
        yield key, slice(start, start + size)
        start += size


def _embedder(network: Network) -> Iterator[Piece]:
    for weight_name, table in id_tables(network).items():
        what = _PRODUCT if isinstance(table, FactorTable) else f"the embeddings of '{table.feature}'"
        yield Piece(what, table.name, weight_name, input=what == _PRODUCT, grows=True)
    for name, at in network.embedder.module_of_field.items():
        for parameter in network.embedder.own[at].state_dict():
            yield Piece(
                f"the input '{name}'", parameter, f"embedder.own.{at}.{parameter}", grows=parameter == "recency"
            )
    for field in network.layout.fields:
        for buffer in ("centre", "gain") if field.is_derived else ():
            yield Piece(f"the group '{field.group}'", (field.name, buffer), f"embedder.{buffer}", field.columns)


def _tokenizer(network: Network) -> Iterator[Piece]:
    layout = network.layout
    model = network.layout.config.model
    for group, index in _spans(dict.fromkeys(layout.groups, 1)) if model.energy_norm else ():
        for parameter in ("scale", "rms"):
            yield Piece(f"the energy of '{group}'", parameter, f"tokenizer.norm.{parameter}", index)
    members: dict[str, Counter[tuple[str, str, str]]] = {part: Counter() for part in network.parts}
    for field in layout.fields:
        members[part_of(field, model.tokenizer)][field.group, field.name, field.form] = field.width
    for at, (part, widths) in enumerate(members.items()):
        layer = f"tokenizer.project.layers.{at}"
        yield Piece(f"the token of '{part}'", model.tokenizer, f"{layer}.bias")
        for (group, name, form), index in _spans(widths):
            what = f"the group '{group}'" if form == "derived" else f"the input '{name}'"
            key = (model.tokenizer, part, name, form, group * (form == "derived"))
            yield Piece(what, key, f"{layer}.weight", (..., index), True)
    if model.mixer == "linear":
        sizes = dict(zip(network.parts, (n * model.width for n in network.tokenizer.project.tokens), strict=True))
        for part, index in _spans(sizes):
            yield Piece(f"the token of '{part}'", (model.tokenizer, "mix"), "mixer.linear.weight", (..., index), True)


def _relations(network: Network) -> Iterator[Piece]:
    layout = network.layout
    what = "relations to the items above"
    alike = dict.fromkeys((field.name for field in (*layout.above_keys, *layout.above_vectors)), 1)
    numbers = dict.fromkeys((field.name for field in layout.above_numbers), 1)
    if network.relations:
        for name, index in _spans(alike | numbers):
            yield Piece(what, ("pair", name), "relations.pair.weight", (..., index), True)
        for name, index in _spans({n: size * len(DECAYS) for n, size in {**alike, "": PAIR_UNITS, **numbers}.items()}):
            yield Piece(what, ("out", name), "relations.out.weight", (..., index), True)


def _product(network: Network) -> Iterator[Piece]:
    if network.product:
        for at, field in enumerate(network.product.fields):
            yield Piece(_PRODUCT, ("map", field.name), f"product.maps.{at}")
        for at, target in enumerate(network.layout.targets.names):
            yield Piece(_PRODUCT, ("weights", target), "product.per_target", slice(at, at + 1))


def _head(network: Network) -> Iterator[Piece]:
    """A target's weights are kept if it is still predicted given the same ancestors, and in the same form."""
    targets = network.layout.targets
    residual = network.layout.config.model.residual
    for at, (label, _) in enumerate(targets.names):
        what = f"the head of '{label}'"
        index = slice(at, at + 1)
        ancestry = zip(targets.names, targets.ancestors[:, at], strict=True)
        chain = tuple(name for name, is_ancestor in ancestry if is_ancestor)
        for parameter in ("weight", "bias"):
            head = "pointwise.out" if residual else "head"
            yield Piece(what, (parameter, chain, "pointwise"), f"{head}.{parameter}", index)
            if residual:
                yield Piece(what, (parameter, chain, "correction"), f"head.{parameter}", index)
        yield Piece(what, ("trend", chain), "position.trend", index)
        yield Piece(what, ("slot", chain), "position.slot", (..., index), grows=True)
