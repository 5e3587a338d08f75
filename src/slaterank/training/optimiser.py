"""AdamW and a running average for the dense weights; row-wise Adagrad for the id tables."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.swa_utils import get_ema_multi_avg_fn

from slaterank.nn.network import Network
from slaterank.nn.tables import FactorTable, dense_weights, id_tables

_WARM_UP_STEPS = 20  # until Adam's second moments mean something
_LARGEST_NORM = 1.0
_TABLE_RATE = 1 / 3  # of the learning rate. It is slow on purpose: only an id that comes often moves far
_FACTOR_RATE = 100 / 3  # of it, for the product term, whose tables must learn a taste within one pass
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimiser:
    """A step touches only the table rows that the batch used, so its cost does not grow with the tables."""

    def __init__(self, network: Network, horizon: float) -> None:
        """The average reaches back about `horizon` steps."""
        self.network = network
        options = network.layout.config.train
        self._rate = options.learning_rate
        self._horizon = horizon
        self.tables = {name: table.weight for name, table in id_tables(network).items()}
        self.factor_tables = [name for name, table in id_tables(network).items() if isinstance(table, FactorTable)]
        self.dense = dense_weights(network)
        decayed = [name for name, weight in self.dense.items() if name.endswith("weight") and weight.ndim > 1]
        self._groups = [(decayed, options.weight_decay), ([name for name in self.dense if name not in decayed], 0.0)]
        self.average = {name: weight.detach().clone() for name, weight in self.dense.items()}
        self.state = {f"squares/{name}": weight.new_zeros(len(weight)) for name, weight in self.tables.items()}
        for name, weight in self.dense.items():
            adam_state = {"step": weight.new_zeros(()), **{moment: torch.zeros_like(weight) for moment in _MOMENTS}}
            self.state |= {f"{kind}/{name}": tensor for kind, tensor in adam_state.items()}

    def slow_down(self, factor: float) -> None:
        self._rate *= factor

    @torch.no_grad()
    def step(self, step: int, rows: list[tuple[Tensor, Tensor]]) -> bool:
        """`rows` holds each table's distinct rows and their gradients. False if the gradient is not finite."""
        norm = nn.utils.get_total_norm([w.grad for w in self.dense.values() if w.grad is not None], foreach=True)
        if not norm.isfinite():  # the step's only wait for the device
            return False
        nn.utils.clip_grads_with_norm_(self.dense.values(), _LARGEST_NORM, norm, foreach=True)
        rate = self._rate * min(1, (step + 1) / _WARM_UP_STEPS)
        for names, weight_decay in self._groups:
            self._adam_step([name for name in names if self.dense[name].grad is not None], rate, weight_decay)
        for name, (at, gradient) in zip(self.tables, rows, strict=True):  # Adagrad's steps need no clipping
            squares = self.state[f"squares/{name}"].index_add_(0, at, gradient.square().mean(1))
            table_rate = rate * (_FACTOR_RATE if name in self.factor_tables else _TABLE_RATE)
            self.tables[name].index_add_(0, at, gradient / (squares[at, None].sqrt() + 1e-8), alpha=-table_rate)
        reach = min(self._horizon, 1 + step / 4)  # early on, the average covers the last quarter of the steps
        get_ema_multi_avg_fn(1 - 1 / reach)(list(self.average.values()), list(self.dense.values()), None)
        for weight in self.dense.values():
            weight.grad = None
        return True

    def factor_state(self) -> list[Tensor]:
        """The product term's live tables, and their sums of squared gradients."""
        return [part for name in self.factor_tables for part in (self.tables[name].data, self.state[f"squares/{name}"])]

    def averaged(self) -> dict[str, Tensor]:
        """The network's state with the averaged weights in place. It shares the live tensors."""
        return {**self.network.state_dict(), **self.average}

    def _adam_step(self, names: list[str], rate: float, weight_decay: float) -> None:
        """The class `AdamW` would import PyTorch's compiler, which takes as long as a small day's training."""
        weights: list[Tensor] = [self.dense[name] for name in names]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        means, squares, steps = ([self.state[f"{kind}/{name}"] for name in names] for kind in (*_MOMENTS, "step"))
        adamw(
            *(weights, gradients, means, squares, [], steps),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=rate,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )
