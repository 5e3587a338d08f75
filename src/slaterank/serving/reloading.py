"""The models and the policy, and their replacement while requests go on."""

import hashlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from slaterank.errors import DataError, SlaterankError
from slaterank.io.discovery import COMPRESSIONS, format_of, list_files
from slaterank.io.storage import Place, locate, revision_of, size_and_time
from slaterank.model.answer import PageRequest
from slaterank.model.folder import locate_file, read_manifest, signature
from slaterank.model.ranker import Ranker
from slaterank.model.request import RankRequest
from slaterank.model.storing import STATE, open_ranker, read_newer_catalogue, use_catalogue
from slaterank.serving.mapping import LARGE_BYTES, FileCache
from slaterank.serving.settings import Settings

log = logging.getLogger(__name__)

_SHRUNK = 0.75  # a catalogue that was rewritten in place, and has less than this share of its bytes, is half written
_MODEL_POLL_SECONDS = 2  # in object storage
_FIRST_RETRY_SECONDS = 5  # the wait doubles with each failure
_LONGEST_RETRY_SECONDS = 300
T = TypeVar("T")
FileState = tuple[Place, int, int, int]  # the file, its size, when it was written, and its inode


class Followed(ABC):
    """Something on disk that is taken up again when it changes. Until that succeeds, the old one stays."""

    def __init__(self, place: Place, object_poll_seconds: float) -> None:
        """Object storage charges for each request, so it is asked only every so many seconds."""
        self._is_local = isinstance(place, Path)
        self._poll_seconds = 0 if self._is_local else object_poll_seconds
        self._next_poll = 0.0
        self.refusal: str | None = None  # of what is there now, or of a part of it
        self._tried = self._last_seen = self._signature()
        self._retry_at = math.inf
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def poll(self) -> str | None:
        """Take up a change. Gives `ok` or `failed` if there was one.

        A local file may be half written, so it must have stood still since the last poll. A failure is tried again,
        since its cause may lie elsewhere, as in a full disk.
        """
        if time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + self._poll_seconds
        before = self._last_seen
        self._last_seen = self._signature()
        is_new = self._last_seen != self._tried
        if (self._is_local and self._last_seen != before) or not (is_new or time.monotonic() >= self._retry_at):
            return None
        self._tried = self._last_seen
        self._retry_seconds = _FIRST_RETRY_SECONDS if is_new else min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        try:
            self.refusal = self._take_up()
        except Exception as error:  # whatever is wrong with the new one, the old one must go on
            self.refusal = f"Still serving {self._describe()}, because the new one cannot be used: {error}"
        if self.refusal:
            log.warning(self.refusal)
            self._retry_at = time.monotonic() + self._retry_seconds
            return "failed"
        self._retry_at = math.inf
        log.info(f"Taken up: {self._describe()}.")
        return "ok"

    def _start(self) -> None:
        self.refusal = self._take_up()
        if self.refusal:
            log.warning(self.refusal)
            self._retry_at = time.monotonic() + self._retry_seconds

    @abstractmethod
    def _signature(self) -> object: ...

    @abstractmethod
    def _take_up(self) -> str | None:
        """Gives what it had to refuse, if it could take up the rest."""

    @abstractmethod
    def _describe(self) -> str: ...


class FollowedFile(Followed, Generic[T]):
    """A policy or a config. `load` gives its value, and what was refused."""

    def __init__(self, file: Place, load: Callable[[], tuple[T, str | None]], object_poll_seconds: float) -> None:
        self._file = file
        self._load = load
        super().__init__(file, object_poll_seconds)
        self._start()

    def _signature(self) -> object:
        return revision_of(self._file)

    def _take_up(self) -> str | None:
        self.value, refusal = self._load()
        return refusal

    def _describe(self) -> str:
        return f"the settings of {self._file}"


class FollowedModel(Followed):
    """A model's folder."""

    def __init__(self, place: Place, settings: Settings) -> None:
        self._place = place
        self._settings = settings
        self._items = locate(settings.items) if settings.items else None
        self._cache = FileCache(settings.cache) if settings.cache else None
        self._item_files: list[FileState] = []
        super().__init__(place, _MODEL_POLL_SECONDS)
        self._start()

    def _take_up(self) -> str | None:
        self._serve(self._open(self._place), self._place)
        return None

    def _describe(self) -> str:
        return f"{self.ranker.version} from {self._place}"

    def _open(self, folder: Place) -> Ranker:
        return open_ranker(folder, threads=self._settings.threads, read_file=self._cache.read if self._cache else None)

    def _serve(self, ranker: Ranker, folder: Place) -> None:
        if self._items:
            self._use_items(ranker, self._items)
        build_trial_page(ranker, self._settings)
        self.written_at = size_and_time(locate_file(folder, read_manifest(folder), STATE))[1] / 1e9
        self.ranker = ranker

    def _use_items(self, ranker: Ranker, items: Place) -> None:
        """The ranker's version then covers the catalogue too, so an answer tells which one it used."""
        files = _file_states(items)
        digest = hashlib.sha256(ranker.version.encode())
        for state in files:
            self._refuse_half_written(state)
            with state[0].open("rb") as file:
                while data := file.read(1 << 20):
                    digest.update(data)
        if self._cache and sum(size for _, size, _, _ in files) >= LARGE_BYTES:
            self._cache.use_catalogue(ranker, items, digest.hexdigest())
        else:
            use_catalogue(ranker, read_newer_catalogue(ranker, items))
        if _file_states(items) != files:
            raise DataError(f"{items} was still being written.")
        ranker.version = digest.hexdigest()[: len(ranker.version)]
        self._item_files = files

    def _refuse_half_written(self, state: FileState) -> None:
        """Parquet shows by itself when it is cut short, and plain text does not."""
        file, size, _, inode = state
        shows_it_itself = format_of(file) == "parquet" or file.suffix in COMPRESSIONS
        if shows_it_itself or not self._item_files or state in self._item_files:
            return
        has_shrunk = any((file, inode) == (old[0], old[3]) and size < _SHRUNK * old[1] for old in self._item_files)
        with file.open("rb") as opened:
            opened.seek(max(0, size - 1))
            ends_a_line = opened.read(1) in (b"\n", b"\r")
        if inode and (has_shrunk or not ends_a_line):
            raise DataError(
                f"{file} seems half written. Write it under another name, with a final line break, and rename it."
            )

    def _signature(self) -> object:
        with suppress(SlaterankError, OSError):
            return self._model_signature(), self._items and _file_states(self._items)
        return None

    def _model_signature(self) -> object:
        return signature(self._place)


def build_trial_page(ranker: Ranker, settings: Settings) -> None:
    """Before any user's, which both warms and proves it."""
    items = [{ranker.config.columns.item: name} for name in "abc"]
    PageRequest(ranker, RankRequest(items=items)).answer(settings.beam, settings.shortlist or 0)


def _file_states(source: Place) -> list[FileState]:
    files = list_files(source)
    return [(file, *size_and_time(file), file.stat().st_ino if isinstance(file, Path) else 0) for file in files]
