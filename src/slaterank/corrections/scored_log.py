"""The training log as the finished network scores it, for fitting what that leaves unexplained."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slaterank.corrections.context_sums import Predicted
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Examples, Inputs, Layout
from slaterank.logs.labels import Targets
from slaterank.logs.pages import Pages, slots_of_rows

if TYPE_CHECKING:
    from slaterank.corrections.position_bias import PositionBias


class ScoredRows(NamedTuple):
    """Whole pages."""

    logits: np.ndarray
    places: np.ndarray  # on the page, from 0
    positives: np.ndarray
    weights: np.ndarray
    categories: np.ndarray  # [rows, paired fields]: embedding rows
    keys: np.ndarray  # [rows, fields that are compared with the items above]
    tail_depths: np.ndarray  # how far the coded upstream rank lies above 1
    examined: np.ndarray  # θ of each row's slot and surface
    position_logits: np.ndarray  # [rows, targets]

    @classmethod
    def of(cls, layout: Layout, examples: Examples, logits: np.ndarray, bias: "PositionBias") -> "ScoredRows":
        inputs = examples.inputs
        rank = layout.upstream_rank
        return cls(
            logits=logits,
            places=slots_of_rows(examples.lengths),
            positives=examples.positives,
            weights=examples.weights,
            categories=inputs.ids[:, [field.start for field in layout.paired]],
            keys=inputs.keys,
            tail_depths=(inputs.numbers[:, rank.start] - 1).clip(0) if rank else np.zeros(len(logits), np.float32),
            examined=bias.examined(examples.slots, layout.surfaces(inputs)),
            position_logits=bias.logits.take(examples.slots, axis=0, mode="clip"),
        )

    def scores(self, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
        """[rows, targets] each: the log likelihood's gradient in the logit, and its Fisher information."""
        relevance = 1 / (1 + np.exp(-(self.logits + self.position_logits).clip(-20, 20)))
        probability = relevance * np.where(targets.is_root, self.examined[:, None], 1)
        asked = self.weights[:, None] * np.where(targets.is_root, True, self.positives[:, targets.parents])
        factor = asked * (1 - relevance) / (1 - probability)
        return factor * (self.positives - probability), factor * probability * (1 - relevance)


@dataclass
class ScoredLog:
    """All that a correction may be fitted from. The rows are scored once, for all of them."""

    encoder: Encoder
    rows: ScoredRows  # spread over the log
    probabilities: np.ndarray  # [rows, targets], of those
    sample: Examples  # a few thousand rows
    position_bias: "PositionBias"  # that the network was trained with
    is_position_bias_assumed: bool
    tail_slope: np.ndarray | None  # [targets], that the network has, if it extrapolates the upstream rank
    pointwise_logits: Callable[[Inputs], np.ndarray]
    in_context: Callable[[Inputs, Pages], Predicted]  # with the pair effects, once those are fitted
