"""Which pages make up each step. It depends on the seed alone, so a resumed run sees the same batches.

An epoch takes the chunks in a random order, a window of them at a time. Each step of a window takes an even share of
every chunk's pages. So a process needs only its own chunks, and the batches are the same for any number of processes.
"""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from slaterank.logs.pages import page_of_rows, slots_of_rows
from slaterank.preparation.prepared import Prepared
from slaterank.preparation.shards import Chunk, concatenate_records
from slaterank.training.loss import Batch, to_batch
from slaterank.training.processes import ProcessGroup

_FEWEST_STEPS = 50  # a small log gets smaller batches, or it would get too few steps
_FEWEST_ROWS = 64
_WINDOW_CHUNKS = 96  # at least: about 100,000 rows, which bounds the memory
_BATCH_ROWS_PER_CHUNK = 32  # a large batch gets a larger window, so that many processes each have chunks
_STEPS_AHEAD = 4


class Step(NamedTuple):
    batch: Batch  # this process's share
    weight: float  # what the whole batch is expected to weigh


class Window(NamedTuple):
    chunks: list[Chunk]
    steps: int
    seed: list[int]


class Batches:
    """A round is an epoch or, with `order: time`, a day."""

    def __init__(self, data: Prepared, processes: ProcessGroup) -> None:
        self._data = data
        self._processes = processes
        self._options = data.encoder.config.train
        self.size = min(self._options.batch_size, max(_FEWEST_ROWS, data.rows // _FEWEST_STEPS))
        self.per_pass = -(-data.rows // self.size)
        self.days = data.days if self._options.order == "time" else []
        self.rounds = len(self.days) or self._options.epochs

    def chunks(self, round: int) -> list[Chunk]:
        return self._data.train_chunks(self.days[round] if self.days else None)

    def plan(self, round: int) -> list[Window]:
        chunks = self.chunks(round)
        seed = [self._options.seed, round]
        order = np.random.default_rng(seed).permutation(len(chunks))
        count = -(-len(chunks) // max(_WINDOW_CHUNKS, self.size // _BATCH_ROWS_PER_CHUNK))
        windows = []
        for at, members in enumerate(np.array_split(order, count)):
            window_chunks = [chunks[index] for index in members]
            full_batches = sum(chunk.rows for chunk in window_chunks) / self.size
            steps = min(full_batches, sum(chunk.pages for chunk in window_chunks))
            windows.append(Window(window_chunks, max(1, int(steps + 1e-6)), [*seed, at]))
        return windows

    def load(self, plan: list[Window], skipped: int = 0) -> Iterator[Step]:
        """On a GPU a thread reads ahead. On a CPU it would only take turns with the training."""
        steps = self._steps(plan, skipped)
        return steps if self._processes.device.type == "cpu" else self._read_ahead(steps)

    def _steps(self, plan: list[Window], skipped: int) -> Iterator[Step]:
        for window in plan:
            if skipped < window.steps:
                yield from self._window_steps(window, skipped)
            skipped = max(0, skipped - window.steps)

    def _window_steps(self, window: Window, skipped: int) -> Iterator[Step]:
        process_share = self._processes.share(range(len(window.chunks)))
        # A process with no chunk still steps, on a page of no weight, or the others would wait.
        has_chunks = bool(process_share)
        parts = {at: self._data.reader.read(window.chunks[at]) for at in (process_share if has_chunks else [0])}
        step_of_page = np.concatenate([self._deal(window, at, part) for at, part in parts.items()])
        records = concatenate_records(list(parts.values()))
        del parts
        starts = np.flatnonzero(records["starts_page"])
        lengths = np.diff(starts, append=len(records))
        raw = records.view(np.uint8).reshape(len(records), -1)
        weight = max(sum(chunk.weight for chunk in window.chunks) / window.steps, 1e-12)
        for step in range(skipped, window.steps):
            pages = np.flatnonzero((step_of_page == step) & has_chunks)
            is_idle = not len(pages)
            pages = np.zeros(1, int) if is_idle else np.asarray(pages)
            rows = starts[pages].repeat(lengths[pages]) + slots_of_rows(lengths[pages])
            examples = self._data.reader.unpack(raw[rows].view(records.dtype)[:, 0])
            order = None
            if self._data.encoder.statistics.order_leaks:  # the row order gives the label away, so it is drawn anew
                noise = np.random.default_rng([*window.seed, step, 1]).random(len(rows))
                order = np.lexsort((noise, page_of_rows(examples.lengths)))
            yield Step(to_batch(self._data.encoder.layout, examples, self._processes.device, order, is_idle), weight)

    @staticmethod
    def _deal(window: Window, at: int, records: np.ndarray) -> np.ndarray:
        """The step of each page of one chunk. Chunks are staggered, so that the steps come out even."""
        pages = int(records["starts_page"].sum())
        places = np.random.default_rng([*window.seed, at]).permutation(pages) + (at + 0.5) / len(window.chunks)
        return (places / pages * window.steps).astype(int)

    def _read_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(self._processes.device,)) as reader:
            coming: deque[Future[Step | None]] = deque(reader.submit(next, steps, None) for _ in range(_STEPS_AHEAD))
            while step := coming.popleft().result():
                coming.append(reader.submit(next, steps, None))
                yield step
