"""Damaged files give our own errors and nothing else, within a cap on processor time and memory."""

import gzip
import io
import random
import resource
import sys
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest

import slaterank as sr
from slaterank.logs.guess.draft import draft_config
from tests import tiny
from tests.logs.test_convert import SAMPLES

TRIALS = 50
CPU_SECONDS = 150
PEAK_BYTES = 2 << 30
# A process inherits its parent's peak, so a small one stands between pytest and the one that is measured.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
SPLINTERS = [
    *(bytes([byte]) for byte in b'"\n\r,;|[]{}:#\\\0\xff- '),
    b"1e999",
    b"null",
    b"9" * 30,
    b"[" * 3000,
    b"qid:",
    b"[]",
    b"{}",
]


def damaged(data, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        middle = rng.choice([b"", rng.choice(SPLINTERS), data[other : other + 20]])
        data = data[:at] + middle + data[at + rng.choice([0, 0, 1, 5]) :]
    return data


def fuzz(folder, model):
    log = tiny.log(3)
    rng = random.Random(0)
    log.write_parquet(parquet := io.BytesIO())
    text = tiny.as_text(log).write_csv().encode()
    seeds = {"log a.csv": text, "log a.csv.gz": gzip.compress(text, mtime=0), "log a.parquet": parquet.getvalue()}
    seeds |= {"log a.jsonl": log.write_ndjson().encode()} | {key: own.encode() for key, own in SAMPLES.items()}
    for key, data in seeds.items():
        layout, name = key.split()
        for _ in range(TRIALS):
            (file := folder / name).write_bytes(damaged(data, rng))
            with suppress(sr.SlaterankError):
                draft_config({"train": file}, {})
            with suppress(sr.SlaterankError):
                result = model.rank(file) if layout == "log" else sr.convert(file, layout, folder / "out")
                assert isinstance(result, pl.DataFrame | dict)


@pytest.mark.slow
def test_damaged_files_give_only_our_own_errors(exported, tmp_path):
    fuzzing = (sys.executable, "-m", "tests.io.test_fuzz", tmp_path, exported)
    done = tiny.python("-c", PRINT_PEAK, *fuzzing, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) < PEAK_BYTES


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    fuzz(Path(sys.argv[1]), sr.load(sys.argv[2]))
