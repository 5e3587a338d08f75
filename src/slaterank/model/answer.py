"""One request in, one page out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slaterank.config import Config
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.rules.shuffling import shuffle_page
from slaterank.decoding.search import Candidates, Placed, build_pages, value_weights
from slaterank.features.block import Fields, block_of_request, field_names
from slaterank.features.encoder import DataIssues, Encoded
from slaterank.features.kinds.number import Number
from slaterank.io.notation import Notation
from slaterank.model.explain import explain
from slaterank.model.ranker import Ranker
from slaterank.model.request import CandidateList, RankRequest, check_against


@dataclass
class Exploration:
    rng: np.random.Generator
    top: int | None = None


@dataclass
class Answer:
    """`items` are the answer's entries, and `sources` the request's own item of each."""

    items: list[dict[str, Any]] = field(default_factory=list)
    sources: list[Fields] = field(default_factory=list)
    request_indexes: list[int] = field(default_factory=list)
    prices: list[float] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    missing_rule_columns: list[str] = field(default_factory=list)
    candidate_count: int = 0
    issues: DataIssues = field(default_factory=DataIssues)

    def fill(
        self, item_column: str, candidates: CandidateList, rows: np.ndarray, columns: dict[str, np.ndarray]
    ) -> None:
        self.request_indexes = candidates.request_indexes[rows].tolist()
        self.sources = [candidates.items[at] for at in self.request_indexes]
        ids = (item[item_column] for item in self.sources)
        entries = zip(ids, *(values.tolist() for values in columns.values()), strict=True)
        self.items = [dict(zip((item_column, *columns), entry, strict=True)) for entry in entries]


def answer_request(
    ranker: Ranker, request: RankRequest, beam: int = 1, shortlist: int = 0, exploration: Exploration | None = None
) -> Answer:
    config = ranker.config
    check_against(config, request)
    fill_upstream_ranks(ranker, request)
    candidates = CandidateList.of(request, config.columns.item)
    pinned_slots = candidates.pinned_slots(request)
    rules = [*config.rank.rules, *(request.rules or [])]
    parsers = [*ranker.encoder.parsers, *ranker.rule_columns(rules)]
    answer = Answer(ignored=_ignored(config, request, {parser.column.name for parser in parsers}))
    if not candidates.ids:
        return answer

    notation = Notation(config.data.csv.decimal, config.data.csv.date_format)
    block = block_of_request(request.context or {}, candidates.items, parsers, notation)
    encoded = ranker.encoder.encode(block)
    constraints, answer.missing_rule_columns = ranker.constraints(rules, block, encoded)
    constraints.pinned_slots[list(pinned_slots)] = list(pinned_slots.values())
    weights = value_weights(ranker.encoder.layout, encoded, request.value or config.value)
    search = ranker.search(request.page_size, beam, shortlist)
    placed = build_pages(ranker.scorer, Candidates(encoded.inputs, block.lengths, weights, constraints), search)
    shuffled = np.zeros(len(placed.row), bool)
    if exploration and len(placed.row) > 1:
        placed, shuffled = _explored(ranker, encoded, weights, constraints, placed, exploration)

    columns = {"rank": placed.slot + 1, "value": placed.value, **ranker.label_columns(placed.probabilities)}
    columns["shuffled"] = shuffled
    if rules or request.pins:
        columns |= {"breaks_rule": placed.breaks_rule, "rule": placed.rule}
    answer.fill(config.columns.item, candidates, placed.row, columns)
    if request.explain:
        parts = explain(ranker, encoded.inputs.take(placed.row), weights[placed.row], placed.logits, placed.value)
        for at, entry in enumerate(answer.items):
            entry["why"] = {part: float(values[at]) for part, values in parts.items()}
    answer.prices = encoded.prices[placed.row].tolist()
    answer.candidate_count = block.rows
    answer.issues = encoded.issues
    return answer


def answer_in_request_order(ranker: Ranker, request: RankRequest, exploration: Exploration | None = None) -> Answer:
    """The `upstream` arm: pins hold, but there are no rules or scores. The model only says how the columns read."""
    config = ranker.config
    check_against(config, request)
    fill_upstream_ranks(ranker, request)
    candidates = CandidateList.of(request, config.columns.item)
    pinned_slots = candidates.pinned_slots(request)
    answer = Answer(ignored=_ignored(config, request, {parser.column.name for parser in ranker.encoder.parsers}))
    if not candidates.ids:
        return answer
    notation = Notation(config.data.csv.decimal, config.data.csv.date_format)
    block = block_of_request(request.context or {}, candidates.items, ranker.encoder.parsers, notation)
    constraints = Constraints.none(len(candidates.ids))
    constraints.pinned_slots[list(pinned_slots)] = list(pinned_slots.values())
    order = [row for row in np.argsort(candidates.request_indexes).tolist() if row not in pinned_slots]
    for row in sorted(pinned_slots, key=pinned_slots.__getitem__):
        order.insert(pinned_slots[row], row)
    rows = np.array(order[: request.page_size])
    shuffled = np.zeros(len(rows), bool)
    if exploration:
        moves, shuffled = shuffle_page(constraints.take(rows), exploration.top, exploration.rng)
        rows = rows[moves]
    nulls = np.full(len(rows), None)
    columns = {"rank": np.arange(len(rows)) + 1, "value": nulls, **{f"p_{label}": nulls for label in config.labels}}
    answer.fill(config.columns.item, candidates, rows, columns | {"shuffled": shuffled})
    answer.prices = ranker.encoder.prices(block)[rows].tolist()
    answer.candidate_count = block.rows
    return answer


def fill_upstream_ranks(ranker: Ranker, request: RankRequest) -> None:
    """Where the config has that role and no item has a rank, the items' own order is their rank."""
    name = ranker.config.columns.upstream_rank
    if name is None or any(item.get(name) is not None for item in request.items):
        return
    feature = ranker.encoder.features.declared.get(name)
    counts_from_zero = isinstance(feature, Number) and len(feature.knots) > 0 and feature.knots[0] == 0
    for rank, item in enumerate(request.items, 0 if counts_from_zero else 1):
        item[name] = rank


def _explored(
    ranker: Ranker,
    encoded: Encoded,
    weights: np.ndarray,
    constraints: Constraints,
    placed: Placed,
    exploration: Exploration,
) -> tuple[Placed, np.ndarray]:
    """The page with some slots shuffled, and scored again as it will be shown."""
    order, shuffled = shuffle_page(constraints.take(placed.row), exploration.top, exploration.rng)
    rows = placed.row[order]
    decoded = min(len(rows), ranker.config.rank.depth)
    logits = placed.logits[order]
    logits[:decoded] = ranker.scorer.shown_logits(encoded.inputs.take(rows[:decoded]), np.array([decoded]))
    probabilities = ranker.scorer.probabilities(logits, placed.slot)
    value = (probabilities * weights[rows]).sum(axis=1)
    return Placed(
        rows, placed.slot, logits, probabilities, value, placed.rule[order], placed.breaks_rule[order]
    ), shuffled


def _ignored(config: Config, request: RankRequest, used: set[str]) -> list[str]:
    fields = field_names([request.context or {}, *request.items])
    roles = {
        config.columns.upstream_rank,
        config.columns.user or "user_id",
        config.columns.page,
        config.columns.time or "time",
    }
    return sorted((fields - used - roles) | set(request.model_extra or {}))
