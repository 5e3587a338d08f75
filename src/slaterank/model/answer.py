"""One request in, one page out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slaterank.decoding.given_order import build_in_order
from slaterank.decoding.rules.shuffling import shuffle_page
from slaterank.decoding.search import Candidates, Placed, build_pages
from slaterank.features.block import Block, Fields
from slaterank.features.encoder import DataIssues
from slaterank.model.explain import explain
from slaterank.model.ranker import Ranker
from slaterank.model.request import RankRequest, RequestItems, check_against
from slaterank.model.terms import Terms, ValuedPages


@dataclass
class Exploration:
    rng: np.random.Generator
    top: int | None = None


@dataclass
class Answer:
    """`items` are the answer's entries. `sources`, `places` and `money` say more of each, for the log."""

    items: list[dict[str, Any]] = field(default_factory=list)
    sources: list[Fields] = field(default_factory=list)  # the request's own items
    places: list[int] = field(default_factory=list)  # in the caller's order, from 0
    money: dict[str, list[float]] = field(default_factory=dict)  # by column, with the catalogue's values filled in
    ignored: list[str] = field(default_factory=list)
    missing_rule_columns: list[str] = field(default_factory=list)
    candidate_count: int = 0
    unpriced: int = 0
    count_issues: Callable[[], DataIssues] = DataIssues  # for the metrics, once the answer has gone


class PageRequest:
    """A request, resolved against one model and its policy."""

    def __init__(
        self,
        ranker: Ranker,
        request: RankRequest,
        listed: RequestItems | None = None,
        past_items: dict[str, Fields] | None = None,
    ) -> None:
        """`past_items` has the current fields of the histories' items, where they differ from the catalogue's."""
        config = ranker.config
        check_against(config, request)
        self._ranker = ranker
        self._request = request
        self._past_items = past_items
        self._listed = listed or RequestItems.of(request, config.columns.item)
        self._pinned_slots = self._listed.pinned_slots(request)
        self._earlier = len(self._listed.shown)
        self._last_slot = request.page_size and self._earlier + request.page_size
        self._plan = ranker.request_plan
        self._plan.fill_upstream_ranks(self._listed)

        self._book = ranker.rule_book.with_request(request.rules, request.value)
        context = self._plan.when_cells(request, self._book)
        self._terms = self._book.terms(context)
        self._absent_from_context = [name for name, cell in context.items() if cell is None]

    def answer(self, beam: int = 1, shortlist: int = 0, exploration: Exploration | None = None) -> Answer:
        ranker = self._ranker
        if not self._listed.ids:
            return Answer(ignored=self._plan.ignored(self._request, self._book, set()))
        valued = ranker.valued_pages(self._block())
        candidates = self._candidates(valued, self._terms)
        placed = build_pages(ranker.scorer, candidates, ranker.search(self._last_slot, beam, shortlist))
        placed, shuffled = self._explored(candidates, placed, exploration)
        if shuffled.any():
            placed = _scored_again(ranker, candidates, placed)

        placed = placed.take(np.s_[self._earlier :])
        scores = {"value": placed.value, **ranker.label_columns(placed.probabilities)}
        answer = self._answer(valued, self._terms, placed, scores, shuffled[self._earlier :])
        if self._request.explain:
            parts = explain(ranker, candidates, placed)
            for at, entry in enumerate(answer.items):
                entry["why"] = {part: float(values[at]) for part, values in parts.items()}
        return answer

    def answer_in_request_order(self, exploration: Exploration | None = None) -> Answer:
        """The `upstream` arm: pins and the policy's rules hold, and there are no scores.

        The other rules do not arrange its page, but a shuffle leaves alone what they hold.
        """
        ranker = self._ranker
        if not self._listed.ids:
            return Answer(ignored=self._plan.ignored(self._request, self._book, set()))
        valued = ranker.unscored_pages(self._block())
        of_policy = set(ranker.rule_book.policy_rules)
        terms = self._terms._replace(rules=[rule for rule in self._terms.rules if rule in of_policy])
        candidates = self._candidates(valued, terms)
        placed = build_in_order(ranker.encoder.layout, candidates, self._listed.places, self._last_slot)
        under_all_rules = self._candidates(valued, self._terms) if exploration else candidates
        placed, shuffled = self._explored(under_all_rules, placed, exploration)

        placed = placed.take(np.s_[self._earlier :])
        score_names = ("value", *(f"p_{label}" for label in ranker.config.labels))
        scores = dict.fromkeys(score_names, np.full(len(placed.row), None))
        return self._answer(valued, terms, placed, scores, shuffled[self._earlier :])

    def _block(self) -> Block:
        context = self._request.context or {}
        return self._plan.block(context, self._listed, self._book, self._terms.rules, self._past_items or {})

    def _candidates(self, valued: ValuedPages, terms: Terms) -> Candidates:
        candidates = valued.candidates(self._ranker.encoder.layout.targets, [terms])
        constraints = candidates.constraints
        constraints.earlier_slots = self._earlier
        for row, slot in self._pinned_slots.items():
            constraints.pinned_slots[row] = slot
            constraints.excluded[row] &= slot >= self._earlier  # what was shown has been seen, whatever holds now
        return candidates

    @staticmethod
    def _explored(candidates: Candidates, placed: Placed, exploration: Exploration | None) -> tuple[Placed, np.ndarray]:
        """The page with some slots shuffled, and which those are."""
        if not exploration or len(placed.row) < 2:
            return placed, np.zeros(len(placed.row), bool)
        order, shuffled = shuffle_page(candidates.constraints.take(placed.row), exploration.top, exploration.rng)
        return placed.take(order)._replace(slot=placed.slot), shuffled

    def _answer(
        self, valued: ValuedPages, terms: Terms, placed: Placed, scores: dict[str, np.ndarray], shuffled: np.ndarray
    ) -> Answer:
        config = self._ranker.config
        columns = {"rank": placed.slot + 1, **scores, "shuffled": shuffled}
        is_scored = scores["value"].dtype != object
        if terms.rules or (self._request.pins and is_scored):
            columns |= {"breaks_rule": placed.breaks_rule, "rule": placed.rule}
        candidates = self._listed.fields
        sources = [candidates[row] for row in placed.row.tolist()]
        ids = (item[config.columns.item] for item in sources)
        entries = zip(ids, *(values.tolist() for values in columns.values()), strict=True)

        encoded = valued.encoded
        encoder = self._ranker.encoder
        names = (config.columns.item, *columns)
        return Answer(
            items=[dict(zip(names, entry, strict=True)) for entry in entries],
            sources=sources,
            places=self._listed.places[placed.row].tolist(),
            money={config.money[name]: amounts[placed.row].tolist() for name, amounts in encoded.money.items()},
            ignored=self._plan.ignored(self._request, self._book, valued.block.fields),
            missing_rule_columns=list(dict.fromkeys(valued.empty_columns(terms.rules) + self._absent_from_context)),
            candidate_count=len(candidates),
            unpriced=encoded.money_issues["unpriced", config.columns.price or ""],
            count_issues=lambda: encoded.issues + encoder.count_outliers(encoded),
        )


def _scored_again(ranker: Ranker, candidates: Candidates, placed: Placed) -> Placed:
    """A shuffled page, as it will be shown."""
    decoded = min(len(placed.row), ranker.config.rank.depth)
    logits = placed.logits.copy()
    logits[:decoded] = ranker.scorer.shown_logits(candidates.inputs.take(placed.row[:decoded]), np.array([decoded]))
    probabilities = ranker.scorer.probabilities(logits, placed.slot, candidates.factors.take(placed.row))
    return placed._replace(logits=logits, probabilities=probabilities)
