"""Numbers, booleans and dates. A value is coded as its place among the training quantiles."""

import re
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from slaterank.config import Feature
from slaterank.features.block import Values
from slaterank.features.kernels import interpolate
from slaterank.features.kinds.protocol import FeatureKind, InputShape, Nature, RowContext, SavedState, WarmStart
from slaterank.io.cast import number_column
from slaterank.io.notation import Notation, to_number
from slaterank.logs.guess.sample import words

_KNOTS = 65
_SUMMARY_POINTS = 1_024  # a column with fewer distinct values is summarised exactly
_KEPT_POINTS = 128  # of the summary, for a later warm start
_OUTLIER_SHARE = 0.001  # at each end, that the knots leave out, so that no single row sets them
_OFTEN_SHOWN = 0.25  # a rank that is shown less often than this lies beyond the knots
_NAMES_A_DATE = re.compile(
    r"(^|_)(date|dt)(_|$)|_(on|at|from|since|until)$|(^|_)(released?|launch(ed)?|listed|created|published|expires)$"
)
_DAYS_OF_DATES = 3_650, 30_000  # since 1970, between which such a feature's training values lie
_SERIALS = 32_874, 73_051  # a spreadsheet's numbers for the years 1990 to 2099
_SERIAL_OF_1970 = 25_569
_HUGE = 1e150  # differences of numbers within this cannot overflow


class Number:
    nature: Nature = "number"

    def __init__(self, name: str, spec: Feature) -> None:
        self.name = name
        self.spec = spec
        self.column = number_column(name)
        self._is_named_as_a_date = bool(_NAMES_A_DATE.search(words(name)))
        self.load(SavedState({"knots": [], "points": [], "weights": []}))

    def from_array(self, array: pa.Array) -> Values:
        return self._counted_as_in_training(array.to_numpy(zero_copy_only=False))

    def parse(self, value: Any, notation: Notation) -> float:
        return to_number(value, notation)

    def from_cells(self, cells: Any) -> Values:
        numbers = np.array(cells, np.float64)
        numbers[np.isinf(numbers)] = np.nan
        return self._counted_as_in_training(numbers)

    def observe(self, series: pl.Series, rows: RowContext) -> pl.DataFrame:
        points, counts = np.unique(series.drop_nulls().to_numpy().clip(-_HUGE, _HUGE), return_counts=True)
        return _thinned(points, counts.astype(np.float64), _SUMMARY_POINTS)

    def merge(self, summaries: pl.DataFrame) -> pl.DataFrame:
        points, index = np.unique(summaries["point"].to_numpy(), return_inverse=True)
        return _thinned(points, np.bincount(index, summaries["weight"].to_numpy()), _SUMMARY_POINTS)

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        """On a warm start the earlier distribution fades, so that the bins follow a drifting number smoothly."""
        if start:
            earlier = start.feature.distribution.with_columns(pl.col("weight") * start.decay)
            summary = self.merge(pl.concat([earlier, summary]))
        points = summary["point"].to_numpy()
        weights = summary["weight"].to_numpy()
        kept = _thinned(points, weights, _KEPT_POINTS)
        knots = self._knots_of(points, weights) if len(points) else []
        self.load(SavedState({"knots": knots, "points": kept["point"].to_list(), "weights": kept["weight"].to_list()}))

    def code(self, values: Values) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        return interpolate(values[None], self.knots[None], np.array([len(self.knots)]))[0]

    def to_inputs(self, coded: np.ndarray) -> np.ndarray:
        return coded[:, None]

    @property
    def shape(self) -> InputShape:
        spec = self.spec
        width = {"piecewise": spec.bins + 1, "linear": 2, "bucket": spec.dim}[spec.encoding]
        return InputShape(spec.encoding, "numbers", 1, width)

    @property
    def distribution(self) -> pl.DataFrame:
        columns = {"point": self._state["points"], "weight": self._state["weights"]}
        return pl.DataFrame(columns, {"point": pl.Float64, "weight": pl.Float64})

    def save(self) -> SavedState:
        return SavedState(self._state)

    def load(self, state: SavedState) -> None:
        self._state = state.values
        self.knots = np.array(state.values["knots"])

    def json_schema(self) -> dict[str, Any]:
        return {"type": ["number", "boolean", "string", "null"], "description": "A number, or an ISO date."}

    @property
    def holds_dates(self) -> bool:
        return self._has_knots_within(_DAYS_OF_DATES) or self._has_knots_within(_SERIALS)

    def _has_knots_within(self, span: tuple[int, int]) -> bool:
        return self._is_named_as_a_date and len(self.knots) > 1 and span[0] < self.knots[0] < self.knots[-1] < span[1]

    def _counted_as_in_training(self, days: np.ndarray) -> np.ndarray:
        """A spreadsheet counts its days from 1900, and a date here is counted from 1970."""
        for trained, (first, last), shift in ((_DAYS_OF_DATES, _SERIALS, -1), (_SERIALS, _DAYS_OF_DATES, 1)):
            if self._has_knots_within(trained):
                return np.where((days >= first) & (days < last), days + shift * _SERIAL_OF_1970, days)
        return days

    def _knots_of(self, points: np.ndarray, weights: np.ndarray) -> list[float]:
        """Quantiles; or, for an even scale, just the range. A flag that is hardly ever set keeps its two values."""
        is_even = self.spec.encoding == "linear" or self.spec.binning == "width"
        levels = np.linspace(0, 1, 2 if is_even else max(_KNOTS, self.spec.bins + 1))
        knots = np.unique(_quantiles(points, weights, levels.clip(_OUTLIER_SHARE, 1 - _OUTLIER_SHARE)))
        return (knots if len(knots) > 1 else np.unique(points[[0, -1]])).tolist()


class UpstreamRank(Number):
    """Its knots span the ranks that were shown often. A deeper rank codes as 1 + log(depth / last knot's depth)."""

    def fit(self, summary: pl.DataFrame, start: WarmStart | None) -> None:
        """A warm start keeps the knots. After a launch the log holds the deep candidates that the model liked."""
        super().fit(summary, start)
        if start and start.is_decided and isinstance(start.feature, UpstreamRank) and len(start.feature.knots) > 1:
            self.load(SavedState(self._state | {"knots": start.feature.knots.tolist()}))

    def code(self, values: Values) -> np.ndarray:
        assert isinstance(values, np.ndarray)
        return super().code(values) + self.excess(values)

    def excess(self, ranks: np.ndarray) -> np.ndarray:
        if len(self.knots) < 2:
            return np.zeros(1, np.float32)
        return np.log(np.maximum(self.depth_of(ranks) / self.depth_of(self.knots[-1]), 1)).astype(np.float32)

    def depth_of(self, ranks: Any) -> Any:
        """The rank, counted from 1."""
        return ranks - self.knots[0] + 1

    def _knots_of(self, points: np.ndarray, weights: np.ndarray) -> list[float]:
        often = np.flatnonzero(shown_shares(points, weights) >= _OFTEN_SHOWN)
        span = slice(often[0], max(often[-1], often[0] + 1) + 1)
        return super()._knots_of(points[span], weights[span])


def shown_shares(ranks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """P(shown | rank), taking the commonest rank as always shown. A thinned summary has several ranks in one point."""
    if len(ranks) < 2:
        return np.ones(len(ranks))
    gaps = np.diff(ranks)
    ranks_per_point = np.maximum(np.minimum(np.append(gaps, gaps[-1]), np.append(gaps[0], gaps)), 1)
    density = counts / ranks_per_point
    return density / density.max()


def _quantiles(points: np.ndarray, weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    ends = weights.cumsum()
    at = ends.searchsorted(np.round(levels * (ends[-1] - 1)), "right")
    return points[np.where(levels < 1, np.minimum(at, len(points) - 1), -1)]


def _thinned(points: np.ndarray, weights: np.ndarray, size: int) -> pl.DataFrame:
    """About `size` of the sorted points, each with the weight of its neighbours. The two extremes always stay."""
    if len(points) > size:
        middles = weights.cumsum() - weights / 2
        bins = (middles / weights.sum() * size).astype(int) + 1
        bins[0] = 0
        bins[-1] = size + 2
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        centres = (starts + np.append(starts[1:], len(points)) - 1) // 2
        points = points[centres]
        weights = np.add.reduceat(weights, starts)
    return pl.DataFrame({"point": points, "weight": weights}, {"point": pl.Float64, "weight": pl.Float64})


def create(name: str, spec: Feature, item: FeatureKind) -> list[FeatureKind]:
    return [Number(name, spec)]
