"""What the rules cost, and what other settings would earn, by the model's own predictions on a sample of pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.corrections.protocol import ChargeRule
from slaterank.decoding.search import Candidates, Placed, build_pages
from slaterank.evaluation.results import Reach
from slaterank.logs.pages import FIRST, Pages, page_of_rows
from slaterank.logs.roles import item_column
from slaterank.model.batch import FilePages, order_by_id
from slaterank.model.ranker import Ranker

_GMV_SHARES = (0, 0.2, 0.4, 0.6, 0.8, 1)
_COMPETITIONS = (0, 0.25, 0.5, 0.75, 1)
_REBUILT_ROWS = 6_000
_DEEP_QUANTILE = 0.9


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


class ChargeEffect(NamedTuple):
    """Of one `rank.competition`, against none, as relative changes."""

    competition: float
    orders: float
    money: float


class Rebuilder:
    """It goes without the look-ahead, which changes few pages and takes most of the time."""

    def __init__(self, ranker: Ranker, sample: Pages) -> None:
        pages = _by_id(next(sample.chunks(_REBUILT_ROWS)), ranker.config)
        self._ranker = ranker
        self._pages = FilePages(ranker, pages)
        self._page = page_of_rows(pages.lengths)
        self._page_count = len(pages)

    def rule_costs(self) -> list[RuleCost]:
        """Each rule that applies to some page, against the same pages without it."""
        rules = dict.fromkeys(rule for terms in self._pages.terms for rule in terms.rules)
        if not rules:
            return []
        candidates = self._pages.candidates()
        with_all = self._build(candidates)
        costs = []
        for rule in rules:
            others = self._pages.candidates(without=rule)
            without = with_all if _are_alike(candidates, others) else self._build(others)
            differs = self._slots(with_all) != self._slots(without)
            gave_way = with_all.row[with_all.breaks_rule & (with_all.rule == rule.rule.name)]
            binds = len(np.unique(self._page[differs])) / self._page_count
            gives_way = len(np.unique(self._page[gave_way])) / self._page_count
            kept = self._earned(with_all, others.value_weights)  # a boost earns nothing
            free = self._earned(without, others.value_weights)
            costs.append(RuleCost(rule.rule.name, binds, gives_way, 1 - kept / free if free else 0.0))
        return costs

    def tradeoffs(self) -> list[Tradeoff]:
        """From the first label alone to GMV alone. The label's weight is scaled to what it earns in GMV."""
        label = self._ranker.config.labels[0]
        gmv_only = self._earnings({"gmv": 1.0})
        rate = gmv_only.gmv / max(gmv_only.first_label, 1e-30) or 1
        values = ({label: float(f"{(1 - share) * rate:.2g}"), "gmv": share} for share in _GMV_SHARES[:-1])
        return [*map(self._earnings, values), gmv_only]

    def charge_effects(
        self, measured: float, money: str, settings: Sequence[float] = _COMPETITIONS
    ) -> list[ChargeEffect]:
        """What each setting trades, if the last label's competition is as `measured`."""
        valued = self._pages.valued
        served_rule = valued.charge_rule
        totals = {}
        for setting in dict.fromkeys((0, *settings)):
            valued.charge_rule = ChargeRule(setting)
            placed = self._build(self._pages.candidates())
            orders = self._measure(placed, self._ranker.config.labels[-1])
            totals[setting] = np.array([orders, self._measure(placed, money)])
        valued.charge_rule = served_rule

        effects = []
        for setting in settings:
            corrected = totals[setting] / (totals[setting][0] / (totals[0][0] or 1) or 1) ** measured
            changes = (corrected - totals[0]) / (np.abs(totals[0]) + 1e-30)
            effects.append(ChargeEffect(setting, *changes.tolist()))
        return effects

    def _earnings(self, value: dict[str, float]) -> Tradeoff:
        placed = self._build(self._pages.candidates(value=value))
        return Tradeoff(value, self._measure(placed, self._ranker.config.labels[0]), self._measure(placed, "gmv"))

    def _measure(self, placed: Placed, name: str) -> float:
        return self._earned(placed, self._pages.valued.weights(self._ranker.encoder.layout.targets, {name: 1}))

    def _earned(self, placed: Placed, weights: np.ndarray) -> float:
        return float((placed.probabilities * weights[placed.row]).sum() / self._page_count)

    def _build(self, candidates: Candidates) -> Placed:
        return build_pages(self._ranker.scorer, candidates, replace(self._ranker.search(None), looks_ahead=False))

    def _slots(self, placed: Placed) -> np.ndarray:
        slots = np.full(len(self._page), -1)
        slots[placed.row] = placed.slot
        return slots


def reach(sample: Pages, config: Config, rankers: dict[str, Ranker | None]) -> list[Reach]:
    """Of the log and of each ranker, on the pages that also list candidates without a position. Empty if none does."""
    is_shown = ~np.isnan(sample.numbers(config.columns.position))
    chosen = np.logical_or.reduceat(is_shown, sample.starts) & np.logical_or.reduceat(~is_shown, sample.starts)
    if not chosen.any():
        return []
    pages = _by_id(sample.select(chosen), config)
    is_shown = ~np.isnan(pages.numbers(config.columns.position))
    sizes = pages.spread(np.add.reduceat(is_shown, pages.starts, dtype=int))

    def of_rows(name: str, rows: np.ndarray) -> Reach:
        ranks = pages.numbers(config.columns.upstream_rank)[rows]
        if np.isnan(ranks).all():
            return Reach(name, float(np.mean(~is_shown[rows])), None, None)
        return Reach(name, float(np.mean(~is_shown[rows])), *np.nanquantile(ranks, [0.5, _DEEP_QUANTILE]).tolist())

    found = [of_rows("the log", np.flatnonzero(is_shown))]
    for name, ranker in rankers.items():
        if ranker:
            placed = build_pages(ranker.scorer, FilePages(ranker, pages).candidates(), ranker.search(int(sizes.max())))
            found.append(of_rows(name, placed.row[placed.slot < sizes[placed.row]]))
    return found


def _by_id(pages: Pages, config: Config) -> Pages:
    return Pages(pages.frame[order_by_id(pages, item_column(config).key)].with_columns(pages.frame[FIRST]))


def _are_alike(one: Candidates, other: Candidates) -> bool:
    """Whether leaving out a rule has changed nothing, as for most of a large policy."""
    have_same_items = np.array_equal(one.constraints.excluded, other.constraints.excluded)
    have_same_values = np.array_equal(one.value_weights, other.value_weights)
    return have_same_items and have_same_values and one.constraints.rules == other.constraints.rules
