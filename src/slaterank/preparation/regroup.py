"""Stage 2: whole pages, by day and then by hash. The shards depend on the log's content, and not on its files."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from slaterank.config import Config
from slaterank.io.atomic import replacing
from slaterank.io.columns import Column
from slaterank.io.string_views import batch_of
from slaterank.logs.labels import Targets, page_fingerprints
from slaterank.logs.pages import HASH, ROW, TIME, Pages, shown_order, to_pages
from slaterank.logs.positions import count_top_positions, page_start_positions
from slaterank.logs.roles import position_columns, time_columns
from slaterank.logs.times import usual_days
from slaterank.model.seen import UNKNOWN
from slaterank.preparation.parse import Parsed
from slaterank.preparation.runs import DAY, Batches, HashRange, RunIndex, hash_ranges, read_batches
from slaterank.preparation.workspace import Workspace, key_of
from slaterank.workers import Workers

FINGERPRINT = "@fingerprint"
_POSITIVES = ("@first positives", "@last positives")
MOST_SHARD_ROWS = 131_072
_FEWEST_SHARD_ROWS = 8_192
_SHARD_BYTES = 48 << 20
_TYPICAL_BYTES = {"id": 16, "tags": 96, "history": 320, "text": 96}  # of a cell; other cells have 8
_SMALL_DAYS_SHARE = 4  # small days are packed together until they fill one such part of a shard
_PAGES_PER_SEARCH = 250_000


class Regrouped(BaseModel):
    key: str
    rows: int = 0
    pages: int = 0
    days: list[int] = []
    long_pages: int = 0  # whose rows lie a day or more apart
    top_positions: list[int] = [0, 0]  # `count_top_positions`
    misdated_pages: int = 0
    later_pages: int = 0  # that clearly continue a list


@dataclass
class RegroupJob:
    workspace: Workspace
    config: Config
    origin: str


@dataclass
class RegroupTask:
    days: list[int]
    hashes: HashRange
    batches: Batches = field(default_factory=list)
    moved: dict[int, int] = field(default_factory=dict)  # the first day of each page that spans days, by its hash
    usual_days: tuple[int, int] | None = None  # given where the task has days beyond them
    key: str = ""


def plan_shards(job: RegroupJob, parts: list[Parsed], columns: list[Column], workers: Workers) -> list[RegroupTask]:
    rows_of_day: Counter[int] = Counter()
    for part in parts:
        for day, _, _, rows in part.batches:
            rows_of_day[day] += rows
    strays = _stray_rows(job.workspace, parts, workers) if len(rows_of_day) > 1 else []
    for _, day, first_day, rows in strays:
        rows_of_day.update({day: -rows, first_day: rows})
    shard_rows = _shard_rows(columns)
    runs = RunIndex(job.workspace, ((part.key, part.batches) for part in parts))
    tasks = _cut(+rows_of_day, shard_rows)
    for day, shards in Counter(day for task in tasks for day in task.days).items():
        runs.narrow(day, shards, shard_rows, workers)
    _assign_batches(tasks, runs, strays)
    first, last = usual_days(+rows_of_day) if tasks else (0, 0)
    for task in tasks:
        task.usual_days = (first, last) if task.days[0] < first or task.days[-1] > last else None
        moved = sorted(task.moved.items())
        config = job.config
        settings = (config.columns, config.labels, config.gains, config.model.funnel, config.data.skip_unshown)
        task.key = key_of(task.days, task.hashes, task.batches, moved, task.usual_days, settings)
    return tasks


def regroup(job: RegroupJob, task: RegroupTask) -> Regrouped:
    frame = _read_rows(job.workspace, task)
    config = job.config
    if len(frame) and config.data.skip_unshown:
        frame = frame.drop_nulls([column.key for column in position_columns(config)])
    if not len(frame):
        return job.workspace.finish("pages", task.key, Regrouped(key=task.key))
    pages = to_pages(frame, config, job.origin, [DAY, HASH], shown_order(config))
    earliest = latest = np.full(len(pages), np.nan)
    for column in time_columns(config):
        times = pages.frame[column.key].to_numpy()
        earliest, latest = np.minimum.reduceat(times, pages.starts), np.maximum.reduceat(times, pages.starts)
    page_times = earliest
    if task.usual_days:  # a page with a wrong clock counts for the nearest usual day
        first, last = task.usual_days
        page_times = earliest.clip(first, np.nextafter(last + 1, last))
        pages = Pages(pages.frame.with_columns(pl.col(DAY).clip(first, last)))
    index = pl.DataFrame({HASH: pages.per_page(HASH), FINGERPRINT: page_fingerprints(pages, config), TIME: page_times})
    of_pages = [pl.Series(name, pages.spread(index[name].to_numpy())) for name in (FINGERPRINT, TIME)]
    frame = pages.frame.drop(ROW).with_columns(of_pages)
    _write(job.workspace, task.key, "arrow", frame.with_row_index(ROW))
    targets = Targets(config)
    positives = np.add.reduceat(targets.positives(pages)[:, [0, targets.last]], pages.starts, dtype=np.int16)
    _write(job.workspace, task.key, "index.arrow", index.hstack(pl.DataFrame(positives, _POSITIVES, orient="row")))
    _, is_later, is_clear = page_start_positions(pages, config)
    result = Regrouped(
        key=task.key,
        rows=len(frame),
        pages=len(pages),
        days=np.unique(pages.per_page(DAY)).tolist(),
        long_pages=int((latest - earliest >= 1).sum()),
        top_positions=count_top_positions(pages, config).tolist(),
        misdated_pages=int((page_times != earliest).sum()) if task.usual_days else 0,
        later_pages=int((is_later & is_clear).sum()),
    )
    return job.workspace.finish("pages", task.key, result)


def read_pages(workspace: Workspace, key: str) -> Pages:
    return Pages(_read(workspace, key, "arrow"))


def read_index(workspace: Workspace, key: str) -> pl.DataFrame:
    """Each page's hash, fingerprint and time."""
    return _read(workspace, key, "index.arrow")


def page_positives(index: pl.DataFrame) -> np.ndarray:
    """[pages, 2]: of the first and the last label. A folder that was prepared without them knows none."""
    return index[list(_POSITIVES)].to_numpy() if _POSITIVES[0] in index else np.full((len(index), 2), UNKNOWN)


def _read(workspace: Workspace, key: str, ending: str) -> pl.DataFrame:
    data = workspace.file("pages", key, ending).read_bytes()
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pl.DataFrame(pa.ipc.open_file(data, options=options).read_all())


def _write(workspace: Workspace, key: str, ending: str, frame: pl.DataFrame) -> None:
    batch = batch_of(frame)
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    file = workspace.file("pages", key, ending)
    with replacing(file) as path, pa.ipc.new_file(str(path), batch.schema, options=options) as writer:
        writer.write_batch(batch)


def _shard_rows(columns: list[Column]) -> int:
    sizes = (4 * (c.size or 64) if c.type == "vector" else _TYPICAL_BYTES.get(c.type, 8) for c in columns)
    return min(MOST_SHARD_ROWS, max(_FEWEST_SHARD_ROWS, _SHARD_BYTES // sum(sizes)))


def _cut(rows_of_day: Counter[int], shard_rows: int) -> list[RegroupTask]:
    """A large day is cut into ranges of hashes, and small ones are packed from the first day on."""
    tasks: list[RegroupTask] = []
    packed_rows = shard_rows
    for day, rows in sorted(rows_of_day.items()):
        if packed_rows < shard_rows // _SMALL_DAYS_SHARE and packed_rows + rows <= shard_rows:
            tasks[-1].days.append(day)
            packed_rows += rows
            continue
        pieces = -(-rows // shard_rows)
        tasks += [RegroupTask([day], bounds) for bounds in hash_ranges(pieces)]
        packed_rows = rows
    return tasks


Stray = tuple[int, int, int, int]  # a page's hash, a later day, the page's first day, and its rows on the later one


def _stray_rows(workspace: Workspace, parts: list[Parsed], workers: Workers) -> list[Stray]:
    """Rows that fall on a later day than their page's first. Only the splits' small indexes are read."""
    keys = [part.key for part in parts if part.pages]
    ranges = hash_ranges(-(-sum(part.pages for part in parts) // _PAGES_PER_SEARCH))
    return [stray for found in workers.map(_find_strays, (workspace, keys), ranges) for stray in found]


def _find_strays(shared: tuple[Workspace, list[str]], hashes: HashRange) -> list[Stray]:
    workspace, keys = shared
    indexes = []
    for key in keys:
        with workspace.file("parsed", key, "parquet").open("rb") as file:
            parquet = pq.ParquetFile(file)
            ends = [parquet.metadata.row_group(g).column(0).statistics for g in range(parquet.num_row_groups)]
            groups = [g for g, end in enumerate(ends) if end.max >= hashes[0] and end.min < hashes[1]]
            index = pl.DataFrame(parquet.read_row_groups(groups, use_threads=False))
        indexes.append(index.filter(pl.col(HASH).is_between(*hashes, closed="left")))
    index = pl.concat(indexes).with_columns(first=pl.col(DAY).min().over(HASH))
    return index.filter(pl.col(DAY) > pl.col("first")).select(HASH, DAY, "first", "rows").rows()


def _assign_batches(tasks: list[RegroupTask], runs: RunIndex, strays: list[Stray]) -> None:
    tasks_of_day = defaultdict(list)
    for at, task in enumerate(tasks):
        for day in task.days:
            tasks_of_day[day].append(at)
    days_read = [set(task.days) for task in tasks]
    for page, day, first_day, _ in strays:
        for at in (*tasks_of_day[day], *tasks_of_day[first_day]):
            if tasks[at].hashes[0] <= page < tasks[at].hashes[1]:
                tasks[at].moved[page] = first_day
                days_read[at].add(day)
    for task, days in zip(tasks, days_read, strict=True):
        task.batches = runs.overlapping(sorted(days), task.hashes)


def _read_rows(workspace: Workspace, task: RegroupTask) -> pl.DataFrame:
    frame = read_batches(workspace, task.batches, task.hashes)
    if not task.moved:
        return frame
    day = pl.col(HASH).replace_strict(task.moved, default=pl.col(DAY), return_dtype=pl.Int32)
    return frame.with_columns(day.alias(DAY)).filter(pl.col(DAY).is_in(task.days))
