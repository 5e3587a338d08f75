"""What training minimises."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from slaterank.decoding.backend import stacks
from slaterank.nn.network import Network
from slaterank.training.store import Batch

LISTWISE = 3.0


class Stack(NamedTuple):
    """Pages [P, S, ·], padded at the end with weight 0."""

    rows: Tensor
    labels: Tensor
    weights: Tensor


class Tensors(NamedTuple):
    inputs: list[Tensor]
    real: Tensor | None
    stacks: list[Stack]


def to_tensors(batch: Batch, device: torch.device, order: np.ndarray | None = None, idle: bool = False) -> Tensors:
    """`order` rearranges the rows within their pages. An `idle` batch does the work of one, and counts for nothing."""

    def tensor(array: np.ndarray) -> Tensor:
        plain = torch.from_numpy(array)
        return plain if device.type == "cpu" else plain.pin_memory().to(device, non_blocking=True)

    stacked = []
    for rows, real in stacks(batch.lengths):
        rows = rows if order is None else order[rows]
        weights = batch.weights[rows] * real * (not idle)
        stacked.append(Stack(tensor(rows), tensor(batch.labels[rows].astype(np.float32)), tensor(weights)))
    none_real = tensor(np.zeros(len(batch.weights), bool)) if idle else None
    return Tensors([tensor(array) for array in batch.inputs], none_real, stacked)


def page_loss(logits: Tensor, labels: Tensor, weights: Tensor, priors: Tensor, funnel: bool) -> tuple[Tensor, Tensor]:
    """The summed loss of pages [P, S, L], and their probabilities. `priors` [L] are the labels' overall rates.

    Pointwise: cross-entropy of each label; in a funnel, only where the label before it is_positive.
    Listwise: cross-entropy over the probabilities normalised within the page, which unlike a softmax over logits
    leaves them calibrated (arXiv 2211.01494). As in NDCG, a page counts the same however many positives it has.
    That weighting would pull all of a page's logits down, so their mean gets no gradient from this term.
    """
    weights = weights[..., None]
    real = weights > 0
    level = (logits * real).sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)
    asked, log_p = weights, F.logsigmoid(logits - level + level.detach())
    if funnel:
        asked, log_p = weights * F.pad(labels[..., :-1], (1, 0), value=1.0), log_p.cumsum(-1)
    pointwise = F.binary_cross_entropy_with_logits(logits, labels, asked.expand_as(labels), reduction="sum")
    predicted = log_p.exp()
    mean = (weights * predicted).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1e-12)
    usual, positives = (priors * real.sum(1, keepdim=True)).clamp(min=1), (labels * real).sum(1, keepdim=True)
    listwise = -(weights * labels * usual / positives.clamp(min=1) * (log_p - (mean + 1e-12).log())).sum()
    return pointwise + LISTWISE * listwise, predicted.detach()


def batch_loss(network: Network, priors: Tensor, batch: Tensors) -> tuple[Tensor, Tensor]:
    """The summed loss, and per row the last label's probability, its outcome and its weight."""
    numbers, ids, dense, keys = batch.inputs
    losses, outcomes = [], []
    with torch.autocast(
        "cuda", torch.bfloat16, enabled=dense.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    ):
        states = network.encode(numbers, ids, dense, keys, batch.real)
        all_logits = [network.shown(F.embedding(stack.rows, states)) for stack in batch.stacks]
    for logits, (_, labels, weights) in zip(all_logits, batch.stacks, strict=True):
        loss, predicted = page_loss(logits.float(), labels, weights, priors, network.layout.config.model.funnel)
        losses.append(loss)
        outcomes.append(torch.stack([predicted[..., -1], labels[..., -1], weights], -1).flatten(0, 1))
    return torch.stack(losses).sum(), torch.cat(outcomes)
