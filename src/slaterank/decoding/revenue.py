"""Ours: how an order's revenue departs from its price, as through quantities and refunds.

It is a product of factors, one for each input that tells something. `training/revenue.py` estimates them.
"""

from dataclasses import dataclass, field

import numpy as np

from slaterank.features.layout import Field, Inputs, Layout
from slaterank.io.arrays import Arrays

MEAN = "@mean"
_BINS = 8  # of a number


@dataclass
class RevenueFactors:
    tables: Arrays = field(default_factory=dict)  # per feature, a factor for each of its `classes`; and `MEAN`

    def of(self, inputs: Inputs, layout: Layout) -> np.ndarray:
        """[rows]: the expected revenue of an order, over its price."""
        factors = np.ones(len(inputs.ids))
        for name, table in self.tables.items():
            factors *= table if name == MEAN else table.take(classes(inputs, layout.declared[name]), mode="clip")
        return factors


def classes(inputs: Inputs, feature: Field) -> np.ndarray:
    """[rows]: a category's embedding row, or a number's bin. 0 is missing."""
    if feature.array == "ids":
        return inputs.ids[:, feature.start]
    numbers = inputs.numbers[:, feature.start]
    return np.where(numbers < 0, 0, np.minimum(1 + (numbers * _BINS).astype(np.int32), _BINS))
