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
from slaterank.errors import BadValue, DataError
from slaterank.features.derived.counts import CountTable
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.category import Category
from slaterank.io.atomic import replacing, write_bytes
from slaterank.io.cells import to_id
from slaterank.io.objects import ObjectPath
from slaterank.io.storage import Place, size_and_time
from slaterank.logs.pages import is_nobody
from slaterank.logs.tables.roles import PAGES, Naming, Table
from slaterank.model.folder import is_model
from slaterank.model.storing import open_ranker, save_ranker

log = logging.getLogger(__name__)

_USER_IN_PAGE = 1  # the place of `ServedPage.user` in a journal's record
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
    eraser = _Eraser(deployment, config, digests, set(known.get("visitors", ())))
    logs = (deployment.served, deployment.events, deployment.requests, deployment.logs)
    files = [file for folder in logs for file in _parquet_files(folder)]
    searched = [file for file in files if clean.get(str(file)) != list(size_and_time(file))]
    if eraser.find_visitors(searched):  # they are noted first, since the rows that tell of them are about to go
        searched = files
        write_bytes(ledger, json.dumps({"visitors": sorted(eraser.visitors)}).encode())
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
    write_bytes(
        ledger, json.dumps({"users": len(digests), "visitors": sorted(eraser.visitors), "files": checked}).encode()
    )
    if rows:
        log.info(f"Erased {rows:,} rows of forgotten users from {len(holding):,} files.")
    return rows


class _Eraser:
    """A row is a forgotten user's if its user column says so, or if it has no user and that user's visitor id."""

    def __init__(self, deployment: Deployment, config: Config, users: set[str], visitors: set[str]) -> None:
        self._deployment = deployment
        self._config = config
        self._users = users
        self.visitors = visitors

    def find_visitors(self, files: list[Place]) -> bool:
        """Whether the users' own rows show any further visitor ids."""
        before = len(self.visitors)
        for file in files:
            with suppress(pa.ArrowException, DataError):  # a damaged file is named by its day's join
                for users, visitors in self._ids_in(file):
                    own = visitors.filter(_are_among(users, self._users)).drop_nulls().unique()
                    self.visitors.update(map(user_digest, own))
        return len(self.visitors) > before

    def holds_any(self, file: Place) -> bool:
        with suppress(pa.ArrowException, DataError):
            return any(self._are_forgotten(*ids).any() for ids in self._ids_in(file))
        return False

    def values_in(self, files: list[Place]) -> ValuePages:
        page = self._config.columns.page
        found: ValuePages = defaultdict(Counter)
        for batch, is_forgotten in (marked for file in files for marked in self._marked_batches(file)):
            rows = pl.DataFrame(batch.filter(is_forgotten))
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
            for batch, is_forgotten in self._marked_batches(file):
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
            if name in (roles.user, roles.visitor):
                digests = self._users if name == roles.user else self.visitors
                erased = [text for text, _ in entries if user_digest(text) in digests]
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
        """An event is an object. A page is a list, with the fields of a `ServedPage`."""
        if isinstance(record, list):
            user = record[_USER_IN_PAGE]
            fields = next((part for part in record if isinstance(part, dict)), {})
        else:
            user = record.get(self._config.columns.user or "user_id")
            fields = record
        ids = (_as_id(user), _as_id(fields.get(self._config.columns.visitor or "")))
        return bool(self._are_forgotten(*(pl.Series([text], dtype=pl.String) for text in ids))[0])

    def _are_forgotten(self, users: pl.Series, visitors: pl.Series) -> np.ndarray:
        return (_are_among(users, self._users) | (users.is_null() & _are_among(visitors, self.visitors))).to_numpy()

    def _id_columns(self, file: Place) -> tuple[str | None, str | None]:
        """The file's user column and its visitor column, as `join` finds them."""
        events = self._deployment.events.parts
        name = file.parts[len(events)] if file.parts[: len(events)] == events else PAGES
        roles = Table(name, file, Naming(self._config)).roles
        return roles.get("user"), roles.get("visitor")

    def _ids_in(self, file: Place) -> Iterator[tuple[pl.Series, pl.Series]]:
        names = self._id_columns(file)
        with file.open("rb") as opened, pq.ParquetFile(opened) as parquet:
            for batch in parquet.iter_batches(columns=list(filter(None, names))):
                yield _ids(batch, names[0]), _ids(batch, names[1])

    def _marked_batches(self, file: Place) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        user, visitor = self._id_columns(file)
        with file.open("rb") as opened, pq.ParquetFile(opened) as parquet:
            for batch in parquet.iter_batches(8_192):
                yield batch, self._are_forgotten(_ids(batch, user), _ids(batch, visitor))


def _ids(batch: pa.RecordBatch, name: str | None) -> pl.Series:
    """As text, with null for nobody."""
    if name is None:
        return pl.Series([None] * len(batch), dtype=pl.String)
    values = pl.Series(batch[name])
    distinct = values.drop_nulls().unique()
    texts = pl.Series(list(map(_as_id, distinct)), dtype=pl.String)
    return values.replace_strict(distinct, texts, default=None, return_dtype=pl.String)


def _are_among(ids: pl.Series, digests: set[str]) -> pl.Series:
    found = [text for text in ids.drop_nulls().unique() if user_digest(text) in digests]
    return ids.is_in(found).fill_null(False)


def _as_id(value: object) -> str | None:
    with suppress(BadValue):
        text = to_id(value)
        return None if is_nobody(text) else text
    return None


def _parquet_files(folder: Place) -> Iterator[Place]:
    """Also the small parts that a merged one has replaced, which no reader lists."""
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.name.endswith(".parquet"):
            yield entry
        elif not entry.name.startswith((".", "_")):
            yield from _parquet_files(entry)
