"""All of a model's numbers, coded as one matrix. A request has few rows, so a call per number would cost far more."""

from typing import NamedTuple

import numpy as np

from slaterank.features.catalogue import CodedRows, View
from slaterank.features.kernels import interpolate
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.number import Number, UpstreamRank


class NumberRows(NamedTuple):
    """[numbers, rows], with NaN for missing."""

    given: np.ndarray  # as the block has them
    coded: np.ndarray  # with the catalogue's values filled in


class Numbers:
    """In the order of their columns in `Inputs.numbers`."""

    def __init__(self, features: FeatureSet) -> None:
        self.features = [feature for feature in features.declared.values() if isinstance(feature, Number)]
        self.index = {feature.name: at for at, feature in enumerate(self.features)}
        self._keys = [feature.column.key for feature in self.features]
        self._views = [View.of(feature) for feature in self.features]
        self._ranks = [(at, rank) for at, rank in enumerate(self.features) if isinstance(rank, UpstreamRank)]
        self._counts = np.array([len(feature.knots) for feature in self.features], np.int64)
        self._knots = np.zeros((len(self.features), self._counts.max(initial=1)))
        self._ranges = np.tile([-np.inf, np.inf], (len(self.features), 1))
        for at, feature in enumerate(self.features):
            self._knots[at, : len(feature.knots)] = feature.knots
            if len(feature.knots) and not isinstance(feature, UpstreamRank):
                self._ranges[at] = feature.knots[[0, -1]]

    def of(self, rows: CodedRows) -> NumberRows:
        given = np.full((len(self._keys), rows.count), np.nan)
        for at, column in enumerate(map(rows.block.columns.get, self._keys)):
            if column is not None:
                given[at] = column
        coded = interpolate(given, self._knots, self._counts)
        for at, rank in self._ranks:
            coded[at] += rank.excess(given[at])

        if catalogue := rows.catalogue:
            is_missing = np.isnan(coded)
            gaps = [at for at in is_missing.any(axis=1).nonzero()[0].tolist() if self._keys[at] in catalogue.keys]
            if gaps:
                listed = [catalogue.coded(self._views[at]).take(rows.catalogue_rows) for at in gaps]
                coded[gaps] = np.where(is_missing[gaps], listed, coded[gaps])
        return NumberRows(given, coded)

    def count_outside(self, given: np.ndarray) -> dict[str, int]:
        """Per number that has any, the rows outside its training range."""
        counts = ((given < self._ranges[:, :1]) | (given > self._ranges[:, 1:])).sum(axis=1)
        return {name: count for name, count in zip(self.index, counts.tolist(), strict=True) if count}
