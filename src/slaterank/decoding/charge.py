"""Ours: charging an item for the sales that it takes from the others on its page.

With `a` what its order brings, and R the page's expected `a` per order, the item's term is P(order) × (a − λR).
Where pages hold one order at most, a shopper chooses among the items as in a multinomial logit. There λ is the
page's expected orders.
"""

from typing import NamedTuple

import numpy as np

from slaterank.corrections.protocol import ChargeRule
from slaterank.decoding.backend import Stack
from slaterank.decoding.scorer import Scorer

FLOOR = 0.1  # of `a`. It keeps a likelier item above a less likely one of the same price
ROUNDS = 3  # the page that R is taken from depends on R


class Charge(NamedTuple):
    rule: ChargeRule
    amounts: np.ndarray  # [rows]: `a`, the sum of all the weights on the last label
    boosts: np.ndarray  # [rows]: what that sum is multiplied by

    def take(self, rows: np.ndarray) -> "Charge":
        return Charge(self.rule, self.amounts[rows], self.boosts[rows])


def charged_weights(
    scorer: Scorer,
    charge: Charge,
    stack: Stack,
    value_weights: np.ndarray,
    probabilities: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """`value_weights` [pages, candidates, targets] less the charge. `probabilities` are for the first slot."""
    last = scorer.layout.targets.last
    amounts = charge.amounts[stack.rows]
    boosts = charge.boosts[stack.rows]
    order_rates = probabilities[..., last] * stack.real
    values = np.where(stack.real, (probabilities * value_weights).sum(axis=2), -np.inf)

    slots = np.arange(sizes.max())
    attention = scorer.slot_factors.take(slots, mode="clip") * (slots < sizes[:, None])
    pages = np.arange(len(sizes))[:, None]
    largest_cut = (1 - FLOOR) * np.maximum(amounts, 0)
    cuts = np.zeros(amounts.shape)
    for _ in range(ROUNDS):
        page = np.argsort(order_rates * cuts * boosts - values, axis=1, kind="stable")[:, : len(slots)]
        orders = order_rates[pages, page] * attention
        per_order = (orders * amounts[pages, page]).sum(axis=1) / (orders.sum(axis=1) + 1e-30)
        of_total = charge.rule.exclusivity * np.minimum(orders.sum(axis=1), 1)
        competition = np.maximum(charge.rule.competition, of_total)
        cuts = np.minimum((competition * np.maximum(per_order, 0))[:, None], largest_cut)
    charged = value_weights.copy()
    charged[..., last] -= cuts * boosts
    return charged
