"""Stage 3: the statistics of one shard's training pages, in a form that can be merged."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl
from pydantic import BaseModel

from slaterank.config import Config
from slaterank.features.block import block_of_frame
from slaterank.features.catalogue import Catalogue, CodedRows
from slaterank.features.derived.counts import CountTable, CountTables, tables_of_arrays, tables_to_arrays
from slaterank.features.derived.rates import rate_keys
from slaterank.features.derived.text_matches import document_frequencies, frequency_table_name, terms_view
from slaterank.features.hashing import combine
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import FeatureKind, RowContext
from slaterank.features.text.terms import FOLDING
from slaterank.io.arrays import Arrays, arrays_of, arrays_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.logs.audit import Audit
from slaterank.logs.labels import Targets, row_weights, weighted_outcomes
from slaterank.logs.pages import HASH, Pages, page_of_rows
from slaterank.logs.positions import ShuffleCounts, add_padded, answer_lengths, first_slots, shuffled_rows, surfaces_of
from slaterank.preparation.regroup import read_pages
from slaterank.preparation.runs import DAY
from slaterank.preparation.selection import Selection
from slaterank.preparation.sequences import Sequences, sequences_of, write_sequences
from slaterank.preparation.workspace import Workspace

Counts = TypeVar("Counts", CountTable, ShuffleCounts)
Name = TypeVar("Name")
FOLDS = 5
SEQUENCE_ITEMS = "@sequences"  # among the document frequencies: how often each item is in a sequence
_CHUNK_ROWS = 32_768
_VARYING_PAGES = 128  # of a chunk, that show which features differ within a page
_VARYING_SHARE = 0.01  # of those pages, on which a feature must differ


class Counted(BaseModel):
    key: str
    audit: dict[str, int] = {}
    examined_pages: int = 0
    varying_pages: dict[str, int] = {}  # among those, per feature
    days: list[int] = []
    has_seen: bool = False
    sequence_entries: int = 0
    guest_entries: int = 0  # of those, on pages with neither a user nor a visitor


@dataclass
class CountJob:
    workspace: Workspace
    config: Config
    catalogue_key: str | None
    selection: Selection
    by_day: bool  # rates come from earlier days, and else from other folds
    position_base: int | None
    settled_queries: Sequence[str] = ()  # those of the model that training continues from
    folding: int = FOLDING

    @cached_property
    def catalogue(self) -> Catalogue | None:
        key = self.catalogue_key
        return Catalogue(self.workspace.file("parsed", key, "parquet").read_bytes()) if key else None

    def periods(self, pages: Pages) -> np.ndarray:
        return pages.frame[DAY].to_numpy().astype(np.int64) if self.by_day else pages.units(self.config) % FOLDS


@dataclass
class ShardTask:
    key: str
    pages_key: str


@dataclass
class ShardCounts:
    summaries: dict[str, pl.DataFrame] = field(default_factory=dict)  # per feature
    rates: dict[tuple[str, int, bool], CountTable] = field(default_factory=dict)  # per key, period and "seen before"
    documents: CountTables = field(default_factory=dict)
    slots: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # per slot: impressions, then positives
    shuffles: ShuffleCounts = field(default_factory=lambda: ShuffleCounts(np.zeros((0, 0)), np.zeros((0, 0))))
    surface_shuffles: dict[str, ShuffleCounts] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        tables = {f"rates/{period}/{int(seen)}/{name}": table for (name, period, seen), table in self.rates.items()}
        arrays: Arrays = tables_to_arrays(tables | self.documents)
        for name, frame in self.summaries.items():
            arrays[f"summary/{name}"] = np.frombuffer(frame.write_ipc_stream(None).getvalue(), np.uint8)
        for name, shuffles in self.surface_shuffles.items():
            arrays[f"surface/{name}"] = np.stack([shuffles.clicks, shuffles.pages])
        arrays |= {"slots": self.slots, "clicks": self.shuffles.clicks, "pages": self.shuffles.pages}
        return arrays_to_bytes(arrays)

    @classmethod
    def read(cls, workspace: Workspace, key: str, with_summaries: bool = True) -> "ShardCounts":
        arrays = arrays_of(workspace.file("counts", key, "safetensors").read_bytes())
        counts = cls(slots=arrays["slots"], shuffles=ShuffleCounts(arrays["clicks"], arrays["pages"]))
        for name in (name for name in arrays if name.startswith("surface/")):
            counts.surface_shuffles[name.removeprefix("surface/")] = ShuffleCounts(*arrays[name])
        for name, table in tables_of_arrays(arrays).items():
            if name.startswith("rates/"):
                _, period, seen, key_name = name.split("/", 3)
                counts.rates[key_name, int(period), seen == "1"] = table
            else:
                counts.documents[name] = table
        for name in (name for name in arrays if name.startswith("summary/") and with_summaries):
            counts.summaries[name.removeprefix("summary/")] = pl.read_ipc_stream(io.BytesIO(arrays[name].tobytes()))
        return counts


def page_index(pages: Pages) -> pl.DataFrame:
    return pages.frame.select(pl.col("^@.*$"))[pages.starts]


def count_shard(job: CountJob, task: ShardTask) -> Counted:
    pages = read_pages(job.workspace, task.pages_key)
    pages = pages.select(job.selection.is_trained_on(page_index(pages)))
    counter = _Counter(job)
    for chunk in pages.chunks(_CHUNK_ROWS) if len(pages.frame) else ():
        counter.add(chunk)
    if counter.sequences:
        sequences = Sequences.concatenate(counter.sequences)
        counter.counts.documents[SEQUENCE_ITEMS] = sequences.item_counts()
        write_sequences(job.workspace.file("counts", task.key, "sequences.arrow"), sequences)
    write_bytes(job.workspace.file("counts", task.key, "safetensors"), counter.counts.to_bytes())
    result = Counted(
        key=task.key,
        audit=counter.audit.counts,
        examined_pages=counter.examined_pages,
        varying_pages=counter.varying_pages,
        days=np.unique(pages.frame[DAY].to_numpy()).tolist(),
        has_seen=counter.has_seen,
        sequence_entries=sum(len(sequences.items) for sequences in counter.sequences),
        guest_entries=sum(sequences.lengths[sequences.owners == 0].sum() for sequences in counter.sequences),
    )
    return job.workspace.finish("counts", task.key, result)


def varying_features(varying_pages: Mapping[str, int], examined_pages: int) -> set[str]:
    """Those that differ within pages, and not just within an odd one."""
    return {name for name, pages in varying_pages.items() if pages > _VARYING_SHARE * examined_pages}


def sum_tables(total: dict[Name, Counts], new: dict[Name, Counts]) -> None:
    for name, table in new.items():
        total[name] = total[name] + table if name in total else table


class _Counter:
    def __init__(self, job: CountJob) -> None:
        self._job = job
        self._features = FeatureSet(job.config, job.folding)
        self.counts = ShardCounts()
        self.audit = Audit(job.config)
        self.sequences: list[Sequences] = []
        self.has_seen = False
        self.examined_pages = 0
        self.varying_pages: Counter[str] = Counter()
        listed = job.catalogue.keys if job.catalogue else {}
        self._unlisted = [f for f in self._features.that_are("id", "set") if f.column.key not in listed]

    def add(self, pages: Pages) -> None:
        config = self._job.config
        parsers = [each for each in self._features.all.values() if each.nature == "id" or each in self._unlisted]
        rows = CodedRows(block_of_frame(pages.frame, pages.lengths, parsers), self._features.item, self._job.catalogue)
        outcomes = weighted_outcomes(pages, config)
        self.audit.add(pages)
        self._count_slots(pages, outcomes)
        self._observe_features(pages, rows)
        # Whether a text is the query is settled only by the whole log. Here, each is counted that may still be.
        varying = varying_features(self.varying_pages, self.examined_pages) - set(self._job.settled_queries)
        queries = [f.name for f in self._unlisted if f.spec.kind == "text" and f.name not in varying]
        is_seen = pages.spread(self._job.selection.is_seen(page_index(pages)))
        self.has_seen |= bool(is_seen.any())
        if "rates" in config.model.derived:
            self._count_rates(pages, rows, outcomes, queries, is_seen)
        if "crosses" in config.model.derived:
            self.sequences += sequences_of(pages, config, self._features, rows.item_hashes[:, 0])
        if queries:
            first_rows = np.unique(rows.item_hashes[:, 0], return_index=True)[1]
            searched = (f for f in self._unlisted if f.name not in (*queries, config.columns.item))
            terms = {feature.name: rows[terms_view(feature, self._job.folding)][first_rows] for feature in searched}
            found = {frequency_table_name(name): document_frequencies(of_feature) for name, of_feature in terms.items()}
            sum_tables(self.counts.documents, found)

    def _count_slots(self, pages: Pages, outcomes: np.ndarray) -> None:
        config = self._job.config
        slots = pages.slots + pages.spread(first_slots(pages, config, self._job.position_base))
        per_slot = np.stack([np.bincount(slots, column) for column in outcomes.T], axis=1)
        self.counts.slots = add_padded(self.counts.slots, per_slot)
        clicks = Targets(config).logged(pages)[:, 0] * row_weights(pages, config)
        lengths = answer_lengths(pages)
        is_shuffled = shuffled_rows(pages, config)
        self.counts.shuffles += ShuffleCounts.count(slots, lengths, is_shuffled, clicks)
        for name, is_on_it in surfaces_of(pages, config).items() if is_shuffled.any() else ():
            on_surface = ShuffleCounts.count(slots, lengths, is_shuffled & is_on_it, clicks)
            sum_tables(self.counts.surface_shuffles, {name: on_surface})

    def _observe_features(self, pages: Pages, rows: CodedRows) -> None:
        priorities = combine(combine(pages.frame[HASH].to_numpy() | 1, pages.slots), pages.slots * 0)
        context = RowContext(page_of_rows(pages.lengths), priorities)
        examined = min(len(pages), _VARYING_PAGES)
        continues_page = pages.slots[: pages.lengths[:examined].sum()] > 0
        self.examined_pages += int((pages.lengths[:examined] > 1).sum())
        for name, feature, series in self._filled(pages, rows):
            summary = feature.observe(series, context)
            earlier = self.counts.summaries.get(name)
            self.counts.summaries[name] = summary if earlier is None else feature.merge(pl.concat([earlier, summary]))
            head = series.head(len(continues_page))
            differs = head.ne_missing(head.shift(1)).to_numpy() & continues_page
            self.varying_pages[name] += int(np.logical_or.reduceat(differs, pages.starts[:examined]).sum())

    def _filled(self, pages: Pages, rows: CodedRows) -> Iterator[tuple[str, FeatureKind, pl.Series]]:
        for name, feature in self._features.all.items():
            if feature.nature != "history":
                series = pages.frame[feature.column.key]
                yield name, feature, rows.catalogue.fill(series, rows.catalogue_rows) if rows.catalogue else series

    def _count_rates(
        self, pages: Pages, rows: CodedRows, outcomes: np.ndarray, queries: list[str], is_seen: np.ndarray
    ) -> None:
        groups = self._job.periods(pages) * 2 + is_seen
        distinct_groups = np.unique(groups).tolist()
        rated = [name for name, feature in self._features.all.items() if feature.nature == "id"]
        for key in rate_keys(self._features, rated, queries):
            hashes = key.keys(rows)
            at_row, at_column = hashes.nonzero()
            for group in distinct_groups:
                chosen = groups[at_row] == group
                group_rows = at_row[chosen]
                table = CountTable.summed(hashes[group_rows, at_column[chosen]], outcomes.take(group_rows, axis=0))
                sum_tables(self.counts.rates, {(key.name, group // 2, bool(group % 2)): table})
