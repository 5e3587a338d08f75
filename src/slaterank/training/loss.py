"""What training minimises."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from slaterank.corrections.position_bias import PositionPlan
from slaterank.decoding.backend import STACK_ROWS, stacks
from slaterank.features.layout import Examples, Layout
from slaterank.logs.labels import Targets
from slaterank.nn.inputs import DeviceInputs, to_device, with_local_ids
from slaterank.nn.network import ItemStates, Network
from slaterank.nn.tables import TableRows
from slaterank.training.precision import mixed_precision

LISTWISE = 3.0  # its weight beside the pointwise term; chosen on validation NDCG
_GPU_STACK_ROWS = 16 * STACK_ROWS
_TINY = 1e-12


class PageGrid(NamedTuple):
    """Pages [P, S, ·], padded at the end with weight 0."""

    rows: Tensor | None  # into the batch; None if the grid is the batch itself, in order
    slots: Tensor
    surfaces: Tensor
    positives: Tensor
    weights: Tensor


class Batch(NamedTuple):
    inputs: DeviceInputs  # with local ids
    table_rows: dict[str, np.ndarray]  # that those stand for
    real: Tensor | None
    grids: list[PageGrid]


def to_batch(
    layout: Layout, examples: Examples, device: torch.device, order: np.ndarray | None = None, idle: bool = False
) -> Batch:
    """`order` rearranges the rows within their pages. An `idle` batch does the work of one, and counts for nothing."""
    tensor = partial(to_device, device=device)
    surfaces = layout.surfaces(examples.inputs)
    surfaces = np.zeros(len(examples.slots), np.int64) if surfaces is None else surfaces.astype(np.int64)
    grids = []
    for stack in stacks(examples.lengths, STACK_ROWS if device.type == "cpu" else _GPU_STACK_ROWS):
        rows = stack.rows if order is None else order[stack.rows]
        is_whole_batch = np.array_equal(rows.ravel(), np.arange(len(examples.weights)))
        weights = examples.weights[rows] * stack.real * (not idle)
        positives = examples.positives[rows].astype(np.float32)
        arrays = (examples.slots[stack.rows], surfaces[rows], positives, weights)
        grids.append(PageGrid(None if is_whole_batch else tensor(rows), *map(tensor, arrays)))
    none_real = tensor(np.zeros(len(examples.weights), bool)) if idle else None
    return Batch(*with_local_ids(layout, examples.inputs, device), none_real, grids)


class PageLoss:
    """The summed loss of logits [heads, pages, slots, targets], with the position term in them.

    It has two terms. One is each target's binary cross-entropy, on the rows where its parent is positive.
    The listwise one is over the probabilities normalised within the page, which unlike a softmax over logits
    leaves them calibrated (arXiv 2211.01494). Nothing is hidden from its gradient, since training could then run away.
    """

    def __init__(self, targets: Targets, device: torch.device) -> None:
        self._ancestors = torch.tensor(targets.ancestors, dtype=torch.float32, device=device)
        self._parents = torch.tensor(targets.parents, device=device)
        self._is_root = torch.tensor(targets.is_root, device=device)

    def __call__(
        self, logits: Tensor, positives: Tensor, weights: Tensor, examination: Tensor
    ) -> tuple[Tensor, Tensor]:
        """And the probabilities. `examination` [P, S] multiplies those of the targets without a parent."""
        weights = weights[..., None]
        theta = torch.where(self._is_root, examination[..., None], 1.0)
        listwise, probabilities = self._listwise(logits, positives, weights, theta)
        return self._cross_entropy(logits, positives, weights, theta) + LISTWISE * listwise, probabilities.detach()

    def _cross_entropy(self, logits: Tensor, positives: Tensor, weights: Tensor, theta: Tensor) -> Tensor:
        parent_is_positive = torch.where(self._is_root, 1.0, positives[..., self._parents])
        log_positive = F.logsigmoid(logits) + theta.log()
        log_negative = (1 - theta + theta * torch.sigmoid(-logits) + _TINY).log()
        return -(weights * parent_is_positive * torch.where(positives > 0, log_positive, log_negative)).sum()

    def _listwise(self, logits: Tensor, positives: Tensor, weights: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        log_p = (F.logsigmoid(logits) + theta.log()) @ self._ancestors.to(logits.dtype)
        probabilities = log_p.exp()
        mean_p = (weights * probabilities).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True).clamp(min=_TINY)
        return -(weights * positives * (log_p - (mean_p + _TINY).log())).sum(), probabilities


class BatchLoss:
    """With `model.residual`, the pointwise logits and the corrected ones each have a loss of their own."""

    def __init__(self, network: Network, plan: PositionPlan, device: torch.device) -> None:
        self._network = network
        self._last = network.layout.targets.last
        self._page_loss = PageLoss(network.layout.targets, device)
        curves = plan.by_surface if plan.by_surface.size else plan.examination[None]
        self._examination = torch.tensor(curves, dtype=torch.float32, device=device)
        self._is_learned = torch.tensor(plan.is_learned, device=device)
        self._device = device

    def position_logits(self, slots: Tensor) -> Tensor:
        return self._network.position(slots) * self._is_learned[slots.clamp(max=len(self._is_learned) - 1), None]

    def __call__(self, batch: Batch, tables: dict[str, TableRows]) -> tuple[Tensor, Tensor]:
        """The summed loss, and per row the last label's probability, its outcome and its weight."""
        network = self._network
        with mixed_precision(self._device, network.layout.config.model.width):
            states = network.encode(batch.inputs, batch.real, tables)
            on_grids = [_on_grid(states, grid) for grid in batch.grids]
            all_logits = [network.shown(grid) for grid in on_grids]
        losses = []
        outcomes = []
        for grid, page_states, logits in zip(batch.grids, on_grids, all_logits, strict=True):
            position = self.position_logits(grid.slots)
            surfaces, slots = self._examination.shape
            examination = self._examination[grid.surfaces.clamp(max=surfaces - 1), grid.slots.clamp(max=slots - 1)]
            if network.pointwise and network.decoder.layers:
                # The position term is fitted with the pointwise head alone, or the decoder could take its place.
                by_head = torch.stack([page_states.pointwise.float() + position, logits.float() + position.detach()])
            else:
                by_head = (logits.float() + position)[None]
            loss, probabilities = self._page_loss(by_head, grid.positives, grid.weights, examination)
            losses.append(loss)
            last = [probabilities[-1, ..., self._last], grid.positives[..., self._last], grid.weights]
            outcomes.append(torch.stack(last, -1).flatten(0, 1))
        return torch.stack(losses).sum(), torch.cat(outcomes)


def _on_grid(states: ItemStates, grid: PageGrid) -> ItemStates:
    if grid.rows is None:
        return ItemStates(*(part.unflatten(0, grid.slots.shape) for part in states))
    return ItemStates(*(F.embedding(grid.rows, part) for part in states))
