"""Encoded rows that are typical of a model's training."""

import numpy as np

from slaterank.features.layout import MISSING_NUMBER, Inputs
from slaterank.model.ranker import Ranker

SAMPLE_ROWS = 240


def sample_rows(ranker: Ranker) -> Inputs:
    """Those that the model keeps. A folder that has none gets plausible made-up ones."""
    if ranker.sample:
        return ranker.sample
    layout = ranker.encoder.layout
    rng = np.random.default_rng(0)
    inputs = layout.blank(SAMPLE_ROWS)
    inputs.numbers[:] = np.where(
        rng.random(inputs.numbers.shape) < 0.05, MISSING_NUMBER, rng.random(inputs.numbers.shape)
    )
    inputs.dense[:, : layout.first_derived] = rng.normal(size=(SAMPLE_ROWS, layout.first_derived))
    inputs.keys[:] = rng.integers(8, size=inputs.keys.shape)
    for field in layout.fields:
        if field.table:
            ids = rng.integers(layout.tables[field.table][0], size=(SAMPLE_ROWS, field.size))
            inputs.ids[:, field.columns] = -np.sort(-ids)  # lists are padded at the end
        elif field.form == "vector":
            inputs.dense[:, field.columns.stop - 1] = 0
    return inputs
