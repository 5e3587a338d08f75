"""A closer look at a model on a sample of pages: its calibration, and what it draws from each group."""

from dataclasses import dataclass

import numpy as np

from slaterank.decoding.backend import score_shown
from slaterank.evaluation.metrics import auc, log_loss
from slaterank.features.layout import Inputs, Layout
from slaterank.logs.outcomes import labels, weights
from slaterank.logs.pages import Pages
from slaterank.model.model import Model
from slaterank.model.tables import encode_pages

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


def look_closer(model: Model, sample: list[Pages]) -> Insight:
    encoder, config = model._encoder, model._encoder.config
    inputs = Inputs(*map(np.concatenate, zip(*(encode_pages(encoder, pages).inputs for pages in sample), strict=True)))
    lengths = np.concatenate([pages.lengths for pages in sample])
    is_positive, weight = (np.concatenate([read(pages, config) for pages in sample]) for read in (labels, weights))

    def quality(predicted: np.ndarray) -> np.ndarray:
        last = predicted[:, -1], is_positive[:, -1]
        return np.array([-auc(*last, weight), (log_loss(*last) * weight).sum() / weight.sum()])

    predicted = score_shown(model._backend, inputs, lengths, config.model.funnel)
    contributions = []
    for group, width in encoder.layout.groups.items():
        shuffled = score_shown(model._backend, _shuffled(inputs, encoder.layout, group), lengths, config.model.funnel)
        energy = model._parts.record.energy.get(group)
        contributions.append(Contribution(group, width, energy, *np.nan_to_num(quality(shuffled) - quality(predicted))))
    calibration = {label: _bins(predicted[:, at], is_positive[:, at], weight) for at, label in enumerate(config.labels)}
    return Insight(len(weight), calibration, sorted(contributions, key=lambda found: -found.logloss))


def _shuffled(inputs: Inputs, layout: Layout, group: str) -> Inputs:
    order, copy = np.random.default_rng(0).permutation(len(inputs.ids)), Inputs(*(array.copy() for array in inputs))
    for field in layout.fields:
        if field.group != group:
            continue
        getattr(copy, field.array)[:, field.columns] = getattr(inputs, field.array)[order, field.columns]
        if field.form == "category" and field.name == layout.item:
            copy.ids[:, 0] = inputs.ids[order, 0]
        elif field.form == "category" and field.name in layout.above_keys:
            at = layout.above_keys.index(field.name)
            copy.keys[:, at] = inputs.keys[order, at]
    return copy


def _bins(predicted: np.ndarray, is_positive: np.ndarray, weight: np.ndarray) -> np.ndarray:
    bins = [rows for rows in np.array_split(np.argsort(predicted), _BINS) if weight[rows].sum() > 0]
    return np.array(
        [[np.average(values[rows], weights=weight[rows]) for values in (predicted, is_positive)] for rows in bins]
    )
