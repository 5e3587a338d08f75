"""Which event files a day is joined with, and a digest of the events in them that can change its log.

Each file is read once, and its summary is kept. So a night's work follows the new rows, and merging files changes no
digest. The digests only tell when to join again, so they may use Polars' own hash.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import polars as pl
from pydantic import BaseModel, ValidationError

from slaterank.clock import day_number
from slaterank.config import Config
from slaterank.config.events import window_days
from slaterank.deployment.layout import Deployment, days_in, files_in
from slaterank.deployment.state import OPEN_DAYS
from slaterank.errors import DataError
from slaterank.io.atomic import write_bytes
from slaterank.io.reading import Fetched, Split, fetched
from slaterank.io.storage import locate, size_and_time
from slaterank.logs.tables.events import EventReader
from slaterank.logs.tables.roles import Naming, Table
from slaterank.logs.tables.statuses import SALE

_DATE = re.compile(r"20\d\d-[01]\d-[0-3]\d")
_DIGESTED = ("page", "item", "user", "visitor", "time", "amount", "quantity", "order_id", "event_id", "status")
_IDS = ("order_id", "event_id")
_LINKS = (("order_id",), ("event_id",), ("item", "user"), ("item", "page"))  # by which a row finds its order


class _Summary(BaseModel):
    size_and_time: tuple[int, int]
    days: dict[int, int] = {}  # the digest of its events, by their own day and by the day on which they arrived
    rows: dict[int, int] = {}  # by their own day
    has_ids: bool = False  # by which an order that comes again is known
    has_refunds: bool = False  # or cancellations, which may come long after their order
    problem: str | None = None


class _Summaries(BaseModel):
    settings: str = ""
    files: dict[str, _Summary] = {}


@dataclass(eq=False)
class _File:
    label: str
    split: Split
    arrival: int | None
    summary: _Summary


@dataclass
class DayEvents:
    sources: dict[str, Fetched]
    digest: str
    rows: dict[str, int]  # per label, of the day itself
    problems: list[str] = field(default_factory=list)  # of files that cannot be read
    undated_problems: list[str] = field(default_factory=list)  # of such files, where nothing tells their day


class EventFiles:
    def __init__(self, deployment: Deployment, config: Config, first_day: str, builds_histories: bool) -> None:
        self._config = config
        self._deployment = deployment
        self.reach = math.ceil(max(window_days(event.window or "0s") for event in config.events.values()))
        self._first = day_number(first_day) - self.reach - OPEN_DAYS * builds_histories
        self._cache = deployment.logs / "_events.json"
        settings = config.model_dump_json(include={"columns": True, "events": True, "data": {"csv"}}) + pl.__version__
        self._known = _Summaries()
        with suppress(FileNotFoundError, ValidationError):
            self._known = _Summaries.model_validate_json(self._cache.read_bytes())
        known = self._known.files if self._known.settings == settings else {}
        self._files = [self._file(label, *listed, known) for label in config.events for listed in self._list(label)]
        by_key = {_key(file.label, file.split): file.summary for file in self._files}
        summaries = _Summaries(settings=settings, files=by_key)
        if summaries != self._known:
            write_bytes(self._cache, summaries.model_dump_json().encode())
        self._late_digests, self._late_files = self._link_orders()

    def of_day(self, name: str, history_labels: set[str]) -> DayEvents:
        """A history that is built for the day needs the earlier events too."""
        day = day_number(name)
        sources = {}
        rows = {}
        digests = [self._late_digests[day]]
        for label, event in self._config.events.items():
            span = range(day - self.reach - OPEN_DAYS * (label in history_labels), day + self.reach + 1)
            files = [file for file in self._files if file.label == label]
            digests.append(sum(digest for file in files for at, digest in file.summary.days.items() if at in span))
            needed = [
                file for file in files if file in self._late_files[day] or any(at in span for at in file.summary.days)
            ]
            rows[label] = sum(file.summary.rows.get(day, 0) for file in files)
            origin = event.source or self._deployment.events / label
            sources[label] = Fetched(str(origin), [file.split for file in needed])
        broken = [(file.arrival, file.summary.problem) for file in self._files if file.summary.problem]
        problems = [problem for arrival, problem in broken if arrival == day]
        undated_problems = [problem for arrival, problem in broken if arrival is None]
        return DayEvents(sources, str(digests), rows, problems, undated_problems)

    def _list(self, label: str) -> Iterator[tuple[Split, int | None]]:
        """Each file, with the day on which it arrived, if its path tells."""
        if source := self._config.events[label].source:
            for split in files_in(locate(source)):
                dates = _DATE.findall("/".join(split.source.parts[-3:]))
                arrival = None
                with suppress(IndexError, ValueError):
                    arrival = day_number(dates[-1])
                if arrival is None or arrival >= self._first:
                    yield split, arrival
            return
        folder = self._deployment.events / label
        for day in (day for day in days_in(folder) if day_number(day) >= self._first):
            yield from ((split, day_number(day)) for split in files_in(folder / day))

    def _file(self, label: str, split: Split, arrival: int | None, known: dict[str, _Summary]) -> _File:
        summary = known.get(_key(label, split))
        state = size_and_time(split.source)
        if summary and summary.size_and_time == state and not summary.problem:
            return _File(label, split, arrival, summary)
        file = _File(label, split, arrival, _Summary(size_and_time=state))
        days = Counter[int]()
        counts = Counter[int]()
        try:
            for rows in self._rows(file):
                file.summary.has_refunds |= (rows["status"] != SALE).any()
                file.summary.has_ids |= any(rows[name].is_not_null().any() for name in _IDS)
                counts.update(dict(rows["day"].drop_nulls().value_counts().rows()))
                other_days = rows.filter(pl.col("day") != arrival).with_columns(day=arrival)
                by_day = pl.concat([rows, other_days], how="vertical_relaxed").group_by("day").agg(pl.sum("digest"))
                days.update(dict(by_day.drop_nulls().rows()))
            file.summary.days = dict(days)
            file.summary.rows = dict(counts)
        except DataError as error:
            file.summary.problem = str(error)
        return file

    def _rows(self, file: _File) -> Iterator[pl.DataFrame]:
        with fetched(Fetched(str(file.split.source), [file.split])) as source:
            table = Table(file.label, source, Naming(self._config))
            for role in ("item", *(["time"] if file.arrival is None else [])) if table.names else ():
                table.require(role)
            for frame in EventReader(table, self._config.events[file.label]):
                day = pl.coalesce(pl.col("time").floor().cast(pl.Int64), pl.lit(file.arrival, pl.Int64))
                digest = (frame.select(_DIGESTED).hash_rows() % 2**32).cast(pl.Int64)
                yield frame.select(*_DIGESTED, day=day, digest=digest)

    def _link_orders(self) -> tuple[dict[int, int], dict[int, set[_File]]]:
        """A day also depends on its orders' later refunds, and on the first rows of orders that come again in it."""
        digests: dict[int, int] = defaultdict(int)
        files_of_day: dict[int, set[_File]] = defaultdict(set)
        label = self._config.labels[-1]
        recent = [file for file in self._files if max(file.summary.days, default=0) >= self._first]
        files = [file for file in recent if file.label == label]
        if not any(file.summary.has_refunds or file.summary.has_ids for file in files):
            return digests, files_of_day

        rows = pl.concat(_links(frame, at) for at, file in enumerate(files) for frame in self._rows(file))
        has_refund = (pl.col("status") != SALE).any().over("link")
        comes_again = pl.col("is_id") & (pl.col("day").n_unique().over("link") > 1)
        rows = rows.filter(has_refund | comes_again)
        orders = rows.filter((pl.col("status") == SALE) | pl.col("is_id")).select("link", sold="day").unique()
        is_later_repeat = pl.col("is_id") & (pl.col("status") == SALE) & (pl.col("day") > pl.col("sold"))
        pairs = orders.join(rows, "link").filter(~is_later_repeat)
        for sold, file, digest in pairs.group_by("sold", "file").agg(pl.sum("digest")).drop_nulls().rows():
            for day in range(sold - self.reach, sold + 1):  # on which its page may have been shown
                digests[day] += digest
                files_of_day[day].add(files[file])
        return digests, files_of_day


def _links(rows: pl.DataFrame, file: int) -> pl.DataFrame:
    """Each row once for each of the `_LINKS` that it has."""
    frames = []
    for seed, names in enumerate(_LINKS):
        linked = rows.drop_nulls(names).select("day", "digest", "status", link=pl.struct(names).hash(seed))
        frames.append(linked.with_columns(is_id=names[0] in _IDS, file=file))
    return pl.concat(frames)


def _key(label: str, split: Split) -> str:
    """It stays the same when the deployment is moved."""
    return "/".join((label, *split.source.parts[-4:]))
