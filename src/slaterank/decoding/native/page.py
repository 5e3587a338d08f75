"""Handing one page's greedy search to `page.c`."""

from typing import Any

import numpy as np

from slaterank.decoding import greedy, shortlist
from slaterank.decoding.backend import ItemStates
from slaterank.decoding.decode import Filled, Search, StackCandidates
from slaterank.decoding.native import library as native
from slaterank.decoding.native.backend import NativeBackend
from slaterank.decoding.pair_effects import REACH
from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.rules.forms import FORMS, Form
from slaterank.decoding.scorer import LOGIT_CLIP, Scorer

HEADROOM = 1.1  # by which a shortlisted candidate is thought able to exceed its estimate; see `count_contenders`


class CompiledSearch:
    """With an endless `HEADROOM` it gives the page that `Decoder` gives, if that has no beam and no look-ahead."""

    def __init__(self, scorer: Scorer, backend: NativeBackend) -> None:
        self._weights = backend.weights
        self._memory = native.Memory()
        bias = scorer.position_bias
        address = self._memory.address
        tables = [native.PairTable(table.shape[1], address(table)) for table in scorer.pair_effects.tables.values()]
        self._scorer = native.Scorer(
            *(greedy.TIE, LOGIT_CLIP, shortlist.LASTING_SHARE, shortlist.DECAY, HEADROOM),
            *(len(bias.logits), len(bias.examination), REACH, len(tables)),
            *(address(bias.logits, np.float64), address(bias.examination, np.float64)),
            address(scorer.layout.targets.parents, np.int64),
            self._memory.structures(native.PairTable, tables),
        )

    def __call__(self, states: ItemStates, candidates: StackCandidates, rules: StackRules, search: Search) -> Filled:
        """For a stack of one page, whose candidates are the rows of `states`."""
        memory = native.Memory()
        grid = rules.grid
        count = len(states.vector)
        size = int(grid.sizes[0])
        targets = self._weights.decoder.targets
        filled = Filled(np.zeros((1, size), np.int64), np.zeros((1, size, targets), np.float32), np.zeros((1, size)))
        page = native.Page(
            *(count, size, min(search.shortlist, count), search.depth, len(rules.forms), rules.has_pins),
            memory.address(candidates.value_weights, np.float64),
            *(memory.address(array, np.int64) for array in (candidates.categories, grid.pins, grid.is_pinned)),
            memory.structures(native.Rule, [_rule(form, size, memory) for form in rules.forms]),
            *(array.ctypes.data for array in filled),
        )
        native.call("fill_page", self._weights.decoder, self._scorer, native.pointers(states), page)
        return filled


def _rule(form: Form, size: int, memory: native.Memory) -> Any:
    """A number beyond the page's size means the same as one just past it, and might not fit in an int64."""
    rule = form.rule
    amount = rule.at_least or rule.at_most or 0
    span = rule.top or rule.within or 0
    return native.Rule(
        *(list(FORMS).index(rule.form), min(amount, size + 1), min(span, size + 1)),
        *(form.keys.shape[2], int(form.keys.max()) + 1),
        *(memory.address(array, np.int64) for array in (form.keys, form.per_slot)),
    )
