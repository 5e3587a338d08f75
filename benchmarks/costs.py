"""What a command or a call costs, in a process of its own."""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from benchmarks.results import alone

T = TypeVar("T")
COMMAND = [sys.executable, "-m", "slaterank"]
# A bare process starts the measured one, since a child inherits its parent's peak memory.
_MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)
"""
_CALLING = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    result = pickle.load(file)()
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""


class Cost(NamedTuple):
    seconds: float = 0
    processor_seconds: float = 0
    peak_gb: float = 0

    def then(self, other: "Cost") -> "Cost":
        seconds = self.seconds + other.seconds
        return Cost(seconds, self.processor_seconds + other.processor_seconds, max(self.peak_gb, other.peak_gb))


def cost_of(*command: object, env: dict[str, str] | None = None) -> Cost:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _MEASURING, *map(str, command)], env=env, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return Cost(time.perf_counter() - start, *map(float, done.stdout.split()[-2:]))


def written_once(out: Path, *arguments: object, env: dict[str, str] | None = None) -> Cost:
    """The cost of `slaterank ARGUMENTS --out OUT`, which runs only if it has not yet."""
    with alone(file := out.with_name(f"{out.name}.cost.json")):
        if not file.exists():
            file.write_text(json.dumps(cost_of(*COMMAND, *arguments, "--out", out, env=env)))
    return Cost(*json.loads(file.read_text()))


def called_apart(call: Callable[[], T]) -> tuple[T, Cost]:
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "call").open("wb") as file:
            pickle.dump(call, file, protocol=5)  # which loads large arrays without a copy
        cost = cost_of(sys.executable, "-c", _CALLING, path)
        return pickle.loads(path.read_bytes()), cost
