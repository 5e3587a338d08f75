"""The measurements behind docs/reference/benchmarks.md. `python -m benchmarks` takes them all."""

import os

# Every figure is for one thread. The libraries read these when they are first imported.
for _name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"):
    os.environ[_name] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
