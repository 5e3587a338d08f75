"""Running the stages in order, from a config to a prepared folder."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from slaterank.config import Config
from slaterank.errors import ConfigError, SlaterankError
from slaterank.features.encoder import Encoder
from slaterank.features.kinds import FeatureSet
from slaterank.features.text.terms import FOLDING
from slaterank.io.atomic import check_writable, locked_folder, write_bytes
from slaterank.io.reading import describe, is_stored
from slaterank.io.storage import Place, locate
from slaterank.logs.positions import position_base
from slaterank.model.ranker import Ranker
from slaterank.model.seen import SeenPages
from slaterank.preparation import checks
from slaterank.preparation.count import Counted, CountJob, ShardTask, count_shard
from slaterank.preparation.encode import EncodedShard, EncodeJob, EncodeTask, encode_shard, read_encoder
from slaterank.preparation.merge import Merge, Merged
from slaterank.preparation.prepared import Manifest, Prepared, has_same_network, read_manifest, settings_of
from slaterank.preparation.regroup import Regrouped
from slaterank.preparation.selection import select_pages
from slaterank.preparation.sources import Preparation, SourceReader, Sources
from slaterank.preparation.workspace import MANIFEST, STAGES, Workspace, key_of
from slaterank.workers import Workers

log = logging.getLogger(__name__)

_FEWEST_DAYS = 3  # for rates from earlier days; a shorter log uses folds


def prepare(
    config: Config, sources: Sources, out: Place, workers: Workers, start: Ranker | None = None, folding: int = FOLDING
) -> Prepared | None:
    """`config` is resolved. None if `start` has seen every page, and has this very network."""
    if out.exists() and not _holds_only_stages(out):
        raise ConfigError(f"{out} exists and is not a prepared folder, so it is left alone. Choose another --out.")
    check_writable(out, is_folder=True)
    if workers.are_elsewhere:  # and so have working folders of their own
        out = out.absolute()
        given = vars(sources).values()
        sources = Sources(*(locate(source).absolute() if is_stored(source) else source for source in given))
    with locked_folder(out):
        run = _Stages(config, sources, Workspace(out), workers, start, folding)
        manifest = run.manifest()
        write_bytes(out / MANIFEST, manifest.model_dump_json().encode())
        run.workspace.remove_unused()
    return Prepared(run.workspace, manifest, config, start) if manifest.encoder else None


def _holds_only_stages(folder: Place) -> bool:
    ours = (MANIFEST, *STAGES, "lost+found")
    return folder.is_dir() and all(entry.name in ours or entry.name.startswith(".") for entry in folder.iterdir())


@dataclass
class _Stages(Preparation):
    def __post_init__(self) -> None:
        self._reader = SourceReader(self)

    def manifest(self) -> Manifest:
        config = self.config
        start = self.start
        inputs = self._reader.inputs
        manifest = Manifest(settings=settings_of(config), inputs=inputs, start=self.start_version, origin=self.origin)
        shards = self._reader.pages("train")
        valid_shards = self._reader.pages("valid") if self.sources.valid is not None else []
        shared = checks.shared_pages(self.workspace, shards, valid_shards, describe(self.sources.valid))
        valid_shards = [shard for shard in valid_shards if len(shared[shard.key]) < shard.pages]
        seen = start.training.seen if start and start.training else SeenPages()
        may_skip = start is not None and has_same_network(start.config, config)
        holds_out = not valid_shards and config.train.order != "time"
        selection = select_pages(self.workspace, shards, seen, may_skip, holds_out, self.origin)
        if selection is None:
            return manifest.model_copy(update={"skips_seen": True})
        job = CountJob(
            self.workspace,
            config,
            self._reader.catalogue_key,
            selection,
            self._rates_by_day(shards),
            self._position_base(shards),
            start.encoder.statistics.query_features if start else (),
            self.folding,
        )
        counted = self._count(job, shards)
        manifest.encoder = self._merge(job, counted)
        manifest.skips_seen = selection.skips_seen
        manifest.replays = selection.replays
        manifest.cut = selection.cut
        listed = self._reader.catalogue.keys if self._reader.catalogue else {}
        features = FeatureSet(config).declared
        only_listed = listed.keys() - self._reader.with_values
        manifest.from_catalogue = [name for name, feature in features.items() if feature.column.key in only_listed]
        encoding = EncodeJob(job, manifest.encoder, manifest.from_catalogue)
        left_out = {shard.key: shared[shard.key] for shard in valid_shards}
        manifest.train, manifest.valid = self._encode(encoding, shards, counted, left_out)
        return manifest

    def _rates_by_day(self, shards: list[Regrouped]) -> bool:
        has_dated_start = self.start and self.start.encoder.statistics.last_day is not None
        continued = self.config.train.order == "time" or has_dated_start
        days = {day for shard in shards for day in shard.days}
        return bool(self.config.columns.time and (continued or len(days) >= _FEWEST_DAYS))

    def _position_base(self, shards: list[Regrouped]) -> int | None:
        """The top slot's position, if the log shows it and has pages that start further down."""
        if self.start and self.start.encoder.statistics.position_base is not None:
            return self.start.encoder.statistics.position_base
        has_later_pages = any(shard.later_pages for shard in shards)
        return position_base(np.sum([shard.top_positions for shard in shards], axis=0)) if has_later_pages else None

    def _count(self, job: CountJob, shards: list[Regrouped]) -> list[Counted]:
        of_the_log = (settings_of(self.config), job.catalogue_key, job.by_day, job.position_base)
        common = (*of_the_log, self.start_version, job.selection.skips_seen)
        tasks = [ShardTask(key_of(shard.key, job.selection.cut_for(shard), common), shard.key) for shard in shards]
        return self.workspace.run("counts", count_shard, Counted, job, tasks, self.workers)

    def _merge(self, job: CountJob, counted: list[Counted]) -> Merged:
        merge = Merge(job, counted, self.start.encoder if self.start else None, self.origin)
        audit = merge.audit
        audit.refuse_unshown_rows(self.origin)
        audit.report(self.origin)
        if unclear := audit.counts["later pages" if job.position_base is None else "unclear later pages"]:
            log.warning(
                f"{self.origin}: {unclear:,} pages start below position 1, but the log is not clear about their true"
                " slots, so each is trained on as a first page. Number slots from 1 across a whole result list."
            )
        if job.selection.replays:
            log.info("Pages seen before are trained on again, since the network has changed.")
        key = key_of([shard.key for shard in counted])
        merged = self.workspace.result("encoder", key, Merged)
        return merged or merge.run(key, merge.start or self._last_encoder(), self.workers)

    def _last_encoder(self) -> Encoder | None:
        """That of the folder's last run, whose embedded texts can be used again."""
        with suppress(SlaterankError, OSError):
            manifest = read_manifest(self.workspace.place)
            uses_text_model = any(spec.model for spec in self.config.features.values())
            if uses_text_model and manifest.encoder and manifest.settings == settings_of(self.config):
                return read_encoder(self.workspace, self.config, manifest.encoder)
        return None

    def _encode(
        self, job: EncodeJob, shards: list[Regrouped], counted: list[Counted], left_out: dict[str, list[int]]
    ) -> tuple[list[EncodedShard], list[EncodedShard]]:
        """`left_out` has each validation shard's key, with its pages that are also trained on."""

        def task(shard: Regrouped, counts_key: str | None, is_held_out: bool = False) -> EncodeTask:
            key = key_of(job.merged.key, job.from_catalogue, shard.key, counts_key, is_held_out)
            return EncodeTask(key, shard.key, counts_key, is_held_out)

        train = [task(shard, counts.key) for shard, counts in zip(shards, counted, strict=True) if counts.days]
        valid = [
            EncodeTask(key_of(job.merged.key, job.from_catalogue, key, fingerprints), key, None, left_out=fingerprints)
            for key, fingerprints in left_out.items()
        ]
        valid += [task(shard, None, True) for shard in shards if job.counting.selection.cut_for(shard)]
        results = self.workspace.run("shards", encode_shard, EncodedShard, job, train + valid, self.workers)
        return results[: len(train)], [shard for shard in results[len(train) :] if shard.segments]
