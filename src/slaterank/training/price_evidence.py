"""Gathering `PriceEvidence` from the training pages: which prices were shown, and which of them sold."""

from collections import defaultdict

import numpy as np

from slaterank.decoding.price_evidence import (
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
from slaterank.features.derived.counts import CountTable
from slaterank.features.encoder import Money
from slaterank.io.arrays import Arrays
from slaterank.training.processes import ProcessGroup

_QUANTILE = 0.995  # of the prices that sold
_HEADROOM = np.log(1.25)
_FEWEST_ORDERS = 20  # with fewer, the limits would hang on one or two of them
_KEPT_ORDERS = 20_000  # the latest, over all warm starts
_KEPT_ITEMS = 1_000_000
_REMEMBERED_ROWS = 20  # that an item's earlier prices count for on a warm start, so that a new price is soon usual
_REMEMBERED_ORDERS = 3


class PriceCollector:
    def __init__(self) -> None:
        self._items: dict[str, CountTable] = defaultdict(lambda: CountTable.empty(4))
        self._orders: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, money: Money, lengths: np.ndarray, is_order: np.ndarray) -> None:
        """The newest pages come first."""
        for name, amounts in money.amounts.items():
            prices = log_prices(amounts)
            is_shown = ~np.isnan(prices)
            is_sold = is_shown & is_order
            counts = np.column_stack([is_shown, prices, is_sold, prices * is_sold])
            shown = CountTable.summed(money.item_hashes[is_shown], counts[is_shown])
            self._items[name] = (self._items[name] + shown).capped(_KEPT_ITEMS)
            if sum(len(hashes) for hashes, _ in self._orders[name]) < _KEPT_ORDERS:
                sold = np.column_stack([prices, prices - page_medians(prices, lengths)])[is_sold]
                self._orders[name].append((money.item_hashes[is_sold], sold))

    def fit(
        self, processes: ProcessGroup, earlier: dict[str, PriceEvidence], earlier_sums: Arrays
    ) -> tuple[dict[str, PriceEvidence], Arrays]:
        """Gives the evidence, and the orders behind its limits, to which a warm start adds its own."""
        everyone = processes.all_gather((dict(self._items), dict(self._orders)))
        evidence = {}
        sums = {}
        for name in sorted({name for items, _ in everyone for name in items}):
            items = sum((counts[name] for counts, _ in everyone if name in counts), CountTable.empty(4))
            parts = [_with_rise(*part, items) for _, by_money in everyone for part in by_money.get(name, [])]
            orders = np.vstack([*parts, earlier_sums.get(f"prices/{name}", np.zeros((0, 3)))])[:_KEPT_ORDERS]
            sums[f"prices/{name}"] = orders.astype(np.float32)
            if name in earlier:
                items = (items + _faded(earlier[name].items)).capped(_KEPT_ITEMS)
            if len(orders) >= _FEWEST_ORDERS:
                evidence[name] = PriceEvidence(_limits(orders, items), items)
            elif name in earlier:
                evidence[name] = earlier[name]
        return evidence, sums


def _with_rise(item_hashes: np.ndarray, sold: np.ndarray, items: CountTable) -> np.ndarray:
    """[orders, 3], in the order of `Limits`."""
    counts = items[item_hashes]
    is_known = counts[:, SHOWN] > 0
    usual = counts[:, SHOWN_PRICES] / np.maximum(counts[:, SHOWN], 1)
    return np.column_stack([sold, (sold[:, 0] - usual) * is_known])


def _limits(orders: np.ndarray, items: CountTable) -> Limits:
    overall, over_page, over_usual = (np.quantile(orders, _QUANTILE, axis=0, method="lower") + _HEADROOM).tolist()
    return Limits(
        max(overall, highest_selling_price(items)), max(over_page, PLAUSIBLE_RISE), max(over_usual, PLAUSIBLE_RISE)
    )


def _faded(items: CountTable) -> CountTable:
    remembered = np.array([_REMEMBERED_ROWS, _REMEMBERED_ORDERS])
    factors = remembered / np.maximum(items.counts[:, [SHOWN, SOLD]], remembered)
    return CountTable(items.keys, (items.counts * factors.repeat(2, axis=1)).astype(np.float32))
