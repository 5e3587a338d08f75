"""How a candidate matches a history: on raw ids, and on what the catalogue says of the history's items."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from slaterank.features.catalogue import UNLISTED, CodedRows, View
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.kernels import history_cosines, history_overlap
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import FeatureKind
from slaterank.features.statistics import Statistics

_OWN_INPUTS = ("length", "holds the item", "how often", "how recently")
_INPUTS = {
    "id": ("any", "share"),
    "set": ("any", "share"),
    "vector": ("mean cosine", "max cosine", "last cosine"),
    "number": ("difference from the mean",),
}


class HistoryMatches:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        self._item = features.item
        self._histories = features.that_are("history")
        comparable = features.that_are(*_INPUTS)
        self._matched = [feature for feature in comparable if feature.name in statistics.catalogue_features]
        self._views = {feature.name: View.of(feature) for feature in features.declared.values()}
        self._numbers = np.flatnonzero([feature in self._matched for feature in features.that_are("number")])
        runs = groupby(self._matched, lambda feature: feature.nature)
        self._runs = [(nature, [self._views[feature.name] for feature in run]) for nature, run in runs]
        self._number_views = [view for nature, views in self._runs if nature == "number" for view in views]
        self.views: list[View] = []
        self.fields = []
        for history in self._histories:
            self.fields.append(DerivedField("@matches", history.name, len(_OWN_INPUTS)))
            for feature in self._matched:
                size = len(_INPUTS[feature.nature])
                self.fields.append(DerivedField("@matches", f"{history.name}: {feature.name}", size))

    def compute(self, context: Context) -> list[np.ndarray]:
        rows = context.rows
        columns = []
        for feature in self._histories:
            hashes, of_row = rows.runs(self._views[feature.name])
            history = _History(hashes, rows.find(hashes), of_row, (hashes != 0).sum(axis=1)[of_row])
            columns += history.own_inputs(rows.item_hashes)
            columns += self._catalogue_inputs(history, rows, context.numbers[self._numbers])
        return columns

    def _catalogue_inputs(self, history: "_History", rows: CodedRows, numbers: np.ndarray) -> list[np.ndarray]:
        if rows.catalogue is None:
            return []
        of_row = history.of_row
        past = _PastItems(history, rows, self._item)
        columns = []
        past_numbers = [table.take(entries) for table, entries in map(past.coded, self._number_views)]
        differences = history.differences(numbers, past_numbers)
        for nature, views in self._runs:
            if nature == "number":
                columns.append(differences[: len(views)].T)
                differences = differences[len(views) :]
            elif nature == "vector":
                columns += [history_cosines(rows[view], *past.coded(view), of_row) for view in views]
            else:
                columns += [history_overlap(rows[view], *past.coded(view), of_row, history.lengths) for view in views]
        return columns


class _PastItems:
    """What is known of a history's items: the catalogue's values, under the store's."""

    def __init__(self, history: "_History", rows: CodedRows, item: FeatureKind) -> None:
        self._history = history
        self._catalogue = rows.catalogue
        self._stored = rows.block.past_items and CodedRows(rows.block.past_items, item, rows.catalogue)
        if self._stored:  # its last row has no id, and so stands for padding, as the catalogue's does
            is_same = history.hashes[..., None] == self._stored.item_hashes[:-1, 0]
            self._stored_rows = np.where(is_same.any(axis=-1), is_same.argmax(axis=-1), UNLISTED).astype(np.int32)

    def coded(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """A table of coded values, and each history entry's row in it."""
        if self._stored and view.parser.column.key in self._stored.block.columns:
            return self._stored[view], self._stored_rows
        assert self._catalogue
        return self._catalogue.coded(view), self._history.catalogue_rows


@dataclass
class _History:
    """A history column with its repeats removed, since the rows of a page mostly share one."""

    hashes: np.ndarray  # [distinct, length], newest first; 0 is padding
    catalogue_rows: np.ndarray  # [distinct, length]
    of_row: np.ndarray  # [rows], ascending
    lengths: np.ndarray  # [rows]

    def own_inputs(self, item_hashes: np.ndarray) -> list[np.ndarray]:
        same = self.hashes[self.of_row] == item_hashes
        holds = same.any(axis=1)
        recency = holds / np.sqrt(1 + same.argmax(axis=1))
        return [np.log1p(self.lengths), holds, np.log1p(same.sum(axis=1)), recency]

    def differences(self, numbers: np.ndarray, past_numbers: list[np.ndarray]) -> np.ndarray:
        """[n, rows]: how far each number is above the mean of the history's items. All go at once, for speed."""
        if not past_numbers:
            return np.zeros(0)
        past = np.array(past_numbers)
        known = ~np.isnan(past)
        means = np.where(known, past, 0).sum(axis=2) / np.where(known.any(axis=2), known.sum(axis=2), np.nan)
        differences = numbers - means.take(self.of_row, axis=1)
        return np.where(np.isnan(differences), 0, differences)
