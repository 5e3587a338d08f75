"""Training in several processes under torchrun. Each takes its share of every batch."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from slaterank.errors import SlaterankError, TrainingError

T = TypeVar("T")


@dataclass
class ProcessGroup:
    rank: int
    size: int
    device: torch.device

    def together(self, work: Callable[[], T]) -> T:
        """Run `work` everywhere. If it fails in one process it fails in all, and none is left waiting."""
        if self.size == 1:
            return work()
        try:
            result, problem = work(), None
        except (SlaterankError, OSError) as error:
            problem = f"Process {self.rank}: {error}"
        if problems := [text for text in self.gather(problem) if text]:
            raise TrainingError(problems[0])
        return result

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def anyone(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        dist.all_reduce(count := torch.tensor([float(flag)], device=self.device))
        return bool(count)

    def synchronised(self, loss: Callable[..., T], dense: Iterable[nn.Parameter]) -> Callable[..., T]:
        """`loss`, with the gradients of the `dense` weights averaged over the processes."""
        return loss if self.size == 1 else nn.parallel.DistributedDataParallel(_Dense(loss, dense))

    def table_gradient(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """Distinct rows and their mean gradient. NCCL cannot reduce sparse tensors, so they are padded and gathered."""
        assert table.grad is not None
        at, values = _sum_by_row(table.grad._indices()[0], table.grad._values())
        if self.size == 1:
            return at, values
        sizes = self._all(at.new_tensor([len(at)]))
        padding = max(1, int(sizes.max())) - len(at)  # row 0 is padding in every table, and gets zeros
        return _sum_by_row(self._all(F.pad(at, (0, padding))), self._all(F.pad(values, (0, 0, 0, padding))) / self.size)

    def _all(self, own: Tensor) -> Tensor:
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(self.size)], own)
        return torch.cat(parts)


class _Dense(nn.Module):
    """Shows DistributedDataParallel the dense weights only."""

    def __init__(self, loss: Callable[..., Any], dense: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.loss, self.dense = loss, nn.ParameterList(dense)

    def forward(self, *arguments: Any) -> Any:
        return self.loss(*arguments)


def _sum_by_row(at: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    rows, index = at.unique(return_inverse=True)
    return rows, values.new_zeros(len(rows), values.shape[1]).index_add_(0, index, values)


@contextmanager
def team() -> Iterator[ProcessGroup]:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if gpu else torch.device("cpu")
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if gpu:
        torch.cuda.set_device(device)
    if ours:
        dist.init_process_group(
            "nccl" if gpu else "gloo", timeout=timedelta(hours=6)
        )  # they wait for the slowest reader
    try:
        yield (
            ProcessGroup(dist.get_rank(), dist.get_world_size(), device)
            if dist.is_initialized()
            else ProcessGroup(0, 1, device)
        )
    finally:
        if ours:
            dist.destroy_process_group()
