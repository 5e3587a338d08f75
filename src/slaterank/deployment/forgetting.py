"""Erasing forgotten users from a deployment's logs and models. It knows them only by a digest of their id."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import BaseModel, ValidationError

from slaterank.config import Config, Csv
from slaterank.deployment.layout import TRAINED, Deployment, entries_of, files_in
from slaterank.deployment.state import State
from slaterank.deployment.tidy import last_settled_day
from slaterank.errors import BadValue, DataError, ModelError
from slaterank.features.derived.counts import CountTable
from slaterank.features.hashing import hash_ids
from slaterank.features.kinds.category import Category
from slaterank.io.atomic import write_bytes
from slaterank.io.cast import id_column, raw_column
from slaterank.io.cells import to_id
from slaterank.io.columns import Column
from slaterank.io.discovery import SERVER_PART, format_of
from slaterank.io.formats.raw import fold
from slaterank.io.objects import ObjectPath
from slaterank.io.reading import column_names
from slaterank.io.rewriting import rewrite
from slaterank.io.segments import JOURNALS, UNSHIPPED, line_of, records_in
from slaterank.io.storage import Place, size_and_time
from slaterank.io.typed import TypedReader
from slaterank.logs.pages import is_nobody, key_column
from slaterank.logs.tables.roles import PAGES, Naming, Table
from slaterank.model.folder import is_model
from slaterank.model.storing import open_ranker, save_ranker

log = logging.getLogger(__name__)

_USER_IN_PAGE = 1  # the place of `ServedPage.user` in a journal's record
ValuePages = dict[str, Counter[str]]  # per column and value: the forgotten users' pages that had it


def user_digest(user: str) -> str:
    return hashlib.sha256(f"slaterank user {user}".encode()).hexdigest()[:32]


class _Ledger(BaseModel):
    digests: set[str] = set()  # of the users who have been erased
    visitors: set[str] = set()  # and of their visitor ids
    files: dict[str, tuple[int, int]] = {}  # that are clean, with their size and time


def erase_forgotten(deployment: Deployment, config: Config, state: State) -> int:
    """Gives the rows that were erased. A file is searched once, and again only when another user is forgotten."""
    ledger_file = deployment.forgotten / "_erased.json"
    ledger = _Ledger()
    with suppress(FileNotFoundError, ValidationError):
        ledger = _Ledger.model_validate_json(ledger_file.read_bytes())
    users = ledger.digests | _forgotten_users(deployment)
    if not users:
        return 0
    has_news = users != ledger.digests
    eraser = _Eraser(deployment, config, users, set(ledger.visitors))
    logs = (deployment.served, deployment.events, deployment.requests, deployment.logs)
    files = [file for folder in logs for file in _data_files(folder)]
    searched = [file for file in files if has_news or ledger.files.get(str(file)) != size_and_time(file)]
    if eraser.find_visitors(searched):  # they are noted first, since the rows that tell of them are about to go
        searched = files
        write_bytes(ledger_file, _Ledger(digests=ledger.digests, visitors=eraser.visitors).model_dump_json().encode())
    holding = [file for file in searched if eraser.holds_any(file)]
    if has_news or holding:  # the models go first, since only the logs tell what else was these users' alone
        values = eraser.values_in([file for file in holding if str(file).startswith(f"{deployment.served}/")])
        for name in (name for name, version in state.versions.items() if version.is_kept):
            for place in filter(is_model, (deployment.models / name, deployment.models / name / TRAINED)):
                with suppress(ModelError):  # a damaged form is never read again
                    state.rewrites += eraser.erase_from_model(place, values)
    rows = sum(map(eraser.erase_from_file, holding))
    for folder in logs:
        for segment in folder.glob(f"{JOURNALS}/*{UNSHIPPED}") if isinstance(folder, Path) else ():
            eraser.erase_from_segment(segment)
    checked = {str(file): size_and_time(file) for file in files}
    write_bytes(ledger_file, _Ledger(digests=users, visitors=eraser.visitors, files=checked).model_dump_json().encode())
    if rows:
        log.info(f"Erased {rows:,} rows of forgotten users from {len(holding):,} files.")
    return rows


def _forgotten_users(deployment: Deployment) -> set[str]:
    digests: set[str] = set()
    column = id_column("digest")
    for split in files_in(deployment.forgotten):
        try:
            for typed in TypedReader(split.source, [column], Csv()):
                digests.update(typed[column.key])
        except DataError as error:
            if split.source.exists():  # and else a server has just merged it into another
                log.warning(f"{error} Send DELETE /users again for that day's users, and remove the file.")
    return digests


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
            with suppress(DataError):  # a damaged file is named by its day's join
                for users, visitors in self._ids_in(file):
                    own = visitors.filter(_are_among(users, self._users)).drop_nulls().unique()
                    self.visitors.update(map(user_digest, own))
        return len(self.visitors) > before

    def holds_any(self, file: Place) -> bool:
        with suppress(DataError):
            return any(self._are_forgotten(*ids).any() for ids in self._ids_in(file))
        return False

    def values_in(self, files: list[Place]) -> ValuePages:
        page = self._config.columns.page
        found: ValuePages = defaultdict(Counter)
        for file in files:
            with suppress(DataError):
                for rows, is_forgotten in self._marked_rows(file):
                    own = rows.filter(is_forgotten)
                    for name, feature in self._config.features.items():
                        if feature.kind == "category" and name in own and page in own and name != page:
                            found[name].update(filter(None, map(_as_id, own[[page, name]].unique()[name])))
        return found

    def erase_from_file(self, file: Place) -> int:
        """It is written again in its own format. One that cannot be read whole is left as it is."""
        erased = 0

        def kept() -> Iterator[pl.DataFrame]:
            nonlocal erased
            for rows, is_forgotten in self._marked_rows(file):
                erased += int(is_forgotten.sum())
                yield rows.filter(~is_forgotten)

        try:
            rewrite(file, kept())
        except DataError as error:
            log.warning(f"A forgotten user's rows cannot be erased: {error} Repair or delete that file.")
            return 0
        return erased

    def erase_from_segment(self, segment: Path) -> None:
        records = records_in(segment.read_bytes().splitlines())
        write_bytes(segment, line_of([record for record in records if not self._is_named_in(record)]))

    def erase_from_model(self, place: Place, values: ValuePages) -> bool:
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
        return has_changed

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

    def _key_columns(self, file: Place) -> tuple[Column, Column, Column]:
        """The file's user, visitor and item columns, as `join` finds and reads them. The last marks the header."""
        events = self._deployment.events.parts
        name = file.parts[len(events)] if file.parts[: len(events)] == events else PAGES
        table = Table(name, file, Naming(self._config))
        user = key_column(table.roles.get("user", "@no user"), optional=True)
        visitor = key_column(table.roles.get("visitor", "@no visitor"), optional=True)
        return user, visitor, raw_column(table.roles.get("item") or table.require("user"))

    def _ids_in(self, file: Place) -> Iterator[tuple[pl.Series, pl.Series]]:
        user, visitor, item = self._key_columns(file)
        for typed in TypedReader(file, [user, visitor, item], self._config.data.csv):
            yield typed[user.key], typed[visitor.key]

    def _marked_rows(self, file: Place) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        user, visitor, item = self._key_columns(file)
        names = column_names(file, lambda header: fold(item.name) in header, every_row=True)
        cells = [raw_column(name, optional=name != item.name) for name in names]
        for typed in TypedReader(file, [user, visitor, *cells], self._config.data.csv):
            rows = pl.DataFrame({column.name: typed[column.key] for column in cells})
            yield rows, self._are_forgotten(typed[user.key], typed[visitor.key])


def _are_among(ids: pl.Series, digests: set[str]) -> pl.Series:
    found = [text for text in ids.drop_nulls().unique() if user_digest(text) in digests]
    return ids.is_in(found).fill_null(False)


def _as_id(value: object) -> str | None:
    with suppress(BadValue):
        text = to_id(value)
        return None if is_nobody(text) else text
    return None


def _data_files(folder: Place) -> Iterator[Place]:
    """Also the small parts that a merged one has replaced, which no reader lists.

    A server merges its parts until their day has settled, so those are left for the night after that.
    """
    for entry in entries_of(folder):
        if SERVER_PART.fullmatch(entry.name):
            yield from [entry] if folder.name <= last_settled_day() else []
        elif entry.is_dir():
            yield from [] if entry.name.startswith("_") else _data_files(entry)
        elif not entry.name.startswith("_") and format_of(entry):
            yield entry
