"""Building pages from candidates, under their rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from slaterank.decoding.backend import ItemStates, Stack, stacks
from slaterank.decoding.beam import BeamSearch
from slaterank.decoding.charge import Charge, charged_weights
from slaterank.decoding.decode import Filled, GreedySearch, Search, StackCandidates
from slaterank.decoding.guided import GuidedSearch
from slaterank.decoding.rules.constraints import Constraints, StackRules
from slaterank.decoding.rules.look_ahead import LookAhead
from slaterank.decoding.scorer import RowFactors, Scorer, check_finite
from slaterank.features.layout import Inputs
from slaterank.logs.pages import page_of_rows, page_starts


@dataclass
class Candidates:
    """Whole pages, with all that decides them besides the model. `model/terms.py` resolves that.

    Ties go to the earlier row, so give each page's rows in the order of their ids.
    """

    inputs: Inputs
    lengths: np.ndarray
    value_weights: np.ndarray  # [rows, targets]: a slot's value is these, dotted with the targets' probabilities
    constraints: Constraints
    charge: Charge | None = None
    factors: RowFactors = field(default_factory=RowFactors)

    def take(self, rows: np.ndarray, lengths: np.ndarray) -> "Candidates":
        charge = self.charge and self.charge.take(rows)
        constraints = self.constraints.take(rows)
        factors = self.factors.take(rows)
        return Candidates(self.inputs.take(rows), lengths, self.value_weights[rows], constraints, charge, factors)


class Placed(NamedTuple):
    """One entry per filled slot, page after page."""

    row: np.ndarray
    slot: np.ndarray  # from 0
    logits: np.ndarray  # of relevance, given the items above
    probabilities: np.ndarray
    value_weights: np.ndarray  # less any charge for competition
    rule: np.ndarray  # the name of the rule that gave way here or placed the item, or None
    breaks_rule: np.ndarray
    gave_up: np.ndarray  # on this page, the search for a way to meet all the rules

    @property
    def value(self) -> np.ndarray:
        return (self.probabilities * self.value_weights).sum(axis=1)

    def take(self, entries: np.ndarray | slice) -> "Placed":
        return Placed(*(array[entries] for array in self))


def build_pages(scorer: Scorer, candidates: Candidates, search: Search) -> Placed:
    parts = [_StackBuilder(scorer, candidates, stack, search).run() for stack in _stacks(scorer, candidates, search)]
    if len(parts) == 1 and len(candidates.lengths) == 1:
        return parts[0]
    none = np.zeros(0, int)
    no_values = candidates.value_weights[:0]
    nothing = Placed(none, none, no_values, no_values, no_values, none.astype(object), none > 0, none > 0)
    placed = Placed(*map(np.concatenate, zip(nothing, *parts, strict=True)))
    return placed.take(np.argsort(page_of_rows(candidates.lengths)[placed.row], kind="stable"))


def _stacks(scorer: Scorer, candidates: Candidates, search: Search) -> Iterator[Stack]:
    """Of the candidates that no rule excludes. The pages of one stack have the same rules and position bias."""
    page_of_row = page_of_rows(candidates.lengths)
    starts = page_starts(candidates.lengths)
    kinds = candidates.constraints.applies[starts]
    if (surfaces := _surfaces(scorer, candidates)) is not None:
        kinds = np.column_stack([kinds, surfaces[starts]])
    are_alike = (kinds == kinds[:1]).all()
    rule_set = np.zeros(len(kinds), int) if are_alike else np.unique(kinds, axis=0, return_inverse=True)[1]
    for set_number in range(rule_set.max(initial=-1) + 1):
        eligible = np.flatnonzero(~candidates.constraints.excluded & (rule_set[page_of_row] == set_number))
        counts = np.bincount(page_of_row[eligible])
        (pages,) = counts.nonzero()
        for stack in stacks(counts[pages], max(1, scorer.stack_rows // search.beam)):
            yield Stack(pages[stack.pages], eligible[stack.rows], stack.real)


def _surfaces(scorer: Scorer, candidates: Candidates) -> np.ndarray | None:
    return candidates.factors.surfaces if scorer.position_bias.by_surface.size else None


class _StackBuilder:
    def __init__(self, scorer: Scorer, candidates: Candidates, stack: Stack, search: Search) -> None:
        if (surfaces := _surfaces(scorer, candidates)) is not None:
            scorer = scorer.on_surface(int(surfaces[stack.rows[0, 0]]))
        self._scorer = scorer
        self._constraints = candidates.constraints
        self._factors = candidates.factors
        self._stack = stack
        self._search = search
        self._sizes = np.minimum(stack.real.sum(axis=1), search.page_size or stack.real.shape[1])

        real_rows = stack.rows[stack.real]
        is_everything = len(real_rows) == len(candidates.value_weights) and len(stack.pages) == 1
        inputs = candidates.inputs if is_everything else candidates.inputs.take(real_rows)
        self._states: ItemStates = scorer.backend.encode(inputs)
        state_rows = stack.packed_rows
        self._weights = candidates.value_weights[stack.rows]
        factors = candidates.factors.take(stack.rows)
        if candidates.charge:
            alone = scorer.probabilities(scorer.pointwise_logits(self._states)[state_rows], 0, factors)
            self._weights = charged_weights(scorer, candidates.charge, stack, self._weights, alone, self._sizes)
        categories = scorer.pair_effects.categories(inputs, scorer.layout)[state_rows]
        # The loop sees only values, so the demand goes into the weights.
        in_demand = self._weights if factors.demand is None else self._weights * factors.demand
        self._candidates = StackCandidates(state_rows, stack.real, in_demand, categories)

    def run(self) -> Placed:
        rules = StackRules(self._constraints, self._stack.rows, self._stack.real, self._sizes)
        filled = self._fill(rules)
        slots = np.arange(filled.placed.shape[1])
        is_filled = slots < self._sizes[:, None]
        is_new = is_filled & (slots >= self._constraints.earlier_slots)
        gave_up = np.zeros(len(is_filled), bool)
        if self._search.looks_ahead and (filled.severity * is_new).any():
            gave_up = self._leave_dead_ends(filled, filled.severity * is_new)

        names, breaks = rules.names(filled.placed, filled.severity)
        pages, slots = is_filled.nonzero()
        cells = pages, filled.placed[is_filled]
        logits = filled.logits[is_filled]
        check_finite(logits)
        return Placed(
            row=self._stack.rows[cells],
            slot=slots,
            logits=logits,
            probabilities=self._scorer.probabilities(logits, slots, self._factors.take(self._stack.rows[cells])),
            value_weights=self._weights[cells],
            rule=names[is_filled],
            breaks_rule=breaks[is_filled],
            gave_up=gave_up[pages],
        )

    def _fill(self, rules: StackRules) -> Filled:
        arguments = self._states, self._candidates, rules, self._search
        if self._search.beam > 1:
            return BeamSearch(self._scorer, *arguments).run()
        compiled = self._scorer.compiled_search(*arguments) if self._scorer.compiled_search else None
        return compiled or GreedySearch(self._scorer, *arguments).run()

    def _leave_dead_ends(self, filled: Filled, severity: np.ndarray) -> np.ndarray:
        """Masking alone can run into one. Pages that break a rule which could be kept are built again, in `filled`.

        Gives the pages on which the look-ahead gave up.
        """
        stack = self._stack
        guides = {}
        gave_up = np.zeros(len(severity), bool)
        for page in np.flatnonzero(severity.any(axis=1)).tolist():
            cells = np.s_[page : page + 1, : stack.real[page].sum()]
            page_rules = StackRules(self._constraints, stack.rows[cells], stack.real[cells], self._sizes[[page]])
            guide = LookAhead(page_rules)
            gave_up[page] = guide.gave_up
            if any(form in guide.kept for form in page_rules.broken_forms(severity[page])):
                guides[page] = guide
        if guides:
            pages = np.array(list(guides))
            rules = StackRules(self._constraints, stack.rows[pages], stack.real[pages], self._sizes[pages])
            candidates = self._candidates.take(pages)
            guided = GuidedSearch(self._scorer, self._states, candidates, rules, self._search, list(guides.values()))
            again = guided.run()
            for array, rebuilt in zip(filled, again, strict=True):
                array[pages, : rebuilt.shape[1]] = rebuilt
        return gave_up
