"""The last release, built from this repository's history, so that it can be measured beside today's code."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import slaterank as sr
from benchmarks.common import prepared_folder
from benchmarks.costs import Cost, written_once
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


def trained(config: Path, seed: int, version: str = NOW) -> tuple[Path, Cost]:
    """The model of the release or of `NOW`, with its defaults; and what `prepare` and `train` cost together."""
    env = environment() if version == VERSION else None
    shards, preparing = prepared_folder(config, env=env)
    out = config.with_suffix(f".model-{seed}-{version}")
    training = written_once(out, "train", config, "--prepared", shards, f"--set=train.seed={seed}", env=env)
    return out, preparing.then(training)


def model(config: Path, seed: int, version: str = NOW) -> sr.Model:
    return sr.load(trained(config, seed, version)[0])
