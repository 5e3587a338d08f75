"""The last release, built from this repository's history, so that it can be timed beside today's code."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import alone

VERSION = "0.3.0"
_COMMIT = "50b073f"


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
