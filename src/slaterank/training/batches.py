"""Which pages make up each step. It depends on the seed alone, so a resumed run sees the same batches."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch

from slaterank.training.loss import Tensors, to_tensors
from slaterank.training.prepare import Prepared
from slaterank.training.processes import ProcessGroup

_FEWEST_STEPS, _FEWEST_ROWS = 50, 64  # a small log gets smaller batches, or it would get too few steps
_AHEAD = 4


class Step(NamedTuple):
    tensors: Tensors  # this process's share
    weight: float  # what the whole batch is expected to weigh


class Batches:
    """A round is an epoch or, with `order: time`, a day."""

    def __init__(self, data: Prepared, team: ProcessGroup) -> None:
        self._data, self._team, self._options = data, team, data.encoder.config.train
        self.size = min(self._options.batch_size, max(_FEWEST_ROWS, data.train.rows // _FEWEST_STEPS))
        self.per_pass = -(-data.train.rows // self.size)
        self.days: list[int] = np.unique(data.days).tolist() if self._options.order == "time" else []
        self.rounds = len(self.days) or self._options.epochs

    def pages(self, round: int) -> np.ndarray:
        return np.flatnonzero(self._data.days == self.days[round]) if self.days else np.arange(len(self._data.days))

    def plan(self, round: int) -> list[np.ndarray]:
        pages = np.random.default_rng([self._options.seed, round]).permutation(self.pages(round))
        ends = self._data.train.lengths[pages].cumsum()
        count = max(1, ends[-1] // self.size)
        return np.split(pages, np.flatnonzero(np.diff((ends - 1) * count // ends[-1])) + 1)

    def load(self, plan: list[np.ndarray], first_step: int) -> Iterator[Step]:
        """On a GPU a thread reads ahead. On a CPU it would only take turns with the training."""
        steps = self._announced(plan, first_step)
        return starmap(self._step, steps) if self._team.device.type == "cpu" else self._ahead(steps)

    def _announced(self, plan: list[np.ndarray], first_step: int) -> Iterator[tuple[np.ndarray, int]]:
        for at, pages in enumerate(plan):
            if at + 1 < len(plan):
                self._data.train.read_soon(self._share(plan[at + 1]))
            yield pages, first_step + at

    def _share(self, pages: np.ndarray) -> np.ndarray:
        return pages[self._team.rank :: self._team.size]

    def _ahead(self, steps: Iterator[tuple[np.ndarray, int]]) -> Iterator[Step]:
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(self._team.device,)) as reader:
            coming: deque[Future[Step]] = deque()
            for pages, step in steps:
                coming.append(reader.submit(self._step, pages, step))
                if len(coming) > _AHEAD:
                    yield coming.popleft().result()
            yield from (future.result() for future in coming)

    def _step(self, pages: np.ndarray, step: int) -> Step:
        store, own = self._data.train, self._share(pages)
        batch, order = store.read(own if len(own) else pages[:1]), None
        if self._data.encoder.statistics.order_leaks:
            page = np.repeat(np.arange(len(batch.lengths)), batch.lengths)
            order = np.lexsort((np.random.default_rng([self._options.seed, step, 1]).random(len(page)), page))
        tensors = to_tensors(batch, self._team.device, order, idle=not len(own))
        return Step(tensors, float(store.lengths[pages].sum()) * store.weight / store.rows)
