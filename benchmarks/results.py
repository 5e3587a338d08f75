"""Where a benchmark's data and results are kept, so that a run can be continued; and how a table is written."""

import fcntl
import hashlib
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Case = partial[Any]  # of a function that is `kept`
Tables = dict[str, str]  # Markdown, by the name of its place in the docs
_SOURCE_FILES = ("*.py", "*.c", "*.h")


def _source_commit() -> str:
    """The last that changed the package's source."""
    paths = ["--", *(f"src/{pattern}" for pattern in _SOURCE_FILES)]
    commit = subprocess.check_output(["git", "log", "-1", "--format=%h", *paths], text=True).strip()
    return commit + "-changed" * bool(subprocess.check_output(["git", "status", "--porcelain", *paths]))


def _source_digest() -> str:
    files = sorted(file for pattern in _SOURCE_FILES for file in Path("src/slaterank").rglob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


RUNS = Path("runs") / _source_digest()  # so a change to the package's source starts all anew
RESULTS = RUNS / "results"


def result_file(case: Case) -> Path:
    module = case.func.__module__.removeprefix("benchmarks.")
    return RESULTS / f"{'-'.join(map(str, [module, case.func.__name__, *case.args]))}.json"


def kept(measure: Callable[..., T]) -> Callable[..., T]:
    """Each case is measured once, and stamped with the commit."""

    @wraps(measure)
    def measure_once(*arguments: object) -> T:
        file = result_file(partial(measure, *arguments))
        with alone(file):
            if not file.exists():
                commit = _source_commit()
                start = time.perf_counter()
                result = measure(*arguments)
                file.write_text(
                    json.dumps({"commit": commit, "seconds": time.perf_counter() - start, "result": result})
                )
        return json.loads(file.read_text())["result"]

    return measure_once


def timed(case: Case) -> str:
    start = time.perf_counter()
    case()
    return f"{result_file(case).stem}: {time.perf_counter() - start:.0f} s"


@contextmanager
def alone(path: Path) -> Iterator[None]:
    """Two cases may run at once, and need the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def over_seeds(values: Sequence[float], form: str = "{:+.1%}") -> str:
    """The mean, with the lowest and the highest seed."""
    if len(values) == 1:
        return form.format(values[0])
    return f"{form} ({form} to {form})".format(np.mean(values), min(values), max(values))


def verdict(leads: Sequence[float]) -> str:
    """A gain counts if all seeds have it, and it is larger than their spread. A loss counts if all seeds have it."""
    if max(leads) < 0:
        return "behind"
    return "ahead" if min(leads) > 0 and np.mean(leads) > np.ptp(leads) else "a tie"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in chain([header], rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
