"""Letting validation scale the product term down, to nothing where a log has no tastes to find."""

import numpy as np
import torch

from slaterank.decoding.scorer import RowFactors, Scorer
from slaterank.evaluation.metrics import log_loss
from slaterank.features.layout import Examples
from slaterank.io.arrays import Arrays
from slaterank.logs.labels import NO_PARENT
from slaterank.training.loop import Trainer
from slaterank.training.validation import in_batches

_STRENGTHS = np.array([1, 0.75, 0.5, 0.25, 0])  # on a tie, as without validation pages, the first wins
_LOSSES = "product/losses"
_NIGHTLY_DECAY = 0.8  # of earlier validations. They judged tables that had learned less, so they fade quickly


def set_product_strength(trainer: Trainer, scorer: Scorer, earlier: Arrays) -> Arrays:
    """Per target, by its log loss. One night's validation is small, so the losses add up over warm starts."""
    product = trainer.network.product
    if product is None:
        return {}
    data = trainer.data
    losses = np.zeros((len(_STRENGTHS), len(product.strength)))
    for examples in in_batches(data.reader, trainer.processes.share(data.valid_chunks())):
        product.strength.fill_(1)
        with_term = scorer.shown_logits(examples.inputs, examples.lengths)
        product.strength.fill_(0)
        without = scorer.shown_logits(examples.inputs, examples.lengths)
        losses += [_losses(scorer, examples, without + strength * (with_term - without)) for strength in _STRENGTHS]
    losses = np.sum(trainer.processes.all_gather(losses), axis=0)
    if _LOSSES in earlier and earlier[_LOSSES].shape == losses.shape:
        losses += _NIGHTLY_DECAY * earlier[_LOSSES]
    product.strength.copy_(torch.from_numpy(_STRENGTHS[losses.argmin(axis=0)]))
    return {_LOSSES: losses}


def _losses(scorer: Scorer, examples: Examples, logits: np.ndarray) -> list[float]:
    """Each target's, on the rows where its parent is positive."""
    probabilities = scorer.probabilities(logits, examples.slots, RowFactors(scorer.layout.surfaces(examples.inputs)))
    losses = []
    for target, parent in enumerate(scorer.layout.targets.parents.tolist()):
        given_parent = probabilities[:, target]
        weights = examples.weights
        if parent != NO_PARENT:
            given_parent = given_parent / probabilities[:, parent]
            weights = weights * examples.positives[:, parent]
        losses.append(float(log_loss(given_parent, examples.positives[:, target]) @ weights))
    return losses
