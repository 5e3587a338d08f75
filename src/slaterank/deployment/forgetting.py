"""Erasing forgotten users from a deployment's logs and models. It knows them only by a digest of their id."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from slaterank.config import Config
from slaterank.deployment.inputs import files_in
from slaterank.deployment.layout import TRAINED, Deployment
from slaterank.deployment.state import State
from slaterank.errors import BadValue
from slaterank.features.derived.counts import CountTable
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.category import Category
from slaterank.io.atomic import replacing, write_bytes
from slaterank.io.cells import to_id
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place, size_and_time
from slaterank.logs.guess.roles import named
from slaterank.model.folder import is_model
from slaterank.model.storing import open_ranker, save_ranker

log = logging.getLogger(__name__)

ValuePages = dict[str, Counter[str]]  # per column and value: the forgotten users' pages that had it


def user_digest(user: str) -> str:
    return hashlib.sha256(f"slaterank user {user}".encode()).hexdigest()[:32]


def erase_forgotten(deployment: Deployment, config: Config, state: State) -> int:
    """Gives the rows that were erased. A file is searched once, and again only when another user is forgotten."""
    files = [split.source for split in files_in(deployment.forgotten)]
    digests = {digest for file in files for digest in pl.read_parquet(file.read_bytes())["digest"]}
    if not digests:
        return 0
    ledger = deployment.forgotten / "_erased.json"
    known = json.loads(ledger.read_bytes()) if ledger.exists() else {}
    has_news = known.get("users") != len(digests)
    clean = {} if has_news else known["files"]
    eraser = _Eraser(config, digests)
    logs = (deployment.served, deployment.events, deployment.requests, deployment.logs)
    files = [file for folder in logs for file in _parquet_files(folder)]
    searched = [file for file in files if clean.get(str(file)) != list(size_and_time(file))]
    holding = [file for file in searched if eraser.holds_any(file)]
    if has_news or holding:  # the models go first, since only the logs tell what else was these users' alone
        values = eraser.values_in([file for file in holding if str(file).startswith(f"{deployment.served}/")])
        for name in (name for name, version in state.versions.items() if version.is_kept):
            for place in filter(is_model, (deployment.models / name, deployment.models / name / TRAINED)):
                eraser.erase_from_model(place, values)
    rows = sum(map(eraser.erase_from_file, holding))
    for folder in logs:
        for segment in folder.glob(".journals/*.bad") if isinstance(folder, Path) else ():
            eraser.erase_from_segment(segment)
    checked = {str(file): size_and_time(file) for file in files}
    write_bytes(ledger, json.dumps({"users": len(digests), "files": checked}).encode())
    if rows:
        log.info(f"Erased {rows:,} rows of forgotten users from {len(holding):,} files.")
    return rows


class _Eraser:
    def __init__(self, config: Config, digests: set[str]) -> None:
        self._config = config
        self._digests = digests

    def holds_any(self, file: Place) -> bool:
        with suppress(pa.ArrowException):  # a damaged file is named by its day's join
            return any(self._rows_in(batch).any() for batch in self._batches(file, only_ids=True))
        return False

    def values_in(self, files: list[Place]) -> ValuePages:
        page = self._config.columns.page
        found: ValuePages = defaultdict(Counter)
        for batch in (batch for file in files for batch in self._batches(file)):
            rows = pl.DataFrame(batch.filter(self._rows_in(batch)))
            for name, feature in self._config.features.items():
                if feature.kind == "category" and name in rows and page in rows and name != page:
                    found[name].update(filter(None, map(_as_id, rows[[page, name]].unique()[name])))
        return found

    def erase_from_file(self, file: Place) -> int:
        erased = 0
        with (
            replacing(file) as partial,
            file.open("rb") as opened,
            pq.ParquetFile(opened) as parquet,
            pq.ParquetWriter(partial, parquet.schema_arrow, compression="zstd") as writer,
        ):
            for batch in parquet.iter_batches(8_192):
                is_forgotten = self._rows_in(batch)
                erased += int(is_forgotten.sum())
                writer.write_batch(batch.filter(~is_forgotten))
        return erased

    def erase_from_segment(self, segment: Path) -> None:
        """A journal's segment that could not be made a table. Each line is a list of records, unless it is torn."""
        kept = []
        for line in segment.read_bytes().splitlines():
            with suppress(ValueError):
                kept.append(to_json([record for record in from_json(line) if not self._is_named_in(record)]))
        write_bytes(segment, b"\n".join(kept))

    def erase_from_model(self, place: Place, values: ValuePages) -> None:
        """From its vocabularies and its rates: the users' ids, and any value of a page that only they had."""
        ranker = open_ranker(place)
        encoder = ranker.encoder
        roles = self._config.columns
        of_items = {roles.item, *encoder.statistics.varying_features, *encoder.statistics.catalogue_features}
        has_changed = False
        for name, feature in encoder.features.all.items():
            if not isinstance(feature, Category) or feature.spec.kind != "category" or name in of_items:
                continue
            table = feature.vocabulary.table
            entries = zip(table["id"].to_pylist(), table["pages"].to_pylist(), strict=True)
            if name in self._id_columns([name]):
                erased = [text for text, _ in entries if self._is_forgotten(text)]
            else:
                erased = [text for text, pages in entries if 0 < pages <= values[name][text]]
            if erased:
                has_changed = True
                feature.vocabulary = feature.vocabulary.without(erased)
                if counts := encoder.counts.get(name):
                    is_kept = ~np.isin(counts.keys, hash_ids(erased))
                    encoder.counts[name] = CountTable(counts.keys[is_kept], counts.counts[is_kept])
        # Object storage keeps a folder's files until its next write, for readers that are half way.
        for _ in range(1 + isinstance(place, ObjectPath)) if has_changed else ():
            save_ranker(ranker, place)

    def _is_named_in(self, record: dict[str, object] | list[object]) -> bool:
        """An event is an object. A page is a list, with its user as a text and its context as an object."""
        if isinstance(record, list):
            texts = [part for part in record if isinstance(part, str)]
            objects = [part for part in record if isinstance(part, dict)]
            return any(map(self._is_forgotten, texts)) or any(map(self._is_named_in, objects))
        return any(self._is_forgotten(record[name]) for name in self._id_columns(list(record)))

    def _is_forgotten(self, user: object) -> bool:
        text = _as_id(user)
        return text is not None and user_digest(text) in self._digests

    def _id_columns(self, names: list[str]) -> list[str]:
        roles = self._config.columns
        return list({*named("user", names), *(name for name in names if name in (roles.user, roles.visitor))})

    def _batches(self, file: Place, only_ids: bool = False) -> Iterator[pa.RecordBatch]:
        with file.open("rb") as opened, pq.ParquetFile(opened) as parquet:
            yield from parquet.iter_batches(columns=self._id_columns(parquet.schema_arrow.names) if only_ids else None)

    def _rows_in(self, batch: pa.RecordBatch) -> np.ndarray:
        found = np.zeros(len(batch), bool)
        for ids in (pl.Series(batch[name]) for name in self._id_columns(batch.schema.names)):
            forgotten = list(filter(self._is_forgotten, ids.unique()))
            if forgotten:
                found |= ids.is_in(forgotten).fill_null(False).to_numpy()
        return found


def _as_id(value: object) -> str | None:
    with suppress(BadValue):
        return to_id(value)
    return None


def _parquet_files(folder: Place) -> Iterator[Place]:
    """Also the small parts that a merged one has replaced, which no reader lists."""
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.name.endswith(".parquet"):
            yield entry
        elif not entry.name.startswith((".", "_")):
            yield from _parquet_files(entry)
