"""A run's whole state in one safetensors file, replaced atomically; and the signals that ask for one."""

import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from slaterank.errors import TrainingError
from slaterank.io.atomic import replacing
from slaterank.io.storage import Place
from slaterank.model.folder import FORMAT, OWN_PREFIX
from slaterank.model.migrations import upgrade_checkpoint
from slaterank.model.parts import Record


class Progress(BaseModel):
    format: int = FORMAT
    first_format: int = FORMAT  # that the run began in, which fixes its network
    residual: bool = True
    record: Record
    round: int = 0  # epochs or days done
    batch: int = 0  # batches done in this round
    step: int = 0
    best: float | None = None  # the best epoch's log loss
    worse: int = 0  # epochs since then


class Checkpoint(NamedTuple):
    progress: Progress
    tensors: dict[str, Tensor]


def beside(out: Place, ending: str) -> Place:
    """`MODEL.ending`. Where only the model's folder is writable or lasts, as a mounted one, it goes inside."""
    out = out.resolve()
    outside = out.with_name(f"{out.name}.{ending}") if out.name else None
    is_alone = isinstance(out, Path) and out.exists() and (os.path.ismount(out) or not os.access(out.parent, os.W_OK))
    if is_alone and not (outside and outside.exists()):
        return out / f"{OWN_PREFIX}{ending}"
    assert outside
    return outside


def save_checkpoint(place: Place, progress: Progress, tensors: dict[str, Tensor]) -> None:
    try:
        with replacing(place) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {"progress": progress.model_dump_json()}))
    except (OSError, safetensors.SafetensorError) as error:
        raise TrainingError(
            f"{place} could not be written: {error}. If the disk is full, free some space."
            " The last checkpoint is whole, and --resume continues from it."
        ) from None


def load_checkpoint(place: Place) -> Checkpoint:
    try:
        data = place.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        progress = json.loads(header["__metadata__"]["progress"])
        tensors = safetensors.torch.load(data)
        progress, tensors = upgrade_checkpoint(progress, tensors)
        checkpoint = Checkpoint(Progress.model_validate(progress), tensors) if progress["format"] <= FORMAT else None
    except (OSError, ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
        raise TrainingError(f"{place} is damaged: {error}. Delete it to start again.") from None
    if checkpoint is None:
        raise TrainingError(f"{place} was written by a newer slaterank. Upgrade, or delete it.")
    return checkpoint


@contextmanager
def stop_requests(listen: bool) -> Iterator[threading.Event]:
    """An event that Ctrl-C and SIGTERM set, so that the run can stop between two steps."""
    asked = threading.Event()
    can_listen = listen and threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_listen else ()
    before = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
