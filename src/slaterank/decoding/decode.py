"""The decoding loop for one stack of pages: mask by the rules, choose whom to score, score, pick, append."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank import limits
from slaterank.decoding import greedy
from slaterank.decoding.backend import STACK_ROWS, ItemStates, KVCache
from slaterank.decoding.beam import Beam
from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.rules.forms import Partial
from slaterank.decoding.rules.look_ahead import LookAhead
from slaterank.decoding.scorer import Scorer
from slaterank.decoding.shortlist import Estimates, most_promising
from slaterank.errors import ConfigError


@dataclass(frozen=True)
class Search:
    page_size: int | None = None
    beam: int = 1
    shortlist: int = 0
    depth: int = limits.PAGE_ITEMS  # later slots are filled by the scores of the last decoded one

    def __post_init__(self) -> None:
        if self.page_size is not None and self.page_size < 1:
            raise ConfigError(f"The page size must be 1 or more, not {self.page_size}.")
        if not 1 <= self.beam <= limits.BEAM:
            raise ConfigError(f"The beam must be from 1 to {limits.BEAM:,}, not {self.beam}.")
        if self.shortlist < 0:
            raise ConfigError(f"The shortlist must be 0 (exact) or more, not {self.shortlist}.")


class StackCandidates(NamedTuple):
    """[pages, candidates, ·]"""

    state_rows: np.ndarray  # into the item states
    real: np.ndarray
    value_weights: np.ndarray  # a slot's value is these, dotted with the targets' probabilities
    categories: np.ndarray  # for the pair effects

    def page(self, at: int) -> "StackCandidates":
        cells = np.s_[at : at + 1, : self.real[at].sum()]
        return StackCandidates(*(array[cells] for array in self))


class Filled(NamedTuple):
    """[paths, slots, ·]"""

    placed: np.ndarray  # candidates
    logits: np.ndarray
    severity: np.ndarray  # of the rules that each breaks

    def take(self, paths: np.ndarray) -> "Filled":
        return Filled(*(array[paths] for array in self))


class Decoder:
    """Holds the paths of one search. There is one path per page, until a beam widens them."""

    def __init__(
        self,
        scorer: Scorer,
        states: ItemStates,
        candidates: StackCandidates,
        rules: StackRules,
        search: Search,
        guide: LookAhead | None = None,
    ) -> None:
        self._scorer = scorer
        self._states = states
        self._candidates = candidates
        self._rules = rules
        self._search = search
        self._guide = guide
        pages = len(candidates.real)
        self._size = int(rules.grid.sizes.max())
        self._beam = Beam(pages, search.beam) if search.beam > 1 else None
        self._page = np.arange(pages)
        self._free = candidates.real.copy()
        self._cache = KVCache.allocate(pages, min(self._size, search.depth), scorer.backend.cache_widths)
        slots = (pages, self._size)
        targets = candidates.value_weights.shape[2]
        self._filled = Filled(np.zeros(slots, int), np.zeros((*slots, targets), np.float32), np.zeros(slots))
        # The pointwise logits are the first estimates. Without them, every candidate is scored once.
        self._has_estimates = scorer.layout.config.model.residual
        first_logits = np.broadcast_to(states.pointwise[candidates.state_rows], candidates.value_weights.shape)
        self._estimates = Estimates.starting_at(first_logits)

    def run(self) -> Filled:
        for slot in range(self._size):
            allowed, severity = self._mask(slot)
            pair_logits = self._pair_logits(slot)
            tried = self._choose_whom_to_score(slot, allowed, pair_logits)
            logits, entries = self._score(slot, tried)
            cells = np.arange(len(tried))[:, None], tried
            if pair_logits is not None:
                logits = logits + pair_logits[cells]
            values = self._values(slot, logits, self._candidates.value_weights[self._page[:, None], tried])
            parents, picks = self._pick(slot, tried, np.where(allowed[cells], values, -np.inf), severity[cells])
            self._append(slot, tried[parents, picks], logits[parents, picks], severity[cells][parents, picks])
            self._cache_entries(slot, entries and entries.take(parents, picks))
        return self._filled.take(self._beam.winners()) if self._beam else self._filled

    def _mask(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Who may take this slot: those who break no rule or, if all do, the least important ones."""
        partial = Partial(self._page, self._filled.placed[:, :slot], self._free)
        allowed = self._rules.open_to(partial)
        severity = self._rules.severity(partial)
        if self._rules.forms:
            allowed = allowed & (severity <= np.where(allowed, severity, np.inf).min(axis=1, keepdims=True))
        if self._guide:
            allowed = allowed | self._guide.planned(slot, self._free[0])
        return allowed, severity

    def _pair_logits(self, slot: int) -> np.ndarray | None:
        if not self._scorer.pair_effects.tables:
            return None
        categories = self._candidates.categories
        above = categories[self._page[:, None], self._filled.placed[:, :slot]]
        return self._scorer.pair_effects.below(categories[self._page], above)

    def _choose_whom_to_score(self, slot: int, allowed: np.ndarray, pair_logits: np.ndarray | None) -> np.ndarray:
        """[paths, n]: all who are left, a shortlist, or just the pinned item."""
        left = self._free.shape[1] - slot
        shortlist = self._search.shortlist
        is_last_decoded = slot == self._search.depth - 1 and slot < self._size - 1
        if self._rules.has_pins and allowed.sum(axis=1).max() <= 1 and not is_last_decoded:
            return allowed.argmax(axis=1)[:, None]
        if slot >= self._search.depth or not (0 < shortlist < left and self._has_estimates):
            return np.argsort(~self._free, axis=1, kind="stable")[:, :left]
        self._estimates.decay()
        logits = self._estimates.logits if pair_logits is None else self._estimates.logits + pair_logits
        values = np.where(allowed, self._values(slot, logits, self._candidates.value_weights[self._page]), -np.inf)
        if self._guide:
            values[0, np.where(self._guide.planned(slot, self._free[0]), values[0], -np.inf).argmax()] = np.inf
        return most_promising(values, shortlist)

    def _score(self, slot: int, tried: np.ndarray) -> tuple[np.ndarray, KVCache | None]:
        if slot >= self._search.depth:
            return self._estimates.logits[np.arange(len(tried))[:, None], tried], None
        logits, entries = self._step(slot, self._candidates.state_rows[self._page[:, None], tried])
        if tried.shape[1] == self._free.shape[1] - slot:
            self._estimates.replace(tried, logits)
            self._has_estimates = True
        elif tried.shape[1] > 1:
            self._estimates.update(tried, logits)
        return logits, entries

    def _step(self, slot: int, rows: np.ndarray) -> tuple[np.ndarray, KVCache | None]:
        """A wide beam is scored in parts, and its cache entries are dropped, which bounds the memory."""
        backend = self._scorer.backend
        paths_at_once = max(1, 2 * STACK_ROWS // rows.shape[1])
        if len(rows) <= paths_at_once:
            return backend.step(self._states, rows, self._cache.take(np.s_[:], np.s_[:slot]))
        parts = [np.s_[start : start + paths_at_once] for start in range(0, len(rows), paths_at_once)]
        logits = [backend.step(self._states, rows[part], self._cache.take(part, np.s_[:slot]))[0] for part in parts]
        return np.concatenate(logits), None

    def _values(self, slot: int, logits: np.ndarray, value_weights: np.ndarray) -> np.ndarray:
        return np.einsum("pnt,pnt->pn", self._scorer.probabilities(logits, slot), value_weights)

    def _pick(
        self, slot: int, tried: np.ndarray, values: np.ndarray, severity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The path that each new path continues, and its pick among `tried`."""
        paths = np.arange(len(values))
        if self._guide:
            preferred = np.lexsort((-values[0], severity[0]))
            preferred = preferred[values[0, preferred] > -np.inf]
            return paths, preferred[[self._guide.choose(slot, tried[0, preferred].tolist())]]
        if not self._beam or slot >= self._search.depth:
            return paths, greedy.best(values)
        # In the sum over a path, a broken rule outweighs any value. A page that is already full waits.
        penalties = 1 + 4 * self._size * np.abs(self._candidates.value_weights).sum(axis=2).max(axis=1)
        values = values - penalties[self._page, None] * (severity > 0)
        values[self._rules.grid.sizes[self._page] <= slot] = np.where(np.arange(values.shape[1]), -np.inf, 0)
        parents, picks = self._beam.extend(values)
        self._follow(parents, slot)
        return parents, picks

    def _follow(self, parents: np.ndarray, slot: int) -> None:
        self._page = self._page[parents]
        self._free = self._free[parents]
        self._filled = self._filled.take(parents)
        self._estimates = self._estimates.take(parents)
        earlier = self._cache
        self._cache = KVCache.allocate(len(parents), slot + 1, self._scorer.backend.cache_widths)
        for new, old in zip(self._cache, earlier, strict=True):
            new[:, :slot] = old[parents, :slot]

    def _append(self, slot: int, chosen: np.ndarray, logits: np.ndarray, severity: np.ndarray) -> None:
        filled = self._filled
        filled.placed[:, slot] = chosen
        filled.logits[:, slot] = logits
        filled.severity[:, slot] = severity
        self._free[np.arange(len(chosen)), chosen] = False

    def _cache_entries(self, slot: int, entries: KVCache | None) -> None:
        if slot >= self._search.depth:
            return
        if entries is None:
            rows = self._candidates.state_rows[self._page, self._filled.placed[:, slot], None]
            again = self._scorer.backend.step(self._states, rows, self._cache.take(np.s_[:], np.s_[:slot]))[1]
            entries = KVCache(*(entry[:, 0] for entry in again))
        self._cache.write(slot, entries)
