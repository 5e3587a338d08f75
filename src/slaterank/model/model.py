"""The model as users hold it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import polars as pl

from slaterank.config import Config
from slaterank.decoding.backend import Backend
from slaterank.decoding.search import Search
from slaterank.errors import ModelError
from slaterank.features.encoder import Encoder
from slaterank.io.files import Source
from slaterank.logs.catalogue import read_catalogue
from slaterank.model.folder import read_folder, write_folder
from slaterank.model.parts import Parts, from_files, to_files
from slaterank.model.tables import predict_frames, rank_frames


class Model:
    """A trained or exported re-ranker. Get one from `train` or `load`. Names with an underscore are internal."""

    def __init__(self, parts: Parts, version: str = "unsaved", threads: int | None = None) -> None:
        self._parts, self._encoder, self._version, self._threads = parts, parts.encoder, version, threads

    @property
    def config(self) -> Config:
        """A copy of the config, with every default written out."""
        return self._encoder.config.model_copy(deep=True)

    def predict(self, log: Source) -> pl.DataFrame:
        """Each label's probability for pages as they were shown: one row per input row, in input order."""
        return pl.concat(self._predict(log))

    def rank(self, candidates: Source, page_size: int | None = None, beam: int = 1, shortlist: int = 0) -> pl.DataFrame:
        """Build a page from each page id's candidates. Without a page size, all of them are ordered."""
        return pl.concat(self._rank(candidates, page_size, beam, shortlist))

    def save(self, path: str | Path) -> None:
        """Write the model folder. A model that is already there is replaced; anything else is refused."""
        write_folder(Path(path), to_files(self._parts))

    @cached_property
    def _backend(self) -> Backend:
        if self._parts.graphs:
            from slaterank.decoding.onnx_backend import OnnxBackend

            return OnnxBackend(self._parts.graphs, self._parts.record.int8, self._threads)
        from slaterank.decoding.torch_backend import TorchBackend

        return TorchBackend.from_weights(self._encoder.layout, self._parts.weights, self._threads)

    def _search(self, page_size: int | None, beam: int = 1, shortlist: int = 0) -> Search:
        config = self._encoder.config
        return Search(config.model.funnel, config.rank.rules, page_size, beam, shortlist)

    def _predict(self, log: Source) -> Iterator[pl.DataFrame]:
        return predict_frames(self._encoder, self._backend, log)

    def _rank(self, candidates: Source, page_size: int | None, beam: int, shortlist: int) -> Iterator[pl.DataFrame]:
        return rank_frames(self._encoder, self._backend, candidates, self._search(page_size, beam, shortlist))


def load(path: str | Path, items: Source = None) -> Model:
    """Open a trained or exported model folder. `items` replaces its catalogue with a newer one."""
    return open_model(Path(path), items)


def open_model(path: Path, items: Source = None, threads: int | None = None) -> Model:
    files, version = read_folder(path)
    try:
        parts = from_files(files)
    except Exception as error:  # each file's library has errors of its own
        raise ModelError(f"{path} cannot be opened: {error}") from None
    if items is not None:
        old = parts.encoder
        needed = [] if old.catalogue is None else old.catalogue.columns
        catalogue = read_catalogue(items, old.config, old.statistics.widths, needed)
        parts = replace(parts, encoder=Encoder(old.config, old.statistics, old.vocabularies, catalogue))
    model = Model(parts, version, threads)
    try:
        _ = model._backend
    except ModuleNotFoundError as error:
        raise ModelError(f"{path} needs {error.name}. Install it, or use a folder from `slaterank export`.") from None
    except Exception as error:
        raise ModelError(f"{path} cannot be opened: {error}") from None
    return model
