"""The prepared folder. Each task's output is named by a digest of its inputs, so finished work is found again."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from slaterank.io.atomic import write_bytes
from slaterank.io.progress import track
from slaterank.io.storage import Place
from slaterank.workers import Workers

FORMAT = 5  # prepared folders came with format 2 of model folders, and share its version
MANIFEST = "prepared.json"
STAGES = ("parsed", "pages", "counts", "encoder", "rates", "shards")
Result = TypeVar("Result", bound=BaseModel)


class Task(Protocol):
    @property
    def key(self) -> str: ...


def key_of(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *inputs], default=str).encode()).hexdigest()[:24]


class Workspace:
    """A task writes its files, and then a small JSON result. Only the result marks it as finished."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.used_keys: set[str] = set()

    def file(self, stage: str, key: str, ending: str) -> Place:
        return self.place / stage / f"{key}.{ending}"

    def finish(self, stage: str, key: str, result: Result) -> Result:
        # It need not be on the disk yet. If a power cut tears it, the task only counts as unfinished.
        write_bytes(self.file(stage, key, "json"), result.model_dump_json().encode(), durable=False)
        return result

    def result(self, stage: str, key: str, kind: type[Result]) -> Result | None:
        self.used_keys.add(key)
        try:
            return kind.model_validate_json(self.file(stage, key, "json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def run(
        self,
        stage: str,
        function: Callable[[Any, Any], Result],
        kind: type[Result],
        shared: Any,
        tasks: Sequence[Task],
        workers: Workers,
    ) -> list[Result]:
        """Every task's result. Only unfinished tasks are run."""
        results = {task.key: self.result(stage, task.key, kind) for task in tasks}
        waiting = list({task.key: task for task in tasks if results[task.key] is None}.values())
        if waiting:
            done = track(workers.map(function, shared, waiting), f"preparing: {stage}", len(waiting))
            results |= zip((task.key for task in waiting), done, strict=True)
        return [result for task in tasks if (result := results[task.key]) is not None]

    def remove_unused(self) -> None:
        for file in self._files():
            if file.name.partition(".")[0] not in self.used_keys:
                file.unlink(missing_ok=True)

    def _files(self) -> Iterable[Place]:
        folders = (self.place / stage for stage in STAGES)
        return [file for folder in folders if folder.is_dir() for file in folder.iterdir()]
