"""Training pages as the finished network scores them, for fitting what it leaves unexplained."""

from typing import NamedTuple

import numpy as np

from slaterank.decoding.scorer import PositionBias
from slaterank.features.layout import Layout
from slaterank.logs.labels import Targets
from slaterank.logs.pages import slots_of_rows
from slaterank.preparation.shards import Examples


class ScoredRows(NamedTuple):
    """Whole pages."""

    logits: np.ndarray
    places: np.ndarray  # on the page, from 0
    slots: np.ndarray
    positives: np.ndarray
    weights: np.ndarray
    categories: np.ndarray  # [rows, paired fields]: embedding rows
    keys: np.ndarray  # [rows, fields that are compared with the items above]
    tail_depths: np.ndarray  # how far the coded upstream rank lies above 1

    @classmethod
    def of(cls, layout: Layout, examples: Examples, logits: np.ndarray) -> "ScoredRows":
        inputs = examples.inputs
        rank = layout.upstream_rank
        tail_depths = (inputs.numbers[:, rank.start] - 1).clip(0) if rank else np.zeros(len(logits), np.float32)
        categories = inputs.ids[:, [field.start for field in layout.paired]]
        places = slots_of_rows(examples.lengths)
        outcomes = examples.positives, examples.weights
        return cls(logits, places, examples.slots, *outcomes, categories, inputs.keys, tail_depths)

    def scores(self, targets: Targets, bias: PositionBias) -> tuple[np.ndarray, np.ndarray]:
        """[rows, targets] each: the log likelihood's gradient in the logit, and its Fisher information."""
        logits = self.logits + bias.logits.take(self.slots, axis=0, mode="clip")
        relevance = 1 / (1 + np.exp(-logits.clip(-20, 20)))
        examined = np.where(targets.is_root, bias.examination.take(self.slots, mode="clip")[:, None], 1)
        probability = relevance * examined
        asked = self.weights[:, None] * np.where(targets.is_root, True, self.positives[:, targets.parents])
        factor = asked * (1 - relevance) / (1 - probability)
        return factor * (self.positives - probability), factor * probability * (1 - relevance)
