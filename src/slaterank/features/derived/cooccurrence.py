"""How a candidate goes with a history, by what people had together. `preparation/cooccurrence.py` counts that."""

import numpy as np

from slaterank.features.catalogue import View
from slaterank.features.derived.counts import CountTables
from slaterank.features.derived.family import Context, DerivedField
from slaterank.features.kernels import find, history_cosines
from slaterank.features.kinds import FeatureSet
from slaterank.features.statistics import Statistics

# Per item, by its hash: a unit vector, and a last column that flags an item without one. The last row is such an item.
VECTORS = "@cooccurrence/vectors"
PAIRS = "@cooccurrence/pairs"  # per `pair_keys` of two rows of that table: how often they were had together
RECENCY = 0.8  # what an item counts for with each further step back
_INPUTS = (
    *("mean cosine", "best cosine", "last cosine", "recent cosine"),
    *("pair count", "recent pair count", "last pair count"),
)


def pair_keys(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of rows of the vectors' table, in either order. It is below 0 if either is."""
    return np.minimum(one, other) << 32 | np.maximum(one, other)


class Cooccurrence:
    def __init__(self, features: FeatureSet, statistics: Statistics) -> None:
        histories = [each for each in features.that_are("history") if each.name in statistics.cooccurrence_features]
        self._histories = list(map(View.of, histories))
        self.views: list[View] = []
        input_names = [f"{history.name}: co-occurrence" for history in histories]
        self.fields = [DerivedField(statistics.cross_group, name, len(_INPUTS)) for name in input_names]

    def compute(self, context: Context) -> list[np.ndarray]:
        rows = context.rows
        sources = context.cooccurrence or [(context.counts, slice(None))]
        columns = []
        for view in self._histories:
            histories, of_row = rows.runs(view)
            inputs = np.zeros((rows.count, len(_INPUTS)), np.float32)
            for tables, chosen in sources:
                inputs[chosen] = _matches(tables, rows.item_hashes[chosen, 0], histories, of_row[chosen])
            columns.append(inputs)
        return columns


def _matches(tables: CountTables, items: np.ndarray, histories: np.ndarray, of_row: np.ndarray) -> np.ndarray:
    """[rows, inputs]. They are 0 for an item without a vector, and for a history without such items."""
    vectors = tables[VECTORS]
    item_rows = find(vectors.keys, items)
    past_rows = find(vectors.keys, histories)  # [histories, length], newest first
    recency = RECENCY ** np.arange(histories.shape[1], dtype=np.float32)

    item_vectors = vectors.counts.take(item_rows, axis=0)
    cosines = history_cosines(item_vectors, vectors.counts, past_rows, of_row)
    past_vectors = vectors.counts.take(past_rows, axis=0)
    weights = recency * (1 - past_vectors[..., -1])
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-20)
    recent_taste = (weights[:, None] @ past_vectors)[:, 0]
    recent_cosine = np.einsum("ij,ij->i", item_vectors, recent_taste[of_row])

    together = tables[PAIRS][pair_keys(item_rows[:, None], past_rows[of_row])][..., 0]
    pair_counts = np.column_stack([together.sum(axis=1), together @ recency, together[:, 0]])
    return np.column_stack([cosines, recent_cosine, np.log1p(pair_counts)])
