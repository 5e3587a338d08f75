"""A run's whole state in one safetensors file, replaced atomically; and the signals that ask for one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from slaterank.errors import TrainingError
from slaterank.io.output import replacing
from slaterank.model.folder import FORMAT
from slaterank.model.parts import Record


class Progress(BaseModel):
    format: int = FORMAT
    record: Record
    round: int = 0  # epochs or days done
    batch: int = 0  # batches done in this round
    step: int = 0
    best: float | None = None  # the best epoch's log loss
    worse: int = 0  # epochs since then


def checkpoint_path(out: Path) -> Path:
    return out.resolve().with_name(f"{out.resolve().name}.checkpoint")


def save_checkpoint(path: Path, progress: Progress, tensors: dict[str, Tensor]) -> None:
    try:
        with replacing(path) as partial:
            safetensors.torch.save_file(tensors, partial, {"progress": progress.model_dump_json()})
    except (OSError, safetensors.SafetensorError) as error:
        raise TrainingError(
            f"{path} could not be written: {error}. If the disk is full, free some space."
            " The last checkpoint is whole, and --resume continues from it."
        ) from None


def load_checkpoint(path: Path, run: str) -> tuple[Progress, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            progress = Progress.model_validate_json(file.metadata()["progress"])
        tensors = safetensors.torch.load_file(path)
    except (OSError, ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
        raise TrainingError(f"{path} is damaged: {error}. Train without --resume to start again.") from None
    if progress.format > FORMAT:
        raise TrainingError(f"{path} was written by a newer slaterank. Upgrade, or train without --resume.")
    if progress.record.run != run:
        raise TrainingError(f"{path} is of a run with another config or other data. Restore those, or drop --resume.")
    return progress, tensors


@contextmanager
def stop_requests(listen: bool) -> Iterator[threading.Event]:
    """An event that Ctrl-C and SIGTERM set, so that the run can stop between two steps."""
    asked = threading.Event()
    numbers = (
        (signal.SIGINT, signal.SIGTERM) if listen and threading.current_thread() is threading.main_thread() else ()
    )
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
