"""A prepared folder as training reads it: its manifest, and the check that it fits a config and its files."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from pydantic import BaseModel

from slaterank.config import Config
from slaterank.errors import ConfigError, DataError
from slaterank.features.encoder import DataIssues, Encoder
from slaterank.features.layout import Examples
from slaterank.io.storage import Place
from slaterank.logs.pages import TIME, Pages
from slaterank.model.migrations import upgrade_prepared_settings
from slaterank.model.ranker import Ranker
from slaterank.model.seen import REMEMBERED_PAGES, SeenPages
from slaterank.preparation.count import page_index
from slaterank.preparation.encode import EncodedShard, read_encoder
from slaterank.preparation.merge import Merged
from slaterank.preparation.parse import InputFile, input_files
from slaterank.preparation.regroup import FINGERPRINT, page_positives, read_index, read_pages
from slaterank.preparation.selection import Selection
from slaterank.preparation.shards import Chunk, RecordFormat, ShardReader
from slaterank.preparation.workspace import FORMAT, MANIFEST, Workspace

log = logging.getLogger(__name__)


class Manifest(BaseModel):
    format: int = FORMAT
    settings: dict[str, Any] = {}  # the config keys that the shards depend on
    inputs: dict[str, list[InputFile]] = {}
    start: str | None = None  # the version of the model that training continues from
    origin: str = ""
    encoder: Merged | None = None  # None if that model has seen all of the log
    skips_seen: bool = False
    replays: bool = False
    cut: tuple[float, int] | None = None
    from_catalogue: list[str] = []
    train: list[EncodedShard] = []
    valid: list[EncodedShard] = []


def settings_of(config: Config) -> dict[str, Any]:
    unset_roles = [role for role in ("revenue", "surface") if getattr(config.columns, role) is None]
    return {
        "columns": config.columns.model_dump(exclude={"product", "visitor", *unset_roles}),
        "data.skip_unshown": config.data.skip_unshown or None,  # unset keys are absent, as in format 2
        "labels": config.labels,
        "gains": config.model_dump(mode="json")["gains"],
        "groups": [
            [group, name, spec.model_dump(exclude=None if spec.prompt is not None else {"prompt"})]
            for group, members in config.groups.items()
            for name, spec in members.items()
        ],
        "data.csv": config.data.csv.model_dump(),
        "model.derived": sorted(config.model.derived),
        "model.funnel": config.model.funnel,
        "train.order": config.train.order,
    }


def has_same_network(old: Config, new: Config) -> bool:
    return old.groups == new.groups and has_same_model(old, new)


def has_same_model(old: Config, new: Config) -> bool:
    """But perhaps for its features, which can come and go without disturbing the other weights."""

    def described(config: Config) -> object:
        return config.labels, config.gains, config.model.model_dump(exclude={"position_bias"})

    return described(old) == described(new)


def read_manifest(place: Place) -> Manifest:
    try:
        raw = json.loads((place / MANIFEST).read_bytes())
        manifest = Manifest.model_validate(raw) if raw["format"] <= FORMAT else None
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(
            f"{place} is not a finished prepared folder: it has no {MANIFEST}. Run `slaterank prepare`."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{place} is damaged: {MANIFEST} cannot be read. Run `slaterank prepare` again.") from None
    if manifest is None:
        raise ConfigError(
            f"{place} has format version {raw['format']}, of a newer slaterank. Upgrade, or prepare again."
        )
    return manifest


def open_prepared(place: Place, config: Config, start: Ranker | None = None) -> "Prepared | None":
    """None if `start` has seen all of the log."""
    manifest = read_manifest(place)
    if cause := _misfit(manifest, config, start):
        raise ConfigError(f"{place} does not fit: {cause}. Run `slaterank prepare` again; it redoes only what changed.")
    try:
        return Prepared(Workspace(place), manifest, config, start) if manifest.encoder else None
    except FileNotFoundError as error:
        raise DataError(f"{place} is damaged: {error}. Remove it, and prepare again.") from None


def _misfit(manifest: Manifest, config: Config, start: Ranker | None) -> str | None:
    settings = upgrade_prepared_settings(manifest.format, manifest.settings, config)
    for key, value in settings_of(config).items():
        if settings.get(key) != value:
            return (
                f"the config's `{key}` is not the one that it was prepared"
                f" with{_first_difference(settings.get(key), value)}"
            )
    if manifest.start != (start and start.version):
        return "it was prepared " + (f"--from the model {manifest.start}" if manifest.start else "without --from")
    has_seen_pages = manifest.skips_seen or manifest.replays
    if start and has_seen_pages and manifest.replays == has_same_network(start.config, config):
        return "the config's `model` section has changed, which decides whether seen pages are trained on again"
    for role in ("train", "valid", "items"):
        if cause := _changed_files(role, getattr(config.data, role), manifest.inputs.get(role, [])):
            return cause
    return None


def _first_difference(old: Any, new: Any) -> str:
    """For the groups, which are lists of a group, a feature and its options."""
    if isinstance(old, dict) and isinstance(new, dict):
        return next((f", at '{key}'" for key in {**old, **new} if old.get(key) != new.get(key)), "")
    both = [*old, *new] if isinstance(old, list) and isinstance(new, list) else []
    return next((f", at '{entry[1]}'" for entry in both if isinstance(entry, list) and both.count(entry) == 1), "")


def _changed_files(role: str, source: Any, prepared: list[InputFile]) -> str | None:
    if source is None:
        return f"it was prepared with data.{role}, which the config lacks" if prepared and role != "train" else None
    try:
        files = input_files(source)
    except DataError:
        log.warning(f"data.{role} ({source}) is not here, so the prepared folder cannot be checked against it.")
        return None
    if odd := [file for file in files if file not in prepared]:
        verb = "has changed" if odd[0].name in (file.name for file in prepared) else "is new"
        return f"the file {odd[0].name} of data.{role} {verb}"
    return next((f"the file {file.name} of data.{role} is gone" for file in prepared if file not in files), None)


class Prepared:
    def __init__(self, workspace: Workspace, manifest: Manifest, config: Config, start: Ranker | None) -> None:
        assert manifest.encoder
        self.workspace = workspace
        self.manifest = manifest
        self.decay = manifest.encoder.decay
        self._stored = read_encoder(workspace, config, manifest.encoder)
        self.encoder = self._stored.changed(config)
        seen = start.training.seen if start and start.training else SeenPages()
        self._selection = Selection(seen, manifest.skips_seen, manifest.replays, manifest.cut)
        segments = [segment for shard in manifest.train for segment in shard.segments]
        self.rows = sum(s.rows for s in segments)
        self.pages = sum(s.pages for s in segments)
        self.days = sorted({segment.day for segment in segments})

    def with_encoder(self, encoder: Encoder) -> "Prepared":
        """The same shards for a variant, whose inputs are these or some of them."""
        variant = copy(self)
        variant.encoder = encoder
        vars(variant).pop("reader", None)
        return variant

    @cached_property
    def reader(self) -> ShardReader:
        from_catalogue = self.manifest.from_catalogue
        return ShardReader(RecordFormat(self._stored, from_catalogue), self.encoder, from_catalogue)

    @property
    def digest(self) -> list[int]:
        return [shard.digest for shard in (*self.manifest.train, *self.manifest.valid)]

    def train_chunks(self, day: int | None = None) -> list[Chunk]:
        return self._chunks(self.manifest.train, day)

    def valid_chunks(self) -> list[Chunk]:
        return self._chunks(self.manifest.valid, None)

    def moments(self) -> dict[tuple[str, str], np.ndarray]:
        """Per derived field, [3, size]: the rows, and each input's sum and sum of squares."""
        layout = self._stored.layout
        sums = sum(np.array(shard.moments) for shard in self.manifest.train if shard.segments)
        moments = np.pad(np.vstack([np.full(np.shape(sums)[1], self.rows), sums]), ((0, 0), (layout.first_derived, 0)))
        return {(field.group, field.name): moments[:, field.columns] for field in layout.fields if field.is_derived}

    def issues(self) -> DataIssues:
        by_shard = [Counter({(what, name): rows for what, name, rows in shard.issues}) for shard in self.manifest.train]
        return sum(by_shard, Counter())

    def validation_pages(self) -> Iterator[Pages]:
        for shard in (shard for shard in self.manifest.valid if shard.segments):
            pages = read_pages(self.workspace, shard.pages_key)
            pages = pages.select(~np.isin(pages.per_page(FINGERPRINT), shard.left_out))
            if self.manifest.cut:
                pages = pages.select(self._selection.is_held_out(page_index(pages)))
            yield from pages.chunks()

    def latest_shards(self, share: Callable[[Sequence[Any]], Sequence[Any]]) -> Iterator[tuple[Pages, Examples]]:
        """Training pages as they were logged, beside their encoded rows. A process takes its `share` of the shards."""
        for shard in share([shard for shard in reversed(self.manifest.train) if shard.segments]):
            pages = read_pages(self.workspace, shard.pages_key)
            pages = pages.select(self._selection.is_trained_on(page_index(pages)))
            yield pages, self.reader.examples(self._chunks([shard], None))

    def seen_after_training(self) -> SeenPages:
        """Only as many of the latest shards are read as the model can remember."""
        seen = self._selection.seen
        new = []
        for shard in reversed([shard for shard in self.manifest.train if shard.segments]):
            index = read_index(self.workspace, shard.pages_key)
            new.append(index.filter(self._selection.is_trained_on(index) & ~self._selection.is_seen(index)))
            if sum(map(len, new)) > REMEMBERED_PAGES:
                break
        index = pl.concat(reversed(new))
        return seen.plus(index[FINGERPRINT].to_numpy(), index[TIME].to_numpy(), page_positives(index))

    def _chunks(self, shards: list[EncodedShard], day: int | None) -> list[Chunk]:
        chunks = []
        for shard in shards:
            file = self.workspace.file("shards", shard.key, "arrow")
            for chosen in (segment for segment in shard.segments if day in (None, segment.day)):
                shares = chosen.pages / chosen.chunks, chosen.rows / chosen.chunks, chosen.weight / chosen.chunks
                chunks += [Chunk(file, chosen.first_chunk + at, *shares) for at in range(chosen.chunks)]
        return chunks
