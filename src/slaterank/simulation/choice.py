"""Shoppers who choose among a page's items, so that one that sells takes sales from the others.

No truth here has the form of the correction in evaluation/competition.py.
"""

import numpy as np

from slaterank.simulation.scenarios import ScenarioShoppers
from slaterank.simulation.shoppers import Actions, sigmoid

_MEAN_TO_BUY = 0.35  # the share of the shoppers
_NOTHING = 0.12  # the appeal of leaving without an order
_PICKING_NOTHING = 0.25  # the same, in the shop where most shoppers buy
_LOG_TIMES = np.linspace(-9, 6, 46)  # at which an integral is summed
_PATIENCE = 0.8  # the share of the readers that go on to the next slot
_PRICE_SENSITIVITIES = (0.0, 1.5)  # of two kinds of reader, equally common


class ChoosingShoppers(ScenarioShoppers):
    """They open items independently. Some mean to buy, and pick one of those, or none, by a multinomial logit."""

    def shown(self, page: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Since 1/x = ∫ exp(-xt) dt, the mean of 1 / total appeal over what was opened is an integral of products."""
        click, _ = super().shown(page)
        appeal = self._appeal(page)
        wins = np.zeros(page.shape)
        for time in np.exp(_LOG_TIMES):
            survives = np.exp(-time * appeal)
            factors = 1 - click + click * survives
            others = factors.prod(axis=1, keepdims=True) / factors
            wins += appeal * survives * others * np.exp(-time * _NOTHING) * time * (_LOG_TIMES[1] - _LOG_TIMES[0])
        return click, _MEAN_TO_BUY * click * wins

    def outcomes(self, page: np.ndarray, rng: np.random.Generator) -> Actions:
        click = rng.random(page.shape) < super().shown(page)[0]
        appeal = np.column_stack([self._appeal(page) * click, np.full(len(page), _NOTHING)])
        means_to_buy = rng.random((len(page), 1)) < _MEAN_TO_BUY
        return {"click": click, "order": _one_of(appeal, rng)[:, :-1] & means_to_buy}

    def _appeal(self, page: np.ndarray) -> np.ndarray:
        return np.exp(np.take_along_axis(self.intent - 0.7 * (self._log_price - 3.2), page, 1))


class ForcedChoice(ScenarioShoppers):
    """Each reads some way down the page, and takes exactly one of the items read. No order can change the total."""

    def shown(self, page: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stops_here = (1 - _PATIENCE) * _PATIENCE ** np.arange(page.shape[1])
        stops_here[-1] = 1 - stops_here[:-1].sum()
        order = np.zeros(page.shape)
        for sensitivity in _PRICE_SENSITIVITIES:
            appeal = np.take_along_axis(sigmoid(self.interest) * self.price**-sensitivity, page, 1)
            per_stop = stops_here / appeal.cumsum(axis=1)
            order += appeal * per_stop[:, ::-1].cumsum(axis=1)[:, ::-1] / len(_PRICE_SENSITIVITIES)
        return order, order

    def outcomes(self, page: np.ndarray, rng: np.random.Generator) -> Actions:
        return {"order": _one_of(self.shown(page)[1], rng)}


class PickingShoppers(ScenarioShoppers):
    """Most take one item, by a multinomial logit in which lower slots count less. They also open items to compare."""

    def shown(self, page: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        opens, _ = super().shown(page)
        appeal = opens * np.exp(np.take_along_axis(self.intent - 0.7 * (self._log_price - 3.2), page, 1))
        order = appeal / (appeal.sum(axis=1, keepdims=True) + _PICKING_NOTHING)
        return order + (1 - order) * opens, order

    def outcomes(self, page: np.ndarray, rng: np.random.Generator) -> Actions:
        order_rates = self.shown(page)[1]
        order = _one_of(np.column_stack([order_rates, 1 - order_rates.sum(axis=1)]), rng)[:, :-1]
        return {"click": order | (rng.random(page.shape) < super().shown(page)[0]), "order": order}


def _one_of(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """True in one cell of each row, drawn in proportion to its weight."""
    chosen = (weights / rng.exponential(size=weights.shape)).argmax(axis=1)
    return np.arange(weights.shape[1]) == chosen[:, None]
