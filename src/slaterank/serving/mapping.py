"""Large files, mapped from a private cache so that all workers share one copy in memory.

A model's own files are not mapped: someone may copy over them in place, which would crash the server.
"""

import errno
import hashlib
import mmap
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from slaterank.errors import SlaterankError
from slaterank.features.saving import CODED_ITEMS, ITEMS, catalogue_files, catalogue_of_files
from slaterank.io.arrays import Buffer
from slaterank.io.atomic import LOCK, locked_folder, replacing, write_bytes
from slaterank.io.reading import Source
from slaterank.io.storage import Place, size_and_time
from slaterank.model.folder import check_digest, read_checked
from slaterank.model.ranker import Ranker
from slaterank.model.storing import PortableRanker, read_newer_catalogue, use_catalogue
from slaterank.workers import exit_with_parent

LARGE_BYTES = 4 << 20
_COPY_BYTES = 1 << 20
_KEPT_SECONDS = 120  # unused, after which a file leaves the cache. Whoever has it mapped keeps it


class FileCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, file: Place, checksum: str) -> Buffer:
        if size_and_time(file)[0] < LARGE_BYTES or not checksum.isalnum():
            return read_checked(file, checksum)
        with self._locked():
            if not (copy := self._folder / checksum).exists():
                digest = hashlib.sha256()
                with replacing(copy, durable=False) as partial, partial.open("wb") as sink, file.open("rb") as source:
                    while data := source.read(_COPY_BYTES):
                        digest.update(data)
                        sink.write(data)
                    check_digest(file, digest.hexdigest(), checksum)
            return self._map(copy)

    def use_catalogue(self, ranker: Ranker, items: Source, name: str) -> None:
        """The first worker has it coded in a process of its own, which gives all that memory back when it ends."""
        paths = {file: self._folder / f"{name}-{file}" for file in (ITEMS, CODED_ITEMS)}
        with self._locked():
            if not all(path.exists() for path in paths.values()):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exit_with_parent) as helper:
                    helper.submit(_code_catalogue, PortableRanker(ranker), items, paths).result()
            catalogue = catalogue_of_files({file: self._map(path) for file, path in paths.items()})
        assert catalogue
        use_catalogue(ranker, catalogue)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with locked_folder(self._folder, wait=True):
                yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise SlaterankError(f"There is no room for a copy in {self._folder}. Free some, or set TMPDIR.") from None

    def _map(self, path: Path) -> Buffer:
        path.touch()
        for other in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if other.name != LOCK and time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                    other.unlink()
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _code_catalogue(model: PortableRanker, items: Source, paths: dict[str, Path]) -> None:
    use_catalogue(model.ranker, read_newer_catalogue(model.ranker, items))
    for file, data in catalogue_files(model.ranker.encoder).items():
        write_bytes(paths[file], data, durable=False)
