"""Running tasks in this process, in a local process pool or on a Dask cluster, through `concurrent.futures`."""

import logging
import multiprocessing
import os
import pickle
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from slaterank.errors import ConfigError, SlaterankError

log = logging.getLogger(__name__)

T = TypeVar("T")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS")
_TASKS_AHEAD = 3  # per worker: enough to keep it busy, and few enough to bound the memory of waiting results
_CONNECT_SECONDS = 20
_unpacked: dict[str, Any] = {}  # in a worker: the last shared value
_unpacking = threading.Lock()


@dataclass
class Workers:
    executor: Executor | None = None
    count: Callable[[], int] = lambda: 1  # a cluster may start empty, and grow
    send: Callable[[bytes], Any] = bytes  # hands a large value to the workers once, and returns its handle
    lost_worker: type[Exception] = BrokenExecutor  # what the executor raises when a task's worker has died

    @property
    def size(self) -> int:
        return max(1, self.count())

    @property
    def are_elsewhere(self) -> bool:
        return self.executor is not None

    def map(self, function: Callable[..., T], shared: Any, tasks: Iterable[Any]) -> Iterator[T]:
        """`function(shared, task)` for each task, in order. `shared` travels once per worker, and not once per task."""
        if self.executor is None:
            yield from (function(shared, task) for task in tasks)
            return
        token = uuid.uuid4().hex
        handle = self.send(pickle.dumps(shared))
        running: deque[Future[T]] = deque()
        try:
            for task in tasks:
                running.append(self.executor.submit(_run, function, token, handle, task))
                if len(running) > _TASKS_AHEAD * self.size:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except (self.lost_worker, CancelledError):
            raise SlaterankError(
                "A worker process died. If memory ran out, use fewer workers. In a script, call this under"
                " `if __name__ == '__main__':`. Running `prepare` again continues where it stopped."
            ) from None
        finally:
            for future in running:
                future.cancel()


@contextmanager
def open_workers(count: int | None = None, cluster: str | None = None) -> Iterator[Workers]:
    if count is not None and (count < 1 or cluster):
        raise ConfigError("Give either --workers, of 1 or more, or --cluster.")
    if cluster:
        with _dask(cluster) as workers:
            yield workers
    elif count and count > 1:
        with _process_pool(count) as workers:
            yield workers
    else:
        yield Workers()


@contextmanager
def _process_pool(count: int) -> Iterator[Workers]:
    """Processes are spawned, since Polars hangs after a fork. Each inherits a limit of one thread."""
    unset = [name for name in _THREAD_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "1"))
    context = multiprocessing.get_context("spawn")
    try:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context, exit_with_parent) as pool:
            for _ in range(count):  # the processes start now, while this one is still planning their tasks
                pool.submit(os.getpid)

            def send(data: bytes) -> Path:
                (path := Path(folder) / uuid.uuid4().hex).write_bytes(data)
                return path

            yield Workers(pool, lambda: count, send)
    finally:
        for name in unset:
            del os.environ[name]


@contextmanager
def _dask(address: str) -> Iterator[Workers]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise ConfigError('--cluster needs the `dask` extra: pip install "dask[distributed]"') from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"--cluster {address}: no Dask scheduler answers there: {error}") from None
    with client:
        if not client.nthreads():
            log.warning(f"The cluster at {address} has no workers yet. The tasks wait for them.")
        yield Workers(
            client.get_executor(pure=False),
            count=lambda: sum(client.nthreads().values()),
            send=lambda data: client.submit(bytes, data, pure=False),  # unlike scattered data, it outlives a worker
            lost_worker=KilledWorker,
        )


def exit_with_parent() -> None:
    when_parent_ends(lambda: os._exit(1))


def when_parent_ends(stop: Callable[[], object]) -> None:
    """In a spawned process, which must not outlive a parent that was killed."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        stop()

    threading.Thread(target=watch, daemon=True).start()


def _run(function: Callable[..., T], token: str, handle: Path | bytes, task: Any) -> T:
    with _unpacking:
        if token not in _unpacked:
            _unpacked.clear()
            _unpacked[token] = pickle.loads(handle.read_bytes() if isinstance(handle, Path) else handle)
        shared = _unpacked[token]
    return function(shared, task)
