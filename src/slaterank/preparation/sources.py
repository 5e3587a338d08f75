"""What a preparation reads: the catalogue, stored once, and each log, parsed and regrouped into shards of pages."""

from dataclasses import dataclass, replace

from pydantic import BaseModel

from slaterank.config import Config
from slaterank.errors import ConfigError, DataError
from slaterank.features.catalogue import Catalogue
from slaterank.features.columns import feature_columns, open_catalogue, optional_where_listed, value_views
from slaterank.features.kinds import FeatureSet
from slaterank.io.atomic import write_bytes
from slaterank.io.columns import Column, merge_columns
from slaterank.io.reading import Source, describe, is_stored
from slaterank.io.typed import check_source
from slaterank.logs import roles
from slaterank.model.ranker import Ranker
from slaterank.preparation import checks
from slaterank.preparation.parse import Parsed, ParseJob, input_files, parse_split, parse_tasks
from slaterank.preparation.prepared import settings_of
from slaterank.preparation.regroup import Regrouped, RegroupJob, plan_shards, regroup
from slaterank.preparation.workspace import Workspace, key_of
from slaterank.workers import Workers


@dataclass
class Sources:
    train: Source
    valid: Source
    items: Source

    @classmethod
    def of(cls, config: Config, train: Source = None, valid: Source = None, items: Source = None) -> "Sources":
        pairs = zip((train, valid, items), (config.data.train, config.data.valid, config.data.items), strict=True)
        sources = cls(*(declared if given is None else given for given, declared in pairs))
        if sources.train is None:
            raise ConfigError("There is nothing to train on. Set data.train in the config.")
        return sources


class _StoredCatalogue(BaseModel):
    vector_widths: dict[str, int]


@dataclass
class Preparation:
    """What one run of `prepare` works from."""

    config: Config
    sources: Sources
    workspace: Workspace
    workers: Workers
    start: Ranker | None
    folding: int  # the version by which texts are split

    @property
    def origin(self) -> str:
        return describe(self.sources.train)

    @property
    def start_version(self) -> str | None:
        return self.start.version if self.start else None


class SourceReader:
    def __init__(self, run: Preparation) -> None:
        self._run = run
        start = run.start
        old_columns = feature_columns(start.encoder.features) if start else []
        self._widths = {column.key: column.size for column in old_columns if column.type == "vector" and column.size}
        self.inputs = {role: input_files(source) for role, source in vars(run.sources).items() if source is not None}
        self.with_values: set[str] = set()  # the keys of the columns in which some log has a value
        self.catalogue_key, self.catalogue = self._store_catalogue()

    def _store_catalogue(self) -> tuple[str | None, Catalogue | None]:
        config = self._run.config
        old = self._run.start.encoder if self._run.start else None
        inherited = old.catalogue if old and old.config.columns.item == config.columns.item else None
        if self._run.sources.items is None and inherited is None:
            return None, None
        key = key_of("catalogue", self.inputs.get("items"), self._run.start_version, settings_of(config))
        file = self._run.workspace.file("parsed", key, "parquet")
        if (stored := self._run.workspace.result("parsed", key, _StoredCatalogue)) is None:
            catalogue = inherited
            if (items := self._run.sources.items) is not None:
                catalogue = open_catalogue(items, config, FeatureSet(config, self._run.folding), sizes=self._widths)
            assert catalogue
            write_bytes(file, bytes(catalogue.to_bytes()))
            stored = _StoredCatalogue(vector_widths=catalogue.vector_widths())
            self._run.workspace.finish("parsed", key, stored)
        self._widths |= stored.vector_widths
        return key, Catalogue(file.read_bytes())

    def _columns(self) -> list[Column]:
        config = self._run.config
        columns = feature_columns(FeatureSet(config, self._run.folding))
        for name, view in value_views(config).items():  # a log of the past may well lack today's boosts and amounts
            columns.append(replace(view.parser.column, optional=name != config.columns.price))
        columns = optional_where_listed(columns, self.catalogue)
        columns = [replace(column, size=self._widths.get(column.key, column.size)) for column in columns]
        keys = [roles.page_column(config), roles.item_column(config), *roles.position_columns(config)]
        return merge_columns([*keys, *roles.time_columns(config), *columns, *roles.outcome_columns(config)])

    def pages(self, role: str) -> list[Regrouped]:
        """Parse and regroup one of the logs."""
        source = getattr(self._run.sources, role)
        columns = self._columns()
        config = self._run.config
        if role == "valid" and config.columns.time:  # validation pages need no time
            config = config.model_copy(update={"columns": config.columns.model_copy(update={"time": None})})
            columns = [column for column in columns if column.type != "time"]
        features = config.features.keys() - {config.columns.item}  # one file may lack them, but not all
        lenient = [replace(c, optional=c.optional or (c.name in features and not c.filled)) for c in columns]
        job = ParseJob(self._run.workspace, config, source, lenient)
        workers = self._run.workers if is_stored(source) else Workers()
        parts = self._run.workspace.run("parsed", parse_split, Parsed, job, parse_tasks(job, role), workers)
        self._check_parts(parts, columns, role)
        regrouping = RegroupJob(self._run.workspace, config, describe(source))
        tasks = plan_shards(regrouping, parts, self._columns(), self._run.workers)
        shards = self._run.workspace.run("pages", regroup, Regrouped, regrouping, tasks, self._run.workers)
        checks.check_page_times(shards, config, describe(source))
        return [shard for shard in shards if shard.pages]

    def _check_parts(self, parts: list[Parsed], columns: list[Column], role: str) -> None:
        names = list({name: None for part in parts for name in part.names})
        check_source(describe(getattr(self._run.sources, role)), columns, names)
        for part in parts:
            self.with_values |= set(part.with_values)
            for key, width in part.vector_widths.items():
                if self._widths.setdefault(key, width) != width:
                    raise DataError(
                        f"{part.origin}, column '{key.partition(':')[2]}': has length {width}, but this vector has"
                        f" length {self._widths[key]}. Use one embedding throughout."
                    )
        checks.report_absent_features(parts, columns)
        if role == "train":
            checks.warn_of_absent_columns(self._run.config, names, self.catalogue, self._run.origin)
            checks.refuse_unnamed_shuffling(self._run.config, self._run.sources.train, names)
            checks.refuse_several_currencies(self._run.config, self._run.sources.train, names)
            listed = [key.partition(":")[2] for key in self.catalogue.keys] if self.catalogue else []
            checks.refuse_several_currencies(self._run.config, self._run.sources.items, listed)
