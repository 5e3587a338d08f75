"""Use after a fork, as under gunicorn with `--preload`.

Loading a model starts no Polars thread, and each process opens its own backend, so a forked child can rank. But if the
parent has used Polars, its thread pool is dead in the child, and any table operation would wait for ever.
"""

import os
import threading

import polars as pl

from slaterank.errors import SlaterankError

_PROBE_SECONDS = 5
_working_processes = {os.getpid()}


def check_polars_runs() -> None:
    if os.getpid() in _working_processes:
        return
    rows = pl.DataFrame({"key": [2, 1, 2], "value": [1, 2, 3]})
    probe = threading.Thread(target=lambda: rows.sort("key", "value").group_by("key").len(), daemon=True)
    probe.start()
    probe.join(_PROBE_SECONDS)
    if probe.is_alive():
        raise SlaterankError(
            "This process was forked after Polars had started its threads, so Polars cannot run in it. Before the"
            " fork, call only `slaterank.load(path)`; or load the model after the fork; or use the `spawn` method."
        )
    _working_processes.add(os.getpid())
