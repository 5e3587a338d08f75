"""Training in several processes under torchrun. Each reads its own share of the chunks."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from slaterank.errors import ConfigError, SlaterankError, TrainingError
from slaterank.nn.inputs import to_device

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]
_STEP_TIMEOUT = timedelta(minutes=5)  # NCCL notices a dead process only by this
_WAIT_TIMEOUT = timedelta(hours=6)  # for the slowest process's preparation. Gloo notices a dead process at once


@dataclass
class ProcessGroup:
    rank: int
    size: int
    device: torch.device
    waiting_group: Any = None  # in which results are gathered, however long they take

    def share(self, things: Sequence[T]) -> Sequence[T]:
        return things[self.rank :: self.size]

    def run_everywhere(self, work: Callable[[], T]) -> T:
        """If `work` fails in one process it fails in all, and none is left waiting."""
        if self.size == 1:
            return work()
        try:
            result = work()
            problem = None
        except (SlaterankError, OSError) as error:
            problem = f"Process {self.rank}: {error}"
        if problems := [text for text in self.all_gather(problem) if text]:
            raise TrainingError(problems[0])
        return result

    def run_on_first(self, work: Callable[[], object]) -> None:
        self.run_everywhere(lambda: None if self.rank else work())

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.waiting_group)
        return values

    def synchronised(self, loss: Callable[..., T], dense: Iterable[nn.Parameter]) -> Callable[..., T]:
        """`loss`, with the gradients of the `dense` weights averaged over the processes."""
        if self.size == 1:
            return loss
        return nn.parallel.DistributedDataParallel(_DenseWeights(loss, dense))

    def table_gradients(self, table_rows: dict[str, np.ndarray], gradients: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """Per table, the rows that any process used, and their mean gradient. NCCL cannot reduce sparse tensors."""
        everyones_rows = self.all_gather(table_rows)
        merged = []
        for (name, rows), gradient in zip(table_rows.items(), gradients, strict=True):
            if self.size > 1:
                union = np.unique(np.concatenate([other[name] for other in everyones_rows]))
                places = to_device(union.searchsorted(rows), self.device)
                gradient = gradient.new_zeros(len(union), gradient.shape[1]).index_add_(0, places, gradient / self.size)
                dist.all_reduce(gradient)
                rows = union
            merged.append((to_device(rows, self.device), gradient))
        return merged


class _DenseWeights(nn.Module):
    """Shows DistributedDataParallel the dense weights only."""

    def __init__(self, loss: Callable[..., Any], dense: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.loss = loss
        self.dense = nn.ParameterList(weight for weight in dense if weight.requires_grad)

    def forward(self, *arguments: Any) -> Any:
        return self.loss(*arguments)


@contextmanager
def process_group(device: Device = "auto") -> Iterator[ProcessGroup]:
    if device not in ("auto", "cpu", "cuda"):
        raise ConfigError(f"The device must be auto, cpu or cuda, not {device!r}.")
    uses_gpu = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not uses_gpu:
        raise ConfigError("--device cuda: PyTorch finds no GPU here. Use --device cpu, or install a CUDA build.")
    chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if uses_gpu else torch.device("cpu")
    is_ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if uses_gpu and chosen.index >= torch.cuda.device_count():
        raise ConfigError(
            f"Process {chosen.index} of this machine has no GPU of its own, since there are"
            f" {torch.cuda.device_count()}. Start one process per GPU, or use --device cpu."
        )
    if uses_gpu:
        torch.cuda.set_device(chosen)
    if is_ours:
        dist.init_process_group("nccl" if uses_gpu else "gloo", timeout=_STEP_TIMEOUT)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    yield ProcessGroup(rank, size, chosen, dist.new_group(timeout=_WAIT_TIMEOUT, backend="gloo") if is_ours else None)
    if is_ours:  # only on success: with NCCL, closing blocks while the others wait for this process
        dist.destroy_process_group()
