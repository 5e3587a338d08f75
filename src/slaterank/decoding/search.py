"""Building pages slot by slot over the KV cache: greedy, with a beam, or with a shortlist."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from slaterank import limits
from slaterank.config import Rule
from slaterank.decoding.backend import Backend, encode_stack, probabilities, stacks
from slaterank.decoding.rules import LookAhead, blocked
from slaterank.errors import ConfigError
from slaterank.features.encoder import Encoded

_LASTING, _FADING = 0.3, 0.7  # of a candidate's change in score, the share that stays; and of the rest, per slot
_TIE = 1e-6  # relative; closer values than this differ by rounding alone


@dataclass(frozen=True)
class Search:
    funnel: bool
    rules: Sequence[Rule] = ()
    page_size: int | None = None
    beam: int = 1
    shortlist: int = 0
    prefix: Sequence[int] = ()  # candidates that take the first slots

    def __post_init__(self) -> None:
        if self.page_size is not None and self.page_size < 1:
            raise ConfigError(f"The page size must be 1 or more, not {self.page_size}.")
        if not 1 <= self.beam <= limits.BEAM:
            raise ConfigError(f"The beam must be from 1 to {limits.BEAM:,}, not {self.beam}.")
        if self.shortlist < 0:
            raise ConfigError(f"The shortlist must be 0 (exact) or more, not {self.shortlist}.")


class Placed(NamedTuple):
    """One entry per filled slot, page after page."""

    row: np.ndarray
    slot: np.ndarray
    value: np.ndarray
    probabilities: np.ndarray
    breaks_rule: np.ndarray


class _Stack(NamedTuple):
    """Candidates [pages, candidates, ·]."""

    states: np.ndarray
    value_weights: np.ndarray
    keys: np.ndarray
    real: np.ndarray


def build_pages(engine: Backend, encoded: Encoded, search: Search) -> Placed:
    """Ties go to the earlier row, so give each page's candidates in the order of their ids."""
    parts = []
    for rows, real in stacks(encoded.lengths, engine.alone, search.beam):
        states = encode_stack(engine, encoded.inputs, rows, real)
        stack = _Stack(states, encoded.value_weights[rows], encoded.rule_keys[rows], real)
        chosen, predicted, breaks = _fill(engine, stack, search)
        filled = real[:, : chosen.shape[1]]
        for page in np.flatnonzero((breaks & filled)[:, len(search.prefix) :].any(axis=1)):
            alone = _Stack(*(array[page : page + 1, : real[page].sum()] for array in stack))
            size = int(filled[page].sum())
            if (guide := LookAhead(search.rules, alone.keys[0], search.prefix, size)).plan:
                again = _fill(engine, alone, replace(search, beam=1, shortlist=0), guide)
                chosen[page, :size], predicted[page, :size], breaks[page, :size] = (array[0] for array in again)
        pages, slots = filled.nonzero()
        parts.append((rows[pages, 0], rows[pages, chosen[filled]], slots, predicted[filled], breaks[filled]))
    first, row, slot, predicted, breaks = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(first, kind="stable")
    return Placed(
        *(a[order] for a in (row, slot, (encoded.value_weights[row] * predicted).sum(axis=1), predicted, breaks))
    )


class _Paths(NamedTuple):
    """Partial pages [paths, ·]. A page's paths stand together, and its first is always the greedy one."""

    page: np.ndarray
    free: np.ndarray
    usual: np.ndarray  # for a shortlist: each candidate's logits, but for the items just above
    swings: np.ndarray  # and how far from those it was when last scored
    cache: np.ndarray
    chosen: np.ndarray
    predicted: np.ndarray
    breaks: np.ndarray

    @classmethod
    def empty(cls, stack: _Stack, size: int, cache_width: int) -> "_Paths":
        slots = (len(stack.real), size)
        usual, swings = np.zeros((2, *stack.value_weights.shape), np.float32)
        cache = np.empty((*slots, cache_width), np.float32)
        filled = np.zeros(slots, int), np.zeros((*slots, stack.value_weights.shape[2])), np.zeros(slots, bool)
        return cls(np.arange(len(stack.real)), stack.real.copy(), usual, swings, cache, *filled)


def _fill(
    engine: Backend, stack: _Stack, search: Search, guide: LookAhead | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidates [pages, size], their probabilities, and whether each breaks a rule."""
    (pages, count), lengths = stack.real.shape, stack.real.sum(axis=1)
    size = min(search.page_size or count, count)
    penalty = 1 + 4 * size * np.abs(stack.value_weights).sum(axis=2).max(axis=1)  # a broken rule outweighs any value
    paths, total = _Paths.empty(stack, size, engine.cache_width), np.zeros(pages)
    for slot in range(size):
        each, page = np.arange(len(paths.page))[:, None], paths.page[:, None]
        cost = np.where(paths.free, 0, np.inf)
        if search.rules:
            above = stack.keys[page, paths.chosen[:, :slot]]
            cost += blocked(search.rules, stack.keys[paths.page], above) * penalty[page]
        tried, logits, entries = _score(engine, stack, search, paths, slot, cost)
        predicted, cost = probabilities(logits, search.funnel), cost[each, tried]
        value = (predicted * stack.value_weights[page, tried]).sum(axis=2)
        gain = value - cost
        if guide and slot >= len(search.prefix):
            allowed = np.argsort(-gain[0], kind="stable")[: np.count_nonzero(cost == 0)]
            pick = np.flatnonzero(tried[0] == guide.choose(slot, tried[0, allowed]))
        else:
            best = gain.argmax(axis=1)[:, None]
            pick = (gain >= gain[each, best] - _TIE * np.abs(value[each, best])).argmax(axis=1)
        parent = each[:, 0]
        if search.beam > 1:
            gain[lengths[paths.page] <= slot] = np.where(np.arange(gain.shape[1]), -np.inf, 0)  # a full page waits
            parent, pick, total = _widen(total[:, None] + gain, pick, pages, search.beam)
            paths = _Paths(*(array[parent] for array in paths))
        paths.chosen[:, slot], paths.cache[:, slot] = tried[parent, pick], entries[parent, pick]
        paths.predicted[:, slot], paths.breaks[:, slot] = predicted[parent, pick], cost[parent, pick] > 0
        paths.free[np.arange(len(parent)), paths.chosen[:, slot]] = False
    winners = np.arange(pages) * (len(total) // pages) + total.reshape(pages, -1).argmax(axis=1)
    return paths.chosen[winners], paths.predicted[winners], paths.breaks[winners]


def _score(
    engine: Backend, stack: _Stack, search: Search, paths: _Paths, slot: int, cost: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The candidates [paths, n] that are tried for this slot, their logits and their cache entries."""
    each, left = np.arange(len(paths.page))[:, None], stack.real.shape[1] - slot
    shortened = 0 < search.shortlist < left and slot > len(search.prefix)
    if slot < len(search.prefix):
        tried = np.full((len(each), 1), search.prefix[slot])
    elif shortened:
        paths.swings[:] *= _FADING
        promise = (probabilities(paths.usual + paths.swings, search.funnel) * stack.value_weights[paths.page]).sum(
            axis=2
        ) - cost
        tried = np.sort(np.argsort(-promise, axis=1, kind="stable")[:, : search.shortlist], axis=1)
    else:
        tried = np.argsort(~paths.free, axis=1, kind="stable")[:, :left]
    logits, entries = engine.step(stack.states[paths.page[:, None], tried], paths.cache[:, :slot])
    if shortened:  # what the last slot did to the shortlist's median, it probably did to the rest
        paths.usual[:] += np.sort(logits - paths.usual[each, tried], axis=1)[:, search.shortlist // 2, None]
        swing = logits - paths.usual[each, tried]
        paths.usual[each, tried] += _LASTING * swing
        paths.swings[each, tried] = (1 - _LASTING) * swing
    else:
        paths.usual[each, tried] = logits
    return tried, logits, entries


def _widen(totals: np.ndarray, greedy: np.ndarray, pages: int, beam: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each page's best extensions, as parent path, pick and total. The greedy one stays, so a beam never does worse."""
    paths = len(totals) // pages
    merit = totals.reshape(pages, -1).copy()
    merit[np.arange(pages), greedy[::paths]] = np.inf
    parent, pick = np.divmod(np.argsort(-merit, axis=1, kind="stable")[:, :beam], totals.shape[1])
    parent = (parent + np.arange(pages)[:, None] * paths).ravel()
    return parent, pick.ravel(), totals[parent, pick.ravel()]
