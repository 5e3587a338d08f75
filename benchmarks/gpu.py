"""Training on a GPU: its speed by batch size, its waits for the device, and its validation figures beside the CPU's."""

import time
import warnings
from itertools import islice

import torch

import slaterank as sr
from benchmarks.common import prepared, shop
from benchmarks.results import table
from slaterank.training.processes import process_group
from slaterank.training.run import new_trainer

_BATCH_SIZES = (768, 4_096, 16_384)
_WARM_UP_STEPS = 10
_TIMED_STEPS = 30  # fewer than lie between two points of the learning curve, which is read from the device
_DEVICES = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)


def _speed(device: str, batch_size: int) -> list[str]:
    data = prepared(shop(50_000, 10, "reference") / "config.yaml", f"train.batch_size={batch_size}")
    with process_group(device) as processes, warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        trainer, _ = new_trainer(data, processes)
        steps = trainer.batches.load(trainer.batches.plan(0))
        for step in islice(steps, _WARM_UP_STEPS):
            trainer.step(step)
        if device == "cuda":
            torch.cuda.synchronize()
            torch.cuda.set_sync_debug_mode("warn")
        waits.clear()
        start = time.perf_counter()
        for step in islice(steps, _TIMED_STEPS):
            trainer.step(step)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        rows_a_second = _TIMED_STEPS * trainer.batches.size / (time.perf_counter() - start)
    return [device, f"{trainer.batches.size:,}", f"{rows_a_second:,.0f}", f"{len(waits) / _TIMED_STEPS:.1f}"]


def speed() -> None:
    cases = [(device, size) for device in _DEVICES for size in _BATCH_SIZES[: 1 if device == "cpu" else None]]
    print(table(["device", "batch", "rows a second", "waits a step"], (_speed(*case) for case in cases)), end="\n\n")


def quality() -> None:
    def row(device: str) -> list[str]:
        figures = sr.train(shop(16_000, 20) / "config.yaml", device=device).internal.record.validation
        return [device, *(f"{figure:.4f}" for figure in figures.values())]

    print(table(["device", "validation log loss", "AUC", "NDCG@10"], map(row, _DEVICES)))


if __name__ == "__main__":
    speed()
    quality()
