"""The guard against wrong prices. It gathers which prices were shown, and which of them sold."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.price_ceilings import (
    PLAUSIBLE_RISE,
    SHOWN,
    SHOWN_PRICES,
    SOLD,
    Limits,
    PriceEvidence,
    highest_selling_price,
    log_prices,
    page_medians,
)
from slaterank.corrections.protocol import Correction, Valuation
from slaterank.corrections.scored_log import ScoredLog
from slaterank.features.derived.counts import CountTable, tables_of_arrays
from slaterank.features.encoder import Encoded
from slaterank.features.layout import Examples, Layout
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import Pages

_QUANTILE = 0.995  # of the prices that sold
_HEADROOM = np.log(1.25)
_FEWEST_ORDERS = 20  # with fewer, the limits would hang on one or two of them
_KEPT_ORDERS = 20_000  # the latest, over all warm starts
_KEPT_ITEMS = 1_000_000
_REMEMBERED_ROWS = 20  # that an item's earlier prices count for on a warm start, so that a new price is soon usual
_REMEMBERED_ORDERS = 3
_DOUBTED = 0.5  # of its demand, below which a price is reported
_FILE = "price-evidence"


@dataclass
class _Seen:
    """Of one kind of money."""

    items: CountTable = field(default_factory=lambda: CountTable.empty(4))
    orders: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # their items, and their prices


@dataclass
class Prices(Correction):
    evidence: dict[str, PriceEvidence] = field(default_factory=dict)  # per kind of money
    reads_logged_pages: ClassVar[bool] = True

    @classmethod
    def gather(cls, so_far: dict[str, _Seen] | None, pages: Pages, examples: Examples, log: ScoredLog) -> Any:
        seen = so_far or defaultdict(_Seen)
        money = log.encoder.money(pages)
        is_order = examples.positives[:, log.encoder.layout.targets.last] & (examples.weights > 0)
        for name, amounts in money.amounts.items():
            prices = log_prices(amounts)
            is_shown = ~np.isnan(prices)
            is_sold = is_shown & is_order
            counts = np.column_stack([is_shown, prices, is_sold, prices * is_sold])
            shown = CountTable.summed(money.item_hashes[is_shown], counts[is_shown])
            seen[name].items = (seen[name].items + shown).capped(_KEPT_ITEMS)
            if sum(len(hashes) for hashes, _ in seen[name].orders) < _KEPT_ORDERS:
                sold = np.column_stack([prices, prices - page_medians(prices, pages.lengths)])[is_sold]
                seen[name].orders.append((money.item_hashes[is_sold], sold))
        return seen

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        """An item's own counts do not fade with time, or a piano that sells twice a year would be doubted."""
        earlier_evidence = cls.of_arrays(earlier.read_stored).evidence
        evidence = {}
        sums = {}
        for name in sorted(log.encoder.config.money):
            of_processes = [seen[name] for seen in gathered if seen]
            items = sum((seen.items for seen in of_processes), CountTable.empty(4))
            parts = [_with_rise(hashes, sold, items) for seen in of_processes for hashes, sold in seen.orders]
            earlier_orders = earlier.sample(f"prices/{name}")
            orders = np.vstack([*parts, np.zeros((0, 3)) if earlier_orders is None else earlier_orders])[:_KEPT_ORDERS]
            sums[f"prices/{name}"] = orders.astype(np.float32)
            if name in earlier_evidence:
                items = (items + _remembered(earlier_evidence[name].items)).capped(_KEPT_ITEMS)
            if len(orders) >= _FEWEST_ORDERS:
                evidence[name] = PriceEvidence(_limits(orders, items), items)
            elif name in earlier_evidence:
                evidence[name] = earlier_evidence[name]
        return cls(evidence), sums

    def to_arrays(self) -> dict[str, Arrays]:
        arrays = {}
        for name, of_money in self.evidence.items():
            arrays[f"limits/{name}"] = np.array(of_money.limits)
            arrays[f"keys/{name}"] = of_money.items.keys
            arrays[f"counts/{name}"] = of_money.items.counts
        return {_FILE: arrays}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> Self:
        arrays = read(_FILE)
        tables = sorted(tables_of_arrays(arrays).items())
        return cls({name: PriceEvidence(Limits(*arrays[f"limits/{name}"].tolist()), items) for name, items in tables})

    def adjust(self, valuation: Valuation, encoded: Encoded, layout: Layout) -> None:
        """A doubted price lowers the demand for its item. Another doubted amount, such as a margin, lowers itself."""
        for name in self.evidence.keys() & encoded.money.keys():
            factors = self.evidence[name].demand(encoded.money[name], encoded.item_hashes, encoded.lengths)
            encoded.money_issues["beyond_evidence", layout.config.money[name]] = int((factors < _DOUBTED).sum())
            if name != "gmv":
                valuation.money[name] = valuation.money[name] * factors
            elif (factors < 1).any():
                is_of_orders = np.arange(len(layout.targets)) >= layout.targets.first[-1]
                valuation.lower_demand(np.where(is_of_orders, factors[:, None], 1))


def _with_rise(item_hashes: np.ndarray, sold: np.ndarray, items: CountTable) -> np.ndarray:
    """[orders, 3], in the order of `Limits`."""
    counts = items[item_hashes]
    is_known = counts[:, SHOWN] > 0
    usual = counts[:, SHOWN_PRICES] / np.maximum(counts[:, SHOWN], 1)
    return np.column_stack([sold, (sold[:, 0] - usual) * is_known])


def _limits(orders: np.ndarray, items: CountTable) -> Limits:
    overall, over_page, over_usual = (np.quantile(orders, _QUANTILE, axis=0, method="lower") + _HEADROOM).tolist()
    highest = max(overall, highest_selling_price(items))
    return Limits(highest, max(over_page, PLAUSIBLE_RISE), max(over_usual, PLAUSIBLE_RISE))


def _remembered(items: CountTable) -> CountTable:
    remembered = np.array([_REMEMBERED_ROWS, _REMEMBERED_ORDERS])
    factors = remembered / np.maximum(items.counts[:, [SHOWN, SOLD]], remembered)
    return CountTable(items.keys, (items.counts * factors.repeat(2, axis=1)).astype(np.float32))
