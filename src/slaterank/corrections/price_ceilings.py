"""Ours: a price counts only as far as the log has seen such prices sell.

The network sees a price as a quantile, so its probability stops falling at the top of the range, while the value would
go on rising. With x the logarithm of a price over its ceiling, demand is multiplied by exp(−x − x²). So it falls as
fast as the price rises, and then faster. `prices.py` gathers the evidence. Prices here are logarithms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slaterank.features.derived.counts import CountTable
from slaterank.logs.pages import page_of_rows, page_starts

SHOWN, SHOWN_PRICES, SOLD, SOLD_PRICES = range(4)  # an item's rows and ordered rows, and the sums of their prices
PLAUSIBLE_RISE = np.log(2)  # over a price that is known to be right, which needs no evidence of its own
_CONVINCING_ORDERS = 2  # one order may be an accident, and counts half
_CONVINCING_ROWS = 3  # on which an item was shown at a price like those that sell
_CONVINCING_ITEMS = 4  # that have sold at a price or above, and so show that such prices sell
_ORDINARY_SPREAD = np.log(3)  # above its page's median, within which a price is ordinary for that page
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
        """An item's own past may raise its ceiling above that of a new item on its page, and may lower it."""
        limits = self.limits
        usual = usual_prices(counts)
        drift = np.fmax(page_medians(prices - usual, lengths, _FEWEST_TO_DRIFT), 0)  # as when a sale has ended
        such_prices_sell = usual <= limits.overall + PLAUSIBLE_RISE
        by_impressions = such_prices_sell * counts[:, SHOWN] / _CONVINCING_ROWS
        trust = np.minimum(np.maximum(counts[:, SOLD] / _CONVINCING_ORDERS, by_impressions), 1)

        median = page_medians(prices, lengths)
        dear_neighbour = _page_second_highest(np.where(trust == 1, usual + drift, np.nan), lengths)
        by_page = np.fmax(median + limits.over_page, dear_neighbour + PLAUSIBLE_RISE)
        by_log = np.fmax(limits.overall + drift, median + _ORDINARY_SPREAD)
        if_new = np.fmin(by_page, by_log)
        if_known = usual + drift + limits.over_usual
        return np.fmin(if_new, if_known) + trust * np.fmax(if_known - if_new, 0)


def highest_selling_price(items: CountTable) -> float:
    """By a count of items, and not by a share of the orders: a few pianos sell, however many socks do."""
    sold = items.counts[items.counts[:, SOLD] > 0]
    prices = np.sort(sold[:, SOLD_PRICES] / sold[:, SOLD])
    return float(prices[-_CONVINCING_ITEMS] + PLAUSIBLE_RISE) if len(prices) >= _CONVINCING_ITEMS else -np.inf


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
    return _page_order_statistic(values, lengths, fewest, lambda count: (count - 1) // 2)


def _page_second_highest(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return _page_order_statistic(values, lengths, 2, lambda count: count - 2)


def _page_order_statistic(
    values: np.ndarray, lengths: np.ndarray, fewest: int, place_among: Callable[[Any], Any]
) -> np.ndarray:
    if len(lengths) == 1:  # a request
        count = len(values) - np.count_nonzero(np.isnan(values))
        return np.full(len(values), np.sort(values)[place_among(count)] if count >= fewest else np.nan)
    starts = page_starts(lengths)
    in_order = values[np.lexsort((values, page_of_rows(lengths)))]
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=int)
    return np.where(counts >= fewest, in_order[starts + np.maximum(place_among(counts), 0)], np.nan).repeat(lengths)
