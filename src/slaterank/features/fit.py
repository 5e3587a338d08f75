"""One pass over the training pages, which yields an encoder."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import polars as pl

from slaterank.config import Config, Feature
from slaterank.errors import DataError
from slaterank.features.block import from_frame, vectors
from slaterank.features.coding import fit_knots, fit_vector
from slaterank.features.encoder import Encoder
from slaterank.features.layout import Statistics, id_specs
from slaterank.features.vocabulary import RESERVED, Counter, Vocabulary
from slaterank.io.schema import Column, feature_columns, merge
from slaterank.logs.catalogue import fill_from
from slaterank.logs.outcomes import Audit, labels, weights
from slaterank.logs.pages import Pages

log = logging.getLogger(__name__)

_NUMBER_SAMPLE, _VECTOR_SAMPLE, _VARYING_ROWS = 50_000, 4_000, 1_024


class Survey:
    """Gathers counts and samples in bounded memory. `rows` is how many there will be."""

    def __init__(self, config: Config, catalogue: pl.DataFrame | None, rows: int) -> None:
        self.config, self.catalogue, self.audit, self._rows = config, catalogue, Audit(config), rows
        self._columns = merge([Column("id", config.columns.item), *feature_columns(config, {})])
        self._counters = {name: Counter(spec.max_ids) for name, spec in id_specs(config).items()}
        self._samples: dict[str, list[np.ndarray]] = defaultdict(list)
        self._varying: set[str] = set()
        self._slots = np.zeros((0, 1 + len(config.labels)))  # per slot: impressions, then positives

    def add(self, pages: Pages) -> None:
        self.audit.add(pages)
        self._slots = np.pad(self._slots, ((0, max(0, pages.lengths.max() - len(self._slots))), (0, 0)))
        np.add.at(self._slots, pages.slots, outcomes(pages, self.config))
        page_of_row, head = pages.spread(np.arange(len(pages))), next(pages.chunks(_VARYING_ROWS))
        # Histories are not counted: an item that got its own row by being clicked would leak that.
        columns = {column.key: column for column in self._columns if column.type != "history"}
        for series in fill_from(self.catalogue, pages.frame, *columns):
            column = columns[series.name]
            if column.type in ("id", "tags"):
                self._count(column, series, page_of_row)
            else:
                self._sample(column, series)
            first = series.head(len(head.frame))
            if (
                column.name not in self._varying
                and (first.ne_missing(first.shift(1)).to_numpy() & (head.slots > 0)).any()
            ):
                self._varying.add(column.name)

    def encoder(self, origin: str, start: Encoder | None, again: bool) -> Encoder:
        """What `start` knows stays as it is. With `again`, some of these pages are among those that it has seen."""
        config, totals = self.config, self._slots.sum(axis=0)
        for label, positives in zip(config.labels, totals[1:], strict=True):
            if not positives and not (start and label in start.config.labels):
                raise DataError(
                    f"{origin}: the label '{label}' has no positive in training. Give more data, or drop it."
                )
        priors = ((totals[1:] + 0.5) / (totals[0] + 1)).tolist()
        slots = self._slots * (not self.audit.order_leaks)
        statistics = Statistics(
            priors=priors,
            order_leaks=self.audit.order_leaks,
            slot_rates=((slots[:, 1:] + 10 * np.array(priors)) / (slots[:, :1] + 10)).tolist(),
            varying=sorted(self._varying),
            listed=[c.name for c in self._columns[1:] if self.catalogue is not None and c.key in self.catalogue],
        )
        for name, spec in config.features.items():
            parts = self._samples[name]
            if spec.kind == "number":
                statistics.knots[name] = fit_knots(np.concatenate(parts or [np.zeros(0)]), spec)
            elif spec.kind == "vector":
                statistics.centres[name], statistics.scales[name] = fit_vector(np.vstack(parts)) if parts else ([], 1)
        if start:
            _keep(statistics, config, start)
        vocabularies = {name: self._vocabulary(name, spec, start, again) for name, spec in id_specs(config).items()}
        return Encoder(config, statistics, vocabularies, self.catalogue)

    def _vocabulary(self, name: str, spec: Feature, start: Encoder | None, again: bool) -> Vocabulary:
        known = Vocabulary.empty(len(self.config.labels))
        if start and name in start.vocabularies:
            old = start.vocabularies[name]
            same_labels = start.config.labels == self.config.labels
            fresh = np.zeros((len(old.rows), known.tallies.shape[1]), np.float32)
            known = Vocabulary(old.ids, old.pages, old.rows, old.tallies if same_labels else fresh)
        known = known.grown(self._counters[name].counts(), spec, again)
        if known.table_size - RESERVED >= spec.max_ids:
            log.warning(f"'{name}' has reached its max_ids of {spec.max_ids:,}. Further ids count as unknown.")
        return known

    def _count(self, column: Column, series: pl.Series, page_of_row: np.ndarray) -> None:
        if ids := from_frame(series.to_frame(), np.array([len(series)]), [column]).ids.get(column.key):
            self._counters[column.name].add(ids, page_of_row)

    def _sample(self, column: Column, series: pl.Series) -> None:
        quota = -(-len(series) * (_NUMBER_SAMPLE if column.type == "number" else _VECTOR_SAMPLE) // self._rows)
        if not len(series := series.drop_nulls()):
            return
        chosen = np.random.default_rng(0).permutation(len(series))[:quota]
        if column.type == "number":
            chosen = np.union1d(chosen, [series.arg_min() or 0, series.arg_max() or 0])  # a rare flag needs both values
        sample = series.gather(chosen)
        self._samples[column.name].append(sample.to_numpy() if column.type == "number" else vectors(sample))


def outcomes(pages: Pages, config: Config) -> np.ndarray:
    """[rows, 1 + labels]: each row's weight, then that weight for each label that is_positive."""
    weight = weights(pages, config)[:, None]
    return np.hstack([weight, weight * labels(pages, config)]).astype(np.float32)


def _keep(statistics: Statistics, config: Config, start: Encoder) -> None:
    old, before = start.statistics, start.config.features
    for name, spec in config.features.items():
        if name not in before or before[name].kind != spec.kind:
            continue
        if len(old.knots.get(name, ())) > 1 and (before[name].encoding, before[name].binning) == (
            spec.encoding,
            spec.binning,
        ):
            statistics.knots[name] = old.knots[name]
        if old.centres.get(name):
            statistics.centres[name], statistics.scales[name] = old.centres[name], old.scales[name]
    statistics.varying = sorted({*statistics.varying, *old.varying})
    if start.config.labels == config.labels:
        statistics.priors = old.priors
        statistics.slot_rates += old.slot_rates[len(statistics.slot_rates) :]
    statistics.half_life, statistics.last_day = old.half_life, old.last_day


def survey(pages: Iterable[Pages], config: Config, catalogue: pl.DataFrame | None, rows: int) -> Survey:
    found = Survey(config, catalogue, rows)
    for chunk in pages:
        found.add(chunk)
    return found
