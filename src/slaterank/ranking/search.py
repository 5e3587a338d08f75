"""Building pages slot by slot over the KV cache: greedy, with a beam, or with a shortlist."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from slaterank import limits
from slaterank.config import Rule
from slaterank.errors import ConfigError
from slaterank.features.encoder import Encoded
from slaterank.ranking.engine import Engine, encode_stack, probabilities, stacks
from slaterank.ranking.rules import LookAhead, blocked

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
    worth: np.ndarray
    keys: np.ndarray
    real: np.ndarray


def build_pages(engine: Engine, encoded: Encoded, search: Search) -> Placed:
    """Ties go to the earlier row, so give each page's candidates in the order of their ids."""
    parts = []
    for rows, real in stacks(encoded.lengths, engine.alone, search.beam):
        states = encode_stack(engine, encoded.inputs, rows, real)
        stack = _Stack(states, encoded.worth[rows], encoded.rule_keys[rows], real)
        chosen, chances, breaks = _fill(engine, stack, search)
        filled = real[:, : chosen.shape[1]]
        for page in np.flatnonzero((breaks & filled)[:, len(search.prefix) :].any(axis=1)):
            alone = _Stack(*(array[page : page + 1, : real[page].sum()] for array in stack))
            size = int(filled[page].sum())
            if (guide := LookAhead(search.rules, alone.keys[0], search.prefix, size)).plan:
                again = _fill(engine, alone, replace(search, beam=1), guide)
                chosen[page, :size], chances[page, :size], breaks[page, :size] = (array[0] for array in again)
        pages, slots = filled.nonzero()
        parts.append((rows[pages, 0], rows[pages, chosen[filled]], slots, chances[filled], breaks[filled]))
    first, row, slot, chances, breaks = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(first, kind="stable")
    return Placed(*(a[order] for a in (row, slot, (encoded.worth[row] * chances).sum(axis=1), chances, breaks)))


def _fill(
    engine: Engine, stack: _Stack, search: Search, guide: LookAhead | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Candidates [pages, size], their probabilities, and whether each breaks a rule.

    A path is one partial page; a page's paths stand together, and its first is always the greedy one.
    """
    pages, count = stack.real.shape
    size, lengths = min(search.page_size or count, count), stack.real.sum(axis=1)
    penalty = 1 + 4 * size * np.abs(stack.worth).sum(axis=2).max(axis=1)  # a broken rule outweighs any value
    page, total, free = np.arange(pages), np.zeros(pages), stack.real.copy()
    cache = np.empty((pages, size, engine.cache_width), np.float32)
    chosen, breaks = np.zeros((pages, size), int), np.zeros((pages, size), bool)
    chances = np.zeros((pages, size, stack.worth.shape[2]))
    guesses = np.zeros(stack.worth.shape, np.float32)  # each candidate's logits, as far as they are known
    for slot in range(size):
        paths, own = np.arange(len(page))[:, None], page[:, None]
        cost = np.where(free, 0, np.inf)
        if search.rules:
            cost += blocked(search.rules, stack.keys[page], stack.keys[own, chosen[:, :slot]]) * penalty[own]
        lazy = 0 < search.shortlist < count - slot and slot > len(search.prefix) and not guide
        if slot < len(search.prefix):
            tried = np.full((len(page), 1), search.prefix[slot])
        elif lazy:
            promise = (probabilities(guesses, search.funnel) * stack.worth[page]).sum(axis=2) - cost
            tried = np.sort(np.argsort(-promise, axis=1, kind="stable")[:, : search.shortlist], axis=1)
        else:
            tried = np.argsort(~free, axis=1, kind="stable")[:, : count - slot]
        logits, entries = engine.step(stack.states[own, tried], cache[:, :slot])
        if search.shortlist:
            if lazy:  # what the last slot did to the shortlist, it probably did to the rest
                guesses += np.sort(logits - guesses[paths, tried], axis=1)[:, search.shortlist // 2, None]
            guesses[paths, tried] = logits
        p = probabilities(logits, search.funnel)
        value, cost = (p * stack.worth[own, tried]).sum(axis=2), cost[paths, tried]
        gain = value - cost
        if guide and slot >= len(search.prefix):
            allowed = np.argsort(-gain[0], kind="stable")[: np.count_nonzero(cost == 0)]
            pick = np.flatnonzero(tried[0] == guide.choose(slot, tried[0, allowed]))
        else:
            best = gain.argmax(axis=1)[:, None]
            pick = (gain >= gain[paths, best] - _TIE * np.abs(value[paths, best])).argmax(axis=1)
        parent = paths[:, 0]
        if search.beam > 1:
            gain[lengths[page] <= slot] = np.where(np.arange(gain.shape[1]), -np.inf, 0)  # a full page waits
            parent, pick, total = _widen(total[:, None] + gain, pick, pages, search.beam)
            page, free, cache, chosen, breaks, chances, guesses = (
                array[parent] for array in (page, free, cache, chosen, breaks, chances, guesses)
            )
        chosen[:, slot], cache[:, slot] = tried[parent, pick], entries[parent, pick]
        chances[:, slot], breaks[:, slot] = p[parent, pick], cost[parent, pick] > 0
        free[np.arange(len(page)), chosen[:, slot]] = False
    winners = np.arange(pages) * (len(page) // pages) + total.reshape(pages, -1).argmax(axis=1)
    return chosen[winners], chances[winners], breaks[winners]


def _widen(totals: np.ndarray, greedy: np.ndarray, pages: int, beam: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each page's best extensions, as parent path, pick and total. The greedy one stays, so a beam never does worse."""
    paths = len(totals) // pages
    merit = totals.reshape(pages, -1).copy()
    merit[np.arange(pages), greedy[::paths]] = np.inf
    parent, pick = np.divmod(np.argsort(-merit, axis=1, kind="stable")[:, :beam], totals.shape[1])
    parent = (parent + np.arange(pages)[:, None] * paths).ravel()
    return parent, pick.ravel(), totals[parent, pick.ravel()]
