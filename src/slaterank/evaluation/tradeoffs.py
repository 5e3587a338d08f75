"""What the rules cost, and what other value weights would earn, by the model's own predictions on a sample of pages."""

from dataclasses import dataclass, replace

import numpy as np

from slaterank.config.rules import Rule
from slaterank.decoding.search import Candidates, Placed, build_pages, value_weights
from slaterank.features.block import block_of_frame
from slaterank.logs.pages import Pages, page_of_rows
from slaterank.logs.roles import item_column
from slaterank.model.batch import order_by_id
from slaterank.model.ranker import Ranker

_GMV_SHARES = (0, 0.2, 0.4, 0.6, 0.8, 1)


@dataclass
class RuleCost:
    rule: str
    binds: float  # the share of pages that would differ without it
    gives_way: float  # the share on which it could not be met
    cost: float  # the share of the value that it costs


@dataclass
class Tradeoff:
    value: dict[str, float]
    first_label: float  # expected per page
    gmv: float


class Rebuilder:
    def __init__(self, ranker: Ranker, sample: Pages) -> None:
        self._ranker = ranker
        self._rules = ranker.config.rank.rules
        self._lengths = sample.lengths
        frame = sample.frame[order_by_id(sample, item_column(ranker.config).key)]
        self._block = block_of_frame(
            frame, sample.lengths, [*ranker.encoder.parsers, *ranker.rule_columns(self._rules)]
        )
        self._encoded = ranker.encoder.encode(self._block)

    def rule_costs(self) -> list[RuleCost]:
        """Each rule against the same pages without it."""
        value = self._ranker.config.value
        costs = []
        with_all = self._build(self._rules, value)
        page = page_of_rows(self._lengths)
        for rule in self._rules:
            without = self._build([other for other in self._rules if other is not rule], value)
            differs = self._slots(with_all) != self._slots(without)
            gave_way = with_all.row[with_all.breaks_rule & (with_all.rule == rule.name)]
            binds, gives_way = (len(np.unique(pages)) / len(self._lengths) for pages in (page[differs], page[gave_way]))
            costs.append(
                RuleCost(rule.name, binds, gives_way, float(1 - with_all.value.sum() / (without.value.sum() or 1)))
            )
        return costs

    def tradeoffs(self) -> list[Tradeoff]:
        """From the first label alone to GMV alone. The label's weight is scaled to what it earns in GMV."""
        label = self._ranker.config.labels[0]
        gmv_only = self._earnings({"gmv": 1.0})
        rate = gmv_only.gmv / max(gmv_only.first_label, 1e-30) or 1
        values = ({label: float(f"{(1 - share) * rate:.2g}"), "gmv": share} for share in _GMV_SHARES[:-1])
        return [*map(self._earnings, values), gmv_only]

    def _earnings(self, value: dict[str, float]) -> Tradeoff:
        placed = self._build(self._rules, value)
        layout = self._ranker.encoder.layout
        unboosted = replace(self._encoded, boosts=np.ones(self._block.rows))
        names = layout.targets.labels[0], "gmv"
        weights = (value_weights(layout, unboosted, {name: 1})[placed.row] for name in names)
        return Tradeoff(value, *(float((placed.probabilities * own).sum() / len(self._lengths)) for own in weights))

    def _build(self, rules: list[Rule], value: dict[str, float]) -> Placed:
        ranker = self._ranker
        constraints, _ = ranker.constraints(rules, self._block, self._encoded)
        weights = value_weights(ranker.encoder.layout, self._encoded, value)
        candidates = Candidates(self._encoded.inputs, self._lengths, weights, constraints)
        return build_pages(ranker.scorer, candidates, ranker.search(None))

    def _slots(self, placed: Placed) -> np.ndarray:
        slots = np.full(self._block.rows, -1)
        slots[placed.row] = placed.slot
        return slots
