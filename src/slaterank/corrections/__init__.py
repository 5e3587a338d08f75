"""What is fitted outside the network, once its weights are final. Each is one module behind `protocol.Correction`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields

from slaterank.corrections.competition import Competition
from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.position_bias import PositionBias
from slaterank.corrections.prices import Prices
from slaterank.corrections.protocol import Correction, Valuation
from slaterank.corrections.rank_prior import TailSlope
from slaterank.corrections.revenue import RevenueFactors
from slaterank.features.encoder import Encoded
from slaterank.features.layout import Layout
from slaterank.io.arrays import Arrays


@dataclass
class Corrections:
    """The one list. Each one's default corrects nothing."""

    position_bias: PositionBias = field(default_factory=PositionBias)
    tail_slope: TailSlope = field(default_factory=TailSlope)
    pair_effects: PairEffects = field(default_factory=PairEffects)
    competition: Competition = field(default_factory=Competition)
    revenue: RevenueFactors = field(default_factory=RevenueFactors)
    prices: Prices = field(default_factory=Prices)

    def __iter__(self) -> Iterator[tuple[str, Correction]]:
        return ((each.name, getattr(self, each.name)) for each in fields(self))

    def valuation(self, encoded: Encoded, layout: Layout) -> Valuation:
        valuation = Valuation(dict(encoded.money))
        for _, correction in self:
            correction.adjust(valuation, encoded, layout)
        return valuation

    def to_arrays(self) -> dict[str, Arrays]:
        """By the name of their file."""
        return {file: arrays for _, correction in self for file, arrays in correction.to_arrays().items()}

    @classmethod
    def of_arrays(cls, read: Callable[[str], Arrays]) -> "Corrections":
        """`read` gives no arrays for a file that is not there."""
        corrections = cls()
        for name, default in cls():
            setattr(corrections, name, default.of_arrays(read))
        return corrections
