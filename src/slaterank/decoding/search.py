"""Building pages from candidates, under their rules."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank.decoding.backend import ItemStates, Stack, stacks
from slaterank.decoding.beam import BeamSearch
from slaterank.decoding.decode import Filled, GreedySearch, Search, StackCandidates
from slaterank.decoding.guided import GuidedSearch
from slaterank.decoding.rules.constraints import Constraints, StackRules
from slaterank.decoding.rules.look_ahead import LookAhead
from slaterank.decoding.scorer import Scorer, check_finite
from slaterank.features.encoder import Encoded
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.pages import page_of_rows


@dataclass
class Candidates:
    """Whole pages. Ties go to the earlier row, so give each page's rows in the order of their ids."""

    inputs: Inputs
    lengths: np.ndarray
    value_weights: np.ndarray  # [rows, targets]
    constraints: Constraints

    def take(self, rows: np.ndarray, lengths: np.ndarray) -> "Candidates":
        return Candidates(self.inputs.take(rows), lengths, self.value_weights[rows], self.constraints.take(rows))


class Placed(NamedTuple):
    """One entry per filled slot, page after page."""

    row: np.ndarray
    slot: np.ndarray  # from 0
    logits: np.ndarray  # of relevance, given the items above
    probabilities: np.ndarray
    value: np.ndarray
    rule: np.ndarray  # the name of the rule that gave way here or placed the item, or None
    breaks_rule: np.ndarray


def value_weights(layout: Layout, encoded: Encoded, value: dict[str, float]) -> np.ndarray:
    """[rows, targets]: the weights that make a slot's value of its probabilities."""
    targets = layout.targets
    weights = encoded.boosts[:, None] * targets.gains.dot([value.get(label, 0.0) for label in targets.labels])
    if layout.config.columns.price:
        weights[:, targets.last] += value.get("gmv", 0.0) * encoded.prices * encoded.boosts
    return weights


def build_pages(scorer: Scorer, candidates: Candidates, search: Search) -> Placed:
    page_of_row = page_of_rows(candidates.lengths)
    eligible = np.flatnonzero(~candidates.constraints.excluded)
    eligible_counts = np.bincount(page_of_row[eligible])
    (pages,) = eligible_counts.nonzero()
    nothing = np.zeros(0, int)
    parts = [(nothing, nothing, candidates.value_weights[:0], nothing.astype(object), nothing.astype(bool))]
    for stack in stacks(eligible_counts[pages], max(1, scorer.stack_rows // search.beam)):
        stack = Stack(pages[stack.pages], eligible[stack.rows], stack.real)
        parts.append(_build_stack(scorer, candidates, stack, search))
    row, slot, logits, rule, breaks = map(np.concatenate, zip(*parts, strict=True))
    check_finite(logits)
    probabilities = scorer.probabilities(logits, slot)
    value = (probabilities * candidates.value_weights[row]).sum(axis=1)
    order = np.argsort(page_of_row[row], kind="stable")
    return Placed(*(array[order] for array in (row, slot, logits, probabilities, value, rule, breaks)))


def _build_stack(
    scorer: Scorer, candidates: Candidates, stack: Stack, search: Search
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    real_rows = stack.rows[stack.real]
    is_everything = len(real_rows) == len(candidates.value_weights) and len(stack.pages) == 1
    inputs = candidates.inputs if is_everything else candidates.inputs.take(real_rows)
    states = scorer.backend.encode(inputs)
    categories = scorer.pair_effects.categories(inputs, scorer.layout)[stack.packed_rows]
    own = StackCandidates(stack.packed_rows, stack.real, candidates.value_weights[stack.rows], categories)
    sizes = np.minimum(stack.real.sum(axis=1), search.page_size or stack.real.shape[1])
    rules = StackRules(candidates.constraints, stack.rows, stack.real, sizes)
    filled = _fill(scorer, states, own, rules, search)
    is_filled = np.arange(filled.placed.shape[1]) < sizes[:, None]

    # Masking alone can run into a dead end. Those few pages are built again, with a look-ahead.
    for at in np.flatnonzero(((filled.severity > 0) & is_filled).any(axis=1)).tolist():
        page = own.page(at)
        page_rules = StackRules(candidates.constraints, stack.rows[[at], : page.real.size], page.real, sizes[[at]])
        if (guide := LookAhead(page_rules)).kept and _breaks_any(guide, page_rules, filled.take(np.array([at]))):
            again = GuidedSearch(scorer, states, page, guide, search).run()
            for array, rebuilt in zip(filled, again, strict=True):
                array[at, : sizes[at]] = rebuilt[0]
    names, breaks = rules.names(filled.placed, filled.severity)
    page_at, slots = is_filled.nonzero()
    rows = stack.rows[page_at, filled.placed[is_filled]]
    return rows, slots, filled.logits[is_filled], names[is_filled], breaks[is_filled]


def _fill(scorer: Scorer, states: ItemStates, candidates: StackCandidates, rules: StackRules, search: Search) -> Filled:
    if search.beam > 1:
        return BeamSearch(scorer, states, candidates, rules, search).run()
    compiled = scorer.compiled_search(states, candidates, rules, search) if scorer.compiled_search else None
    return compiled or GreedySearch(scorer, states, candidates, rules, search).run()


def _breaks_any(guide: LookAhead, rules: StackRules, page: Filled) -> bool:
    """Whether the page breaks a rule that the look-ahead could keep."""
    severity = page.severity[0, : rules.grid.sizes[0]]
    return any(form in guide.kept for form in rules.broken_forms(severity))
