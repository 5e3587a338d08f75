"""Stage 4: the shards' statistics merged into a fitted encoder, and each shard's leak-free label counts."""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic import BaseModel

from slaterank.corrections.fading import POSITION_HALF_LIFE_DAYS, weight_after
from slaterank.errors import DataError
from slaterank.features.derived.cooccurrence import PAIRS, VECTORS
from slaterank.features.derived.counts import CountTable, CountTables, tables_to_arrays
from slaterank.features.derived.rates import rate_keys
from slaterank.features.derived.text_matches import TextMatches, catalogue_frequencies, frequency_table_name
from slaterank.features.encoder import Encoder
from slaterank.features.kinds import FeatureSet
from slaterank.features.kinds.protocol import FeatureKind, WarmStart
from slaterank.features.saving import code_catalogue, encoder_to_files
from slaterank.features.statistics import Statistics
from slaterank.io.arrays import arrays_to_bytes
from slaterank.io.atomic import write_bytes
from slaterank.logs.audit import Audit
from slaterank.logs.labels import Targets
from slaterank.logs.positions import SURFACES, ShuffleCounts, add_padded
from slaterank.preparation.cooccurrence import CooccurrenceFit, Sources
from slaterank.preparation.count import SEQUENCE_ITEMS, Counted, CountJob, ShardCounts, sum_tables, varying_features
from slaterank.preparation.derived_inputs import choose_derived_inputs
from slaterank.preparation.rates import leak_free_counts, new_ledger
from slaterank.workers import Workers

log = logging.getLogger(__name__)

_SHORTEST_HALF_LIFE = 14.0  # days
_LONGEST_HALF_LIFE = 365.0
_STALE_HALF_LIVES = 4  # a log that lies so far before the model's last day shows that day to be wrong
_USUAL_SLOT_SHARE = 0.005  # of the commonest slot's rows. Rarer slots, as of one long page, count as the last usual one
_DECAY_WITHOUT_TIME = 0.7  # of earlier statistics, per warm start
_SLOT_PRIOR_ROWS = 10
_KEPT_SHUFFLE_CLICKS = 500  # below which they do not fade, or a small shop would never measure its position bias
_DOCUMENT_TERMS = 1_000_000


class Merged(BaseModel):
    key: str
    files: list[str]
    decay: float  # what an earlier model's statistics still count for
    cooccurrence: Sources | None = None


@dataclass
class Merge:
    job: CountJob
    counted: list[Counted]
    start: Encoder | None  # of the model that training continues from
    origin: str

    def run(self, key: str, earlier: Encoder | None, workers: Workers) -> Merged:
        """`earlier` is any encoder whose embedded texts may be used again."""
        config = self.job.config
        workspace = self.job.workspace
        features = FeatureSet(config, self.job.folding)
        total = self._total(FeatureSet(config, self.job.folding))
        for name, feature in features.all.items():
            feature.fit(total.summaries.get(name, pl.DataFrame()), self._warm_start(feature))
        statistics = self._statistics(features, total)
        catalogue = self.job.catalogue and self.job.catalogue.uncoded()
        encoder = Encoder(config, statistics, features, {}, catalogue)
        code_catalogue(encoder, earlier)
        encoder.counts = self._document_counts(encoder, total) | self._label_counts(encoder, key)
        cooccurrence = self._cooccurrence(statistics)
        if cooccurrence:
            encoder.counts |= cooccurrence.run(key, total.documents[SEQUENCE_ITEMS], workers)
        if config.columns.time:
            statistics.last_day = max(self._days[-1], statistics.last_day or self._days[-1])
        files = encoder_to_files(encoder)
        for name, data in files.items():
            write_bytes(workspace.file("encoder", key, name), bytes(data))
        sources = cooccurrence.sources if cooccurrence else None
        merged = Merged(key=key, files=list(files), decay=self._decay, cooccurrence=sources)
        return workspace.finish("encoder", key, merged)

    @property
    def audit(self) -> Audit:
        return Audit(self.job.config, sum((Counter(shard.audit) for shard in self.counted), Counter()))

    @property
    def _old(self) -> Statistics:
        return self.start.statistics if self.start else Statistics()

    @property
    def _days(self) -> list[int]:
        return sorted({day for shard in self.counted for day in shard.days})

    @property
    def _replays(self) -> bool:
        return any(shard.has_seen for shard in self.counted)

    @property
    def _decay(self) -> float:
        old = self.start.statistics if self.start else None
        if old is None or old.last_day is None or not self.job.config.columns.time:
            return _DECAY_WITHOUT_TIME
        return float(0.5 ** (max(self._days[-1] - old.last_day, 0) / old.half_life))

    @property
    def _has_same_targets(self) -> bool:
        return self.start is not None and self.start.layout.targets.names == Targets(self.job.config).names

    def _shards(self, with_summaries: bool = False) -> Iterator[ShardCounts]:
        return (ShardCounts.read(self.job.workspace, shard.key, with_summaries) for shard in self.counted)

    def _total(self, features: FeatureSet) -> ShardCounts:
        total = ShardCounts()
        waiting = {name: list[pl.DataFrame]() for name in features.all}
        for shard in self._shards(with_summaries=True):
            total.slots = add_padded(total.slots, shard.slots)
            total.shuffles = total.shuffles + shard.shuffles
            sum_tables(total.surface_shuffles, shard.surface_shuffles)
            sum_tables(total.documents, shard.documents)
            total.documents = {name: table.capped(_DOCUMENT_TERMS) for name, table in total.documents.items()}
            for name, summary in shard.summaries.items():
                parts = waiting[name] = [*waiting[name], summary]
                if sum(map(len, parts[1:])) > max(len(parts[0]), 20_000):
                    waiting[name] = [features.all[name].merge(pl.concat(parts))]
        total.summaries = {name: features.all[name].merge(pl.concat(parts)) for name, parts in waiting.items() if parts}
        return total

    def _warm_start(self, feature: FeatureKind) -> WarmStart | None:
        old = self.start.features.all.get(feature.name) if self.start else None
        if old is None or (old.spec.kind, old.nature) != (feature.spec.kind, feature.nature):
            return None
        return WarmStart(old, self._decay, self._replays, is_decided=feature.name in self._old.decided_features)

    def _statistics(self, features: FeatureSet, total: ShardCounts) -> Statistics:
        audit = self.audit
        old = self._old
        priors = self._priors(total.slots.sum(axis=0))
        order_leaks = old.order_leaks if old.decided_features and old.order_leaks else audit.order_leaks
        slots, new_share = self._slot_counts(total.slots)
        rows = slots[:, :1] * (not order_leaks)
        positives = slots[:, 1:] * (not order_leaks)
        shuffles, by_surface = self._shuffles(total)
        statistics = Statistics(
            priors=priors.tolist(),
            slot_rates=((positives + _SLOT_PRIOR_ROWS * priors) / (rows + _SLOT_PRIOR_ROWS)).tolist(),
            slot_rows=slots[:, 0].tolist(),
            new_share=new_share,
            order_leaks=order_leaks,
            position_base=self.job.position_base,
            in_upstream_order=audit.in_upstream_order,
            assumed_examination=old.assumed_examination,
            shuffle_clicks=shuffles.clicks.tolist(),
            shuffle_pages=shuffles.pages.tolist(),
            surface_shuffles={name: (each.clicks.tolist(), each.pages.tolist()) for name, each in by_surface.items()},
            half_life=self._half_life(),
            last_day=self._last_day(),
        )
        varying_pages = sum((Counter(shard.varying_pages) for shard in self.counted), Counter[str]())
        varying = varying_features(varying_pages, sum(shard.examined_pages for shard in self.counted))
        choose_derived_inputs(statistics, old, features, varying, self.job.catalogue.keys if self.job.catalogue else {})
        if "crosses" not in self.job.config.model.derived:
            statistics.cooccurrence_features = []
        return statistics

    def _shuffles(self, total: ShardCounts) -> tuple[ShuffleCounts, dict[str, ShuffleCounts]]:
        """Of this log and the earlier ones, in all and per surface. Those fade only where new shuffles replace them."""
        old = Statistics() if self._replays else self._old
        has_times = old.last_day is not None and self.job.config.columns.time
        days = self._days[-1] - (old.last_day or 0) if has_times else None
        earlier = ShuffleCounts.of_lists(old.shuffle_clicks, old.shuffle_pages)
        new_clicks = total.shuffles.clicks.sum()
        least_weight = (_KEPT_SHUFFLE_CLICKS - new_clicks) / max(earlier.clicks.sum(), 1) if new_clicks else 1
        weight = min(1, max(weight_after(days, POSITION_HALF_LIFE_DAYS), least_weight))
        by_surface = {name: ShuffleCounts.of_lists(*counts) * weight for name, counts in old.surface_shuffles.items()}
        sum_tables(by_surface, total.surface_shuffles)
        commonest = sorted(by_surface, key=lambda name: (-by_surface[name].clicks.sum(), name))[:SURFACES]
        return total.shuffles + earlier * weight, {name: by_surface[name] for name in sorted(commonest)}

    def _slot_counts(self, new: np.ndarray) -> tuple[np.ndarray, float]:
        """Per usual slot, the rows and positives of this log and the earlier ones; and this log's share of the rows."""
        counts = new
        old = self._old
        if self.start and self._has_same_targets and not self._replays:
            all_rows = self.start.features.item.vocabulary.table["pages"].to_numpy().sum()
            old_rows = np.array(old.slot_rows or [all_rows / len(old.slot_rates)] * len(old.slot_rates))[:, None]
            counts = add_padded(new, self._decay * np.hstack([old_rows, old_rows * old.slot_rates]))
        usual = np.flatnonzero(counts[:, 0] > _USUAL_SLOT_SHARE * counts[:, 0].max())
        return counts[: usual[-1] + 1], float(new[:, 0].sum() / counts[:, 0].sum())

    def _half_life(self) -> float:
        if 0 < self._old.half_life <= _LONGEST_HALF_LIFE:
            return self._old.half_life
        return float(np.clip((self._days[-1] - self._days[0]) / 2, _SHORTEST_HALF_LIFE, _LONGEST_HALF_LIFE))

    def _last_day(self) -> int | None:
        """That the earlier model's rates have counted."""
        last_day = self._old.last_day
        if last_day is None or last_day - self._days[-1] <= _STALE_HALF_LIVES * self._half_life():
            return last_day
        log.warning(
            f"{self.origin} ends {last_day - self._days[-1]:,} days before the earlier model's last day."
            " That day seems to be wrong, so this log counts as the latest."
        )
        return self._days[0] - 1

    def _priors(self, totals: np.ndarray) -> np.ndarray:
        targets = Targets(self.job.config)
        if not totals[0]:
            raise DataError(
                f"The weight column '{self.job.config.columns.weight}' is 0 in every row. Give weights above 0."
            )
        for label, at in zip(targets.labels, targets.first, strict=True):
            if not totals[1 + at] and not (self.start and label in self.start.config.labels):
                raise DataError(
                    f"{self.origin}: the label '{label}' has no positive in training. Give more data, or drop it."
                )
        if self.start and self._has_same_targets:
            return np.array(self.start.statistics.priors)
        return (totals[1:] + 0.5) / (totals[0] + 1)

    def _document_counts(self, encoder: Encoder, total: ShardCounts) -> CountTables:
        statistics = encoder.statistics
        counts = {}
        for name in map(frequency_table_name, statistics.searched_features):
            counts[name] = total.documents.get(name, CountTable.empty(1))
            if self.start and name in self.start.counts:
                counts[name] = (self.start.counts[name] * self._decay + counts[name]).capped(_DOCUMENT_TERMS)
        if encoder.catalogue:
            matches = TextMatches(encoder.features, statistics)
            counts |= catalogue_frequencies(matches, encoder.catalogue.coded, statistics.catalogue_features)
        return counts

    def _cooccurrence(self, statistics: Statistics) -> CooccurrenceFit | None:
        config = self.job.config
        if not statistics.cooccurrence_features:
            return None
        kept = self.start.counts if self.start else {}
        guest_entries = sum(shard.guest_entries for shard in self.counted)
        mostly_guests = 2 * guest_entries > sum(shard.sequence_entries for shard in self.counted)
        return CooccurrenceFit(
            workspace=self.job.workspace,
            counted=self.counted,
            days=self._days,
            by_period=config.train.order == "time" or (self.job.by_day and mostly_guests),
            half_life=statistics.half_life,
            earlier={name: kept[name] for name in (VECTORS, PAIRS)} if PAIRS in kept and len(kept[PAIRS].keys) else {},
            earlier_last_day=statistics.last_day if config.columns.time else None,
            decay=self._decay,
            replays=self._replays,
        )

    def _label_counts(self, encoder: Encoder, key: str) -> CountTables:
        """Write each shard's counts, and return those that the model keeps.

        Where seen pages are replayed, the kept counts already hold their labels. So training gets fresh ones, and only
        the new pages are added to the kept ones.
        """
        statistics = encoder.statistics
        by_day = self.job.by_day
        keys = rate_keys(encoder.features, statistics.rate_features, statistics.query_features)
        empty = CountTable.empty(1 + len(statistics.priors))
        kept = self.start.counts if self.start and self._has_same_targets else {}
        ledgers = {
            k.name: new_ledger(k, kept.get(k.name, empty), by_day, statistics.half_life, statistics.last_day)
            for k in keys
        }
        for_training = ledgers
        if self._replays:
            for_training = {k.name: new_ledger(k, empty, by_day, statistics.half_life, None) for k in keys}
            continued = {name: ledger for name, ledger in ledgers.items() if name in kept}
            deque(leak_free_counts(self._shards, continued, unseen_only=True), 0)
            ledgers = for_training | continued
        for shard, tables in zip(self.counted, leak_free_counts(self._shards, for_training), strict=True):
            tables = dict.fromkeys(ledgers, empty) | tables
            file = self.job.workspace.file("rates", key, f"{shard.key}.safetensors")
            write_bytes(file, arrays_to_bytes(tables_to_arrays(tables)))
        return {name: ledger.final() for name, ledger in ledgers.items()}
