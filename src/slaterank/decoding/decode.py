"""The greedy search for one stack of pages: mask by the rules, choose whom to score, score, pick, append."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank import limits
from slaterank.decoding import shortlist
from slaterank.decoding.backend import ItemStates, KVCache
from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.rules.forms import Partial
from slaterank.decoding.scorer import Scorer
from slaterank.decoding.shortlist import Estimates
from slaterank.errors import ConfigError

TIE = 1e-6  # relative; closer values than this differ by rounding alone


@dataclass(frozen=True)
class Search:
    page_size: int | None = None
    beam: int = 1
    shortlist: int = 0
    depth: int = limits.PAGE_ITEMS  # later slots are filled by the scores of the last decoded one
    looks_ahead: bool = True  # to lead a page out of a dead end of its rules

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

    def take(self, pages: np.ndarray) -> "StackCandidates":
        return StackCandidates(*(array[pages] for array in self))


class Filled(NamedTuple):
    """[paths, slots, ·]"""

    placed: np.ndarray  # candidates
    logits: np.ndarray
    severity: np.ndarray  # of the rules that each breaks

    @classmethod
    def blank(cls, paths: int, slots: int, targets: int) -> "Filled":
        logits = np.zeros((paths, slots, targets), np.float32)
        return cls(np.zeros((paths, slots), np.int64), logits, np.zeros((paths, slots)))

    def take(self, paths: np.ndarray) -> "Filled":
        return Filled(*(array[paths] for array in self))


class Tried(NamedTuple):
    """The candidates that are scored for one slot, [paths, n], in their own order."""

    candidates: np.ndarray
    estimated_values: np.ndarray | None = None  # if they are a shortlist


class GreedySearch:
    """A path is one partial page. Here there is one per page; `BeamSearch` keeps several."""

    def __init__(
        self, scorer: Scorer, states: ItemStates, candidates: StackCandidates, rules: StackRules, search: Search
    ) -> None:
        self._scorer = scorer
        self._states = states
        self._candidates = candidates
        self._rules = rules
        self._search = search
        pages, _, targets = candidates.value_weights.shape
        self._size = int(rules.grid.sizes.max())

        self._page = np.arange(pages)  # of each path
        self._free = candidates.real.copy()
        self._cache = KVCache.allocate(pages, min(self._size, search.depth), scorer.backend.cache_widths)
        self._filled = Filled.blank(pages, self._size, targets)

        # The pointwise logits are the first estimates. Without them, every candidate is scored once.
        self._has_estimates = scorer.layout.config.model.residual
        first_logits = np.broadcast_to(states.pointwise[candidates.state_rows], candidates.value_weights.shape)
        self._estimates = Estimates.starting_at(first_logits)

    def run(self) -> Filled:
        for slot in range(self._size):
            allowed, severity = self._mask(slot)
            pair_logits = self._pair_logits(slot)
            tried = self._choose_whom_to_score(slot, allowed, pair_logits)
            cells = np.arange(len(allowed))[:, None], tried.candidates

            network_logits, entries = self._score(slot, tried.candidates)
            logits = network_logits + pair_logits[cells]
            value_weights = self._candidates.value_weights[self._page[:, None], tried.candidates]
            values = np.where(allowed[cells], self._values(slot, logits, value_weights), -np.inf)
            counts = self._contenders(tried, values)
            self._update_estimates(slot, tried.candidates, network_logits, counts)

            picked = self._pick(slot, tried.candidates, np.where(counts, values, -np.inf), severity[cells])
            self._append(slot, tried.candidates[picked], logits[picked], severity[cells][picked])
            if slot < self._search.depth:
                self._cache.write(slot, entries.take(*picked) if entries else self._entries_of_placed(slot))
        return self._filled

    def _mask(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Who may take this slot: those who break no rule or, if all do, the least important ones."""
        partial = Partial(self._page, self._filled.placed[:, :slot], self._free)
        allowed = self._rules.open_to(partial)
        severity = self._rules.severity(partial)
        if self._rules.forms:
            least_severity = np.where(allowed, severity, np.inf).min(axis=1, keepdims=True)
            allowed = allowed & (severity <= least_severity)
        return allowed, severity

    def _pair_logits(self, slot: int) -> np.ndarray:
        categories = self._candidates.categories
        above = categories[self._page[:, None], self._filled.placed[:, :slot]]
        return self._scorer.pair_effects.below(categories[self._page], above)

    def _choose_whom_to_score(self, slot: int, allowed: np.ndarray, pair_logits: np.ndarray) -> Tried:
        """All who are left, a shortlist, or just the pinned item."""
        left = self._free.shape[1] - slot
        is_last_decoded = slot == self._search.depth - 1 and slot < self._size - 1
        if self._rules.has_pins and allowed.sum(axis=1).max() <= 1 and not is_last_decoded:
            return Tried(allowed.argmax(axis=1)[:, None])
        if slot >= self._search.depth or not (0 < self._search.shortlist < left and self._has_estimates):
            return Tried(np.argsort(~self._free, axis=1, kind="stable")[:, :left])

        self._estimates.decay()
        values = self._estimated_values(slot, allowed, pair_logits)
        chosen = shortlist.most_promising(values, self._search.shortlist)
        return Tried(chosen, np.take_along_axis(values, chosen, 1))

    def _estimated_values(self, slot: int, allowed: np.ndarray, pair_logits: np.ndarray) -> np.ndarray:
        values = self._values(slot, self._estimates.logits + pair_logits, self._candidates.value_weights[self._page])
        return np.where(allowed, values, -np.inf)

    def _score(self, slot: int, tried: np.ndarray) -> tuple[np.ndarray, KVCache | None]:
        if slot >= self._search.depth:
            return self._estimates.logits[np.arange(len(tried))[:, None], tried], None
        return self._step(slot, self._candidates.state_rows[self._page[:, None], tried])

    def _step(self, slot: int, rows: np.ndarray) -> tuple[np.ndarray, KVCache | None]:
        return self._scorer.backend.step(self._states, rows, self._cache.take(np.s_[:], np.s_[:slot]))

    def _values(self, slot: int, logits: np.ndarray, value_weights: np.ndarray) -> np.ndarray:
        return np.einsum("pnt,pnt->pn", self._scorer.probabilities(logits, slot), value_weights)

    def _contenders(self, tried: Tried, values: np.ndarray) -> np.ndarray:
        if tried.estimated_values is None:
            return np.ones(values.shape, bool)
        return shortlist.contenders(tried.estimated_values, values)

    def _update_estimates(self, slot: int, tried: np.ndarray, logits: np.ndarray, counts: np.ndarray) -> None:
        if slot >= self._search.depth:
            return
        if tried.shape[1] == self._free.shape[1] - slot:
            self._estimates.replace(tried, logits)
            self._has_estimates = True
        elif tried.shape[1] > 1:
            self._estimates.update(tried, logits, counts)

    def _pick(
        self, slot: int, tried: np.ndarray, values: np.ndarray, severity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The path that each new path continues, and its pick among `tried`."""
        return np.arange(len(values)), best(values)

    def _append(self, slot: int, chosen: np.ndarray, logits: np.ndarray, severity: np.ndarray) -> None:
        self._filled.placed[:, slot] = chosen
        self._filled.logits[:, slot] = logits
        self._filled.severity[:, slot] = severity
        self._free[np.arange(len(chosen)), chosen] = False

    def _entries_of_placed(self, slot: int) -> KVCache:
        rows = self._candidates.state_rows[self._page, self._filled.placed[:, slot], None]
        _, entries = self._scorer.backend.step(self._states, rows, self._cache.take(np.s_[:], np.s_[:slot]))
        return KVCache(*(entry[:, 0] for entry in entries))


def best(values: np.ndarray) -> np.ndarray:
    """[paths, n], with -inf for whoever is not allowed -> [paths]. Ties go to the first, which has the smaller id."""
    top = values.max(axis=1, keepdims=True)
    return (values >= top - TIE * np.abs(top)).argmax(axis=1)
