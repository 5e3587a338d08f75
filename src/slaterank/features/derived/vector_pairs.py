"""The cosine and the dot product of a page's vector with an item's, which is how a two-tower model's embeddings arrive.

Both are of the vectors as given, and not as the network sees them, centred and scaled.
"""

import numpy as np

from slaterank.features.catalogue import View
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.vector import Vector
from slaterank.features.statistics import Statistics

_TINY = 1e-30


class VectorPairs:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        vectors = {name: feature for name, feature in features.declared.items() if isinstance(feature, Vector)}
        names = [(page, item) for page, item in statistics.vector_pairs if page in vectors and item in vectors]
        self._pairs = [_Pair(vectors[page], vectors[item]) for page, item in names]
        self.fields = [DerivedField(statistics.cross_group, f"{page} · {item}", 2) for page, item in names]
        self.views: list[View] = []

    def compute(self, context: Context) -> list[np.ndarray]:
        rows = context.rows
        return [pair.inputs(rows.compact(pair.page_view), rows[pair.item_view]) for pair in self._pairs]


class _Pair:
    """Its inputs are measured from those of two typical vectors, in units of their usual spread.

    So 0 is neutral, as for a missing vector, and the shards' 16-bit floats hold them whatever the vectors' scale.
    """

    def __init__(self, page: Vector, item: Vector) -> None:
        self.page_view = View.of(page)
        self.item_view = View.of(item)
        self._page_centre, self._item_centre = (each.centre.astype(np.float64) / each.scale for each in (page, item))
        size = len(page.centre)
        page_square = self._page_centre @ self._page_centre
        item_square = self._item_centre @ self._item_centre
        self._usual_dot = self._page_centre @ self._item_centre
        self._usual_cosine = self._usual_dot / np.sqrt((page_square + size) * (item_square + size))
        self._dot_spread = np.sqrt(size + page_square + item_square)

    def inputs(self, coded_page: np.ndarray, coded_items: np.ndarray) -> np.ndarray:
        """[1 or rows, size + 1] and [rows, size + 1] -> [rows, 2]"""
        page = coded_page[:, :-1] + self._page_centre
        items = coded_items[:, :-1] + self._item_centre
        dots = np.vecdot(page, items)
        cosines = dots / np.sqrt(np.vecdot(page, page) * np.vecdot(items, items) + _TINY)
        are_given = (1 - coded_page[:, -1:]) * (1 - coded_items[:, -1:])
        return are_given * np.column_stack([cosines - self._usual_cosine, (dots - self._usual_dot) / self._dot_spread])
