"""A closer look at a model on a sample of pages: its calibration, and what it draws from each group."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from slaterank.evaluation.metrics import auc, log_loss
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.labels import row_weights
from slaterank.logs.pages import Pages
from slaterank.model.batch import shown_slots
from slaterank.model.ranker import Ranker

_BINS = 10


@dataclass
class Contribution:
    """How much worse the last label is predicted when a group's inputs are shuffled among the rows."""

    group: str
    width: int
    energy: float | None
    auc: float
    logloss: float


@dataclass
class Insight:
    rows: int
    calibration: dict[str, np.ndarray]  # per label, [bins, 2]: predicted and observed rates
    contributions: list[Contribution]


def look_closer(ranker: Ranker, sample: list[Pages]) -> Insight:
    layout = ranker.encoder.layout
    pages = Pages(pl.concat(chunk.frame for chunk in sample))
    encoded = ranker.encoder.encode_pages(pages)
    inputs = encoded.inputs
    factors = ranker.row_factors(encoded)
    slots = shown_slots(ranker, pages)
    positives = layout.targets.positives(pages)
    weights = row_weights(pages, ranker.config)
    targets = layout.targets

    def predict(rows: Inputs) -> np.ndarray:
        return ranker.scorer.probabilities(ranker.scorer.shown_logits(rows, pages.lengths), slots, factors)

    def losses(probabilities: np.ndarray) -> np.ndarray:
        last = probabilities[:, targets.last], positives[:, targets.last]
        return np.array([-auc(*last, weights), (log_loss(*last) * weights).sum() / weights.sum()])

    probabilities = predict(inputs)
    contributions = []
    for group, width in layout.groups.items():
        added = np.nan_to_num(losses(predict(_shuffled(inputs, layout, group))) - losses(probabilities))
        contributions.append(Contribution(group, width, ranker.record.energy.get(group), *added))
    calibration = {
        label: _bins(probabilities[:, at], positives[:, at], weights)
        for label, at in zip(targets.labels, targets.first, strict=True)
    }
    return Insight(len(weights), calibration, sorted(contributions, key=lambda found: -found.logloss))


def _shuffled(inputs: Inputs, layout: Layout, group: str) -> Inputs:
    order = np.random.default_rng(0).permutation(len(inputs.ids))
    copy = Inputs(*(array.copy() for array in inputs))
    for array, columns in layout.columns_of(field for field in layout.fields if field.group == group).items():
        getattr(copy, array)[:, columns] = getattr(inputs, array)[:, columns][order]
    return copy


def _bins(probabilities: np.ndarray, positives: np.ndarray, weights: np.ndarray) -> np.ndarray:
    bins = [rows for rows in np.array_split(np.argsort(probabilities), _BINS) if weights[rows].sum() > 0]
    predicted_and_observed = np.column_stack([probabilities, positives])
    return np.array([np.average(predicted_and_observed[rows], axis=0, weights=weights[rows]) for rows in bins])
