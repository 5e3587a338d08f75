"""What a correction is: how it is fitted, stored and applied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.scored_log import ScoredLog
from slaterank.features.encoder import Encoded
from slaterank.features.layout import Examples, Layout
from slaterank.io.arrays import Arrays
from slaterank.logs.pages import Pages


class ChargeRule(NamedTuple):
    """A page is charged by the larger of `competition` and `exclusivity` times the λ of its own total."""

    competition: float = 0  # λ of the last label
    exclusivity: float = 0


@dataclass
class Valuation:
    """What the corrections make of some candidates, whichever slot they get."""

    money: dict[str, np.ndarray]  # [rows], that an order is expected to bring
    demand: np.ndarray | None = None  # [rows, targets]: a factor on the probabilities

    def lower_demand(self, factors: np.ndarray) -> None:
        self.demand = factors if self.demand is None else self.demand * factors


class Correction(Protocol):
    """A module inherits from it, and writes the methods that it needs."""

    reads_logged_pages: ClassVar[bool] = False  # and so has a `gather`. Those are fitted after the others

    @classmethod
    def gather(cls, so_far: Any, pages: Pages, examples: Examples, log: ScoredLog) -> Any:
        """Add a shard to one process's sums, which start as None. The newest shard comes first."""
        return so_far

    @classmethod
    def fit(cls, log: ScoredLog, gathered: list[Any], earlier: EarlierSums) -> tuple[Self, Arrays]:
        """And the sums behind it, which the next warm start gets as `earlier`. `gathered` has each process's."""

    def to_arrays(self) -> dict[str, Arrays]:
        """By the name of their file in a model's folder."""
        return {}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> Self:
        return cls()

    def adjust(self, valuation: Valuation, encoded: Encoded, layout: Layout) -> None:
        """In place. What depends on the slot or on the items above is applied by `Scorer` instead."""
        return
