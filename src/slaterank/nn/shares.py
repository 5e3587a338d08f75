"""Ours: the group tokenizer and the linear mixer, computed in three parts.

A group's token is linear before its SiLU, so the shares of its page, item and pair fields can be computed apart and
added. The page's share is computed once a page, and a server keeps the item's from one request to the next.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional as F

from slaterank.features.layout import SCOPES, Layout, Scope
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.mixers import LinearMixer
from slaterank.nn.tokenizer import GroupTokenizer

# Per group, its tokens before the SiLU. Groups that lie wholly in one scope have been mixed already, into `_VECTOR`.
Share = dict[str, Tensor]
Embedded = dict[str, Tensor]  # per group, the inputs of one scope
_VECTOR = "@vector"


class Shares:
    """It has no weights of its own, and gives what `mixer(tokenizer(row))` gives."""

    def __init__(self, layout: Layout, tokenizer: GroupTokenizer, mixer: LinearMixer) -> None:
        self._tokenizer = tokenizer
        self._mixer = mixer
        self._groups = list(layout.groups)
        self._spans: dict[str, dict[Scope, list[slice]]] = {}  # of each group's layer: the columns of each scope
        for group, fields in groupby(layout.fields, lambda field: field.group):
            scopes, widths = zip(*((layout.scopes[field], field.width) for field in fields), strict=True)
            self._spans[group] = {scope: _spans(widths, [each == scope for each in scopes]) for scope in scopes}

    def of(self, scope: Scope, embedded: Embedded) -> Share:
        norm = self._tokenizer.norm
        factors = norm.factors().unbind() if norm and embedded else ()
        share: Share = {}
        whole: Share = {}
        for group, x in embedded.items():
            at = self._groups.index(group)
            layer = self._tokenizer.project.linears[at]
            spans = self._spans[group]
            weight = _columns(layer.weight, spans[scope])
            bias = layer.bias if scope == next(iter(spans)) else None
            is_whole = scope != "pair" and len(spans) == 1
            (whole if is_whole else share)[group] = F.linear(x, weight * factors[at] if factors else weight, bias)
        return share | {_VECTOR: self._mixed(whole)} if whole else share

    def vectors(self, page: Share, item: Share, pair: Share, page_of_row: Tensor) -> Tensor:
        """-> [R, D]"""
        totals = {name: of_page.index_select(0, page_of_row) for name, of_page in page.items()}
        for name, summand in (*item.items(), *pair.items()):
            totals[name] = totals[name] + summand if name in totals else summand
        terms = [totals.pop(_VECTOR)] if _VECTOR in totals else []
        terms += [self._mixed(totals)] if totals else []
        return sum(terms, self._mixer.linear.bias)

    @torch.no_grad()
    def observe_energy(self, embedded: dict[Scope, Embedded], inputs: DeviceInputs, real: Tensor | None) -> None:
        """`real` [R] is false for rows that are only padding."""
        if not self._tokenizer.norm:
            return
        rows = torch.ones_like(inputs.numbers[:, 0]) if real is None else real.float()
        of_pages = rows.new_zeros(len(inputs.first_rows)).index_add_(0, inputs.page_of_row, rows)
        squares: dict[str, list[Tensor]] = {group: [] for group in self._groups}
        for scope in SCOPES:
            counts = of_pages if scope == "page" else rows
            for group, x in embedded[scope].items():
                squares[group].append((torch.linalg.vector_norm(x.float(), dim=1).square() * counts).sum())
        self._tokenizer.norm.observe(torch.stack([sum(parts[1:], parts[0]) for parts in squares.values()]), rows.sum())

    def _mixed(self, tokens: Share) -> Tensor:
        """What these groups add to the item's vector, given their tokens before the SiLU."""
        project = self._tokenizer.project
        spans = _spans([count * project.width for count in project.tokens], [group in tokens for group in self._groups])
        activated = [self._tokenizer.activation(tokens[group]) for group in self._groups if group in tokens]
        return F.linear(torch.cat(activated, 1), _columns(self._mixer.linear.weight, spans))


def _spans(widths: Sequence[int], are_chosen: Sequence[bool]) -> list[slice]:
    """The columns of the chosen ones among parts that stand side by side, with neighbours joined."""
    spans = []
    start = 0
    for is_chosen, run in groupby(zip(are_chosen, widths, strict=True), lambda part: part[0]):
        stop = start + sum(width for _, width in run)
        spans += [slice(start, stop)] if is_chosen else []
        start = stop
    return spans


def _columns(weight: Tensor, spans: list[slice]) -> Tensor:
    if spans == [slice(0, weight.shape[1])]:
        return weight
    return torch.cat([weight[:, span] for span in spans], 1)
