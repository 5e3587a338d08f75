"""Ours: a price counts only as far as the log has seen such prices sell.

The network sees a price as a quantile, so its probability stops falling at the top of the range, while the value would
go on rising. With x the logarithm of a price over its ceiling, demand is multiplied by exp(−x − x²). So it falls as
fast as the price rises, and then faster. `training/price_evidence.py` gathers the evidence. Prices here are logarithms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slaterank.features.derived.counts import CountTable, tables_of_arrays
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import page_of_rows, page_starts

SHOWN, SHOWN_PRICES, SOLD, SOLD_PRICES = range(4)  # an item's rows and ordered rows, and the sums of their prices
CONVINCING_ORDERS = 2  # one order may be an accident, and counts half
_DEEPEST_DISCOUNT = np.log(2)  # at which an item may have sold, and still vouch for its usual price
_FEWEST_TO_DRIFT = 5  # known items on a page, that can show that all its prices have moved


class Limits(NamedTuple):
    """How high the prices that sold have been."""

    overall: float
    over_page: float  # above the median of their page
    over_usual: float  # above their item's usual price


@dataclass
class PriceEvidence:
    """Of one kind of money."""

    limits: Limits
    items: CountTable

    def demand(self, amounts: np.ndarray, item_hashes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """[rows]: 1 within the evidence, and less beyond it."""
        prices = log_prices(amounts)
        excess = np.fmax(prices - self._ceilings(prices, self.items[item_hashes], lengths), 0)
        return np.exp(-excess - excess**2)

    def _ceilings(self, prices: np.ndarray, counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """An item's own orders may raise its ceiling above that of its peers. Its own past prices may lower it."""
        usual = usual_prices(counts)
        drift = np.fmax(page_medians(prices - usual, lengths, _FEWEST_TO_DRIFT), 0)  # as when a sale has ended
        of_peers = np.fmin(self.limits.overall + drift, page_medians(prices, lengths) + self.limits.over_page)
        of_item = usual + drift + self.limits.over_usual
        trust = np.minimum(counts[:, SOLD] / CONVINCING_ORDERS, 1)
        return np.fmin(of_peers, of_item) + trust * np.fmax(of_item - of_peers, 0)


def log_prices(amounts: np.ndarray) -> np.ndarray:
    return np.log(np.where(amounts > 0, amounts, np.nan))


def usual_prices(counts: np.ndarray) -> np.ndarray:
    """NaN for an item that was never shown."""
    with np.errstate(invalid="ignore"):
        shown = counts[:, SHOWN_PRICES] / counts[:, SHOWN]
        sold = counts[:, SOLD_PRICES] / counts[:, SOLD]
    return np.fmax(sold, np.fmin(shown, sold + _DEEPEST_DISCOUNT))


def page_medians(values: np.ndarray, lengths: np.ndarray, fewest: int = 1) -> np.ndarray:
    """[rows]: the lower median of each row's page. It is NaN where the page has too few values."""
    if len(lengths) == 1:  # a request
        count = len(values) - np.count_nonzero(np.isnan(values))
        return np.full(len(values), np.sort(values)[(count - 1) // 2] if count >= fewest else np.nan)
    starts = page_starts(lengths)
    in_order = values[np.lexsort((values, page_of_rows(lengths)))]
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=int)
    return np.where(counts >= fewest, in_order[starts + (counts - 1) // 2], np.nan).repeat(lengths)


def evidence_to_arrays(evidence: dict[str, PriceEvidence]) -> Arrays:
    arrays = {}
    for name, of_money in evidence.items():
        arrays[f"limits/{name}"] = np.array(of_money.limits)
        arrays[f"keys/{name}"] = of_money.items.keys
        arrays[f"counts/{name}"] = of_money.items.counts
    return arrays


def evidence_of_arrays(arrays: Arrays) -> dict[str, PriceEvidence]:
    tables = tables_of_arrays(arrays)
    return {name: PriceEvidence(Limits(*arrays[f"limits/{name}"].tolist()), tables[name]) for name in sorted(tables)}
