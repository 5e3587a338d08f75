"""The last release, built from this repository's history, so that it can be measured beside today's code."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import COMMAND
from benchmarks.results import alone

VERSION = "0.4.0"
NOW = "now"
_COMMIT = "53d23f2"


def environment() -> dict[str, str]:
    """In which `python -m slaterank` is that release."""
    with alone(folder := Path("runs").absolute() / f"release-{VERSION}"):
        if not folder.exists():
            with tempfile.TemporaryDirectory() as source:
                subprocess.run(
                    ["tar", "-xC", source], input=subprocess.check_output(["git", "archive", _COMMIT]), check=True
                )
                install = ["install", "--quiet", "--no-deps", "--target", folder, source]
                subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def train(version: str, config: Path, out: Path, *arguments: object) -> float:
    """`slaterank train` of the release, or of `NOW`. Gives its processor time."""
    shutil.rmtree(out, ignore_errors=True)
    env = environment() if version == VERSION else None
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [*COMMAND, "train", config, "--out", out, *map(str, arguments)], env=env, check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
