"""Handing one page's greedy search to page.c."""

from typing import Any

import numpy as np

from slaterank.corrections.pair_fitting import REACH
from slaterank.decoding import decode, shortlist
from slaterank.decoding.backend import ItemStates
from slaterank.decoding.decode import Filled, Search, StackCandidates
from slaterank.decoding.native.backend import NativeBackend
from slaterank.decoding.native.library import Memory, call, library
from slaterank.decoding.rules.constraints import StackRules
from slaterank.decoding.rules.forms import AtLeast, AtMost, Form, Slots
from slaterank.decoding.scorer import LOGIT_CLIP, Scorer


class CompiledSearch:
    """It gives the page that `GreedySearch` gives."""

    def __init__(self, scorer: Scorer, backend: NativeBackend) -> None:
        self._weights = backend.weights
        self._memory = Memory()
        bias = scorer.position_bias
        tables = scorer.pair_effects.tables.values()
        self._scorer = self._memory.new(
            "Scorer",
            tie=decode.TIE,
            logit_clip=LOGIT_CLIP,
            lasting_share=shortlist.LASTING_SHARE,
            decay=shortlist.DECAY,
            headroom=shortlist.HEADROOM,
            favourites=shortlist.FAVOURITES,
            bias_slots=len(bias.logits),
            examined_slots=len(bias.examination),
            reach=REACH,
            table_count=len(tables),
            repeat_count=len(scorer.pair_effects.repeats),
            repeats=np.array(list(scorer.pair_effects.repeats.values())),
            position_logits=bias.logits,
            examination=bias.examination,
            parents=scorer.layout.targets.parents,
            tables=[self._memory.new("PairTable", size=table.shape[1], logits=table) for table in tables],
        )

    def __call__(
        self, states: ItemStates, candidates: StackCandidates, rules: StackRules, search: Search
    ) -> Filled | None:
        """For a stack of one page, whose candidates are the rows of `states`. None if C does not know a rule's form."""
        memory = Memory()
        grid = rules.grid
        count = len(states.vector)
        size = int(grid.sizes[0])
        compiled_rules = [_rule(form, memory) for form in rules.forms]
        if None in compiled_rules:
            return None

        filled = Filled.blank(1, size, self._weights.decoder.targets)
        page = memory.new(
            "Page",
            candidates=count,
            size=size,
            shortlist=min(search.shortlist, count),
            depth=search.depth,
            rule_count=len(compiled_rules),
            has_pins=rules.has_pins,
            value_weights=candidates.value_weights,
            categories=candidates.categories,
            pins=grid.pins,
            is_pinned=grid.is_pinned,
            rules=compiled_rules,
            **filled._asdict(),
        )
        call("fill_page", self._weights.decoder, self._scorer, memory.states(states), page)
        return filled


def _rule(form: Form, memory: Memory) -> Any:
    """None for a form that C does not know. A subclass of a known one may behave otherwise, so it is unknown too."""
    rule = form.rule
    fields: dict[str, Any]
    if type(form) is Slots:
        fields = {"form": library().SLOTS, "amount": 0, "span": 0, "per_slot": form.is_reserved}
    elif type(form) is AtLeast:
        fields = {
            "form": library().AT_LEAST,
            "amount": rule.at_least,
            "span": rule.top,
            "per_slot": form.openings_after,
        }
    elif type(form) is AtMost:
        fields = {"form": library().AT_MOST, "amount": rule.at_most, "span": rule.within, "per_slot": []}
    else:
        return None
    key_count = int(form.keys.max()) + 1
    return memory.new("Rule", key_width=form.keys.shape[2], key_count=key_count, keys=form.keys, **fields)
