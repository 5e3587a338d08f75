"""Judging a model on a log, in two views that are never mixed: as shown, and re-ranked."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from slaterank import limits
from slaterank.config import Config
from slaterank.decoding.backend import score_shown
from slaterank.errors import ConfigError, DataError
from slaterank.evaluation.metrics import reranked_slots
from slaterank.evaluation.scorecard import Chunk, Draws, Scorecard
from slaterank.evaluation.sums import BUCKETS, Where, interval
from slaterank.io.files import Source
from slaterank.io.schema import Column, outcome_columns, value_columns
from slaterank.logs.catalogue import fill_from, optional_where_listed
from slaterank.logs.outcomes import Audit, labels, marks, weights
from slaterank.logs.pages import Log, Pages
from slaterank.model.model import Model
from slaterank.model.tables import Gaps, encode_pages, order_by_id, report_gaps

NDCG_CAVEAT = "Unless the logged order was random, NDCG favours a model that copies the old ranker."
_SAMPLE_ROWS = 30_000


@dataclass
class Evaluation:
    model: Draws
    reference: Draws  # position alone for the as-shown metrics, and the shown order for NDCG
    baseline: Draws | None
    counts: Counter[str]
    notes: list[str]
    sample: list[Pages]  # the first pages in hash order, for the report to look at more closely

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for key, draws in self.model.items():
            row = dict(zip(("label", "metric", "slice", "value", "low", "high"), (*key, *interval(draws)), strict=True))
            if self.baseline is not None:
                difference = interval(draws - self.baseline.get(key, np.nan))
                row |= dict(zip(("diff", "diff_low", "diff_high"), difference, strict=True))
            rows.append(row)
        return rows


def evaluate(model: Model, log: Source, baseline: Model | None = None, by: str | None = None) -> pl.DataFrame:
    """One row per label, metric and slice, with a 95% interval. `baseline` adds paired differences from that model."""
    rows = evaluate_log(model, log, baseline, by).rows()
    return pl.DataFrame(rows, {name: pl.String if at < 3 else pl.Float64 for at, name in enumerate(rows[0])})


def evaluate_log(model: Model, source: Source, baseline: Model | None = None, by: str | None = None) -> Evaluation:
    config, catalogue = model._encoder.config, model._encoder.catalogue
    columns = [*judged_columns(config, catalogue), *optional_where_listed([Column("id", by)] if by else [], catalogue)]
    for encoder in (one._encoder for one in (model, baseline) if one):
        if encoder.config.columns.item != config.columns.item or not set(encoder.config.labels) & set(config.labels):
            raise ConfigError("The baseline must have the model's item column, and share a label with it.")
        for name, width in encoder.statistics.widths.items():
            if model._encoder.statistics.widths.get(name, width) != width:
                raise ConfigError(f"The two models' vectors '{name}' differ in length, so no log suits both.")
        features = optional_where_listed(list(encoder.features.values()), encoder.catalogue)
        columns += [*features, *judged_columns(encoder.config, encoder.catalogue, outcomes=False)]
    log = Log(source, config, columns, by_item=model._encoder.statistics.order_leaks)
    return evaluate_pages(model, log, log.origin, baseline, by)


def judged_columns(config: Config, catalogue: pl.DataFrame | None, outcomes: bool = True) -> list[Column]:
    """What judging needs besides the features. A log of the past may well lack today's boosts."""
    roles = config.columns
    user = [Column("id", roles.user, optional=True)] if roles.user else []
    price = [Column("number", roles.price)] if roles.price else []
    values = optional_where_listed([*value_columns(config), *price], catalogue)
    values = [replace(column, optional=True) if column.name == roles.boost else column for column in values]
    return [*(outcome_columns(config) if outcomes else []), *user, *values]


def evaluate_pages(
    model: Model,
    log: Iterable[Pages],
    origin: str,
    baseline: Model | None = None,
    by: str | None = None,
    quiet: bool = False,
) -> Evaluation:
    config, slot_rates = model._encoder.config, np.array(model._encoder.statistics.slot_rates)
    own, reference, other = Scorecard(), Scorecard(), Scorecard()
    slices, audit, gaps, sample = {"all": 0}, Audit(config), Gaps(), []
    counts: Counter[str] = Counter()
    for pages in log:
        audit.add(pages)
        chunk = _chunk(model, pages, by, slices)
        gaps += _judge(model, pages, chunk, own)
        if baseline:
            _judge(baseline, pages, chunk, other)
        for at, label in enumerate(config.labels):
            reference.add_shown(chunk, label, slot_rates[pages.slots.clip(max=len(slot_rates) - 1), at])
            positives = np.add.reduceat(chunk.gains[label], chunk.starts)
            counts[f"no {label}"] += int((positives == 0).sum())
            counts[f"only {label}"] += int((positives == pages.lengths).sum())
        for label in chunk.gains:
            reference.add_reranked(chunk, label, pages.slots)
        sample += [pages] if counts["rows"] < _SAMPLE_ROWS else []
        counts.update(
            rows=len(pages.frame), pages=len(pages), seen=int(model._parts.seen.holds(marks(pages, config)).sum())
        )
    if not quiet:
        audit.report(origin)
        report_gaps(gaps, origin, counts["rows"])
    notes = [
        f"{label}: {counts[f'no {label}']:,} pages with no positive are left out of GAUC and NDCG,"
        f" and {counts[f'only {label}']:,} with only positives out of GAUC."
        for label in config.labels
    ]
    if counts["seen"]:
        notes.append(f"The model was trained on {counts['seen']:,} of these pages, which flatters it.")
    names = list(slices)
    compared = other.draws(names) if baseline else None
    return Evaluation(own.draws(names), reference.draws(names), compared, counts, [*notes, NDCG_CAVEAT], sample)


def _judge(model: Model, pages: Pages, chunk: Chunk, card: Scorecard) -> Gaps:
    encoder, config = model._encoder, model._encoder.config
    encoded, order = encode_pages(encoder, pages), order_by_id(pages, encoder.item.key)
    predicted = score_shown(model._backend, encoded.inputs, pages.lengths, config.model.funnel)
    for label, gains in chunk.gains.items():
        at = config.labels.index(label) if label in config.labels else None
        if at is not None:
            card.add_shown(chunk, label, predicted[:, at])
        elif label != "gmv":
            continue
        judged = np.add.reduceat(gains, chunk.starts) > 0  # the other pages have no NDCG, and are not rebuilt
        slots, rows = np.zeros(len(order), int), order[pages.spread(judged)]
        if judged.any():
            some = replace(encoded, lengths=pages.lengths[judged])
            slots = reranked_slots(model._backend, some, rows, model._search(None), at)
        card.add_reranked(chunk, label, slots)
    return encoded.gaps


def _chunk(model: Model, pages: Pages, by: str | None, slices: dict[str, int]) -> Chunk:
    config, catalogue, frame = model._encoder.config, model._encoder.catalogue, pages.frame
    roles, is_positive = config.columns, labels(pages, config)
    gains = {label: is_positive[:, at].astype(float) for at, label in enumerate(config.labels)}
    if roles.price:
        price = next(fill_from(catalogue, frame, f"number:{roles.price}")).fill_null(0).clip(0, 1e30)
        gains["gmv"] = price.to_numpy() * is_positive[:, -1]
    in_slice = np.zeros(len(frame), int)
    if by:
        values = next(fill_from(catalogue, frame, f"id:{by}")).fill_null("(missing)").replace("all", f"{by}=all")
        names, index = np.unique(values.to_numpy(), return_inverse=True)
        in_slice = np.array([slices.setdefault(name, len(slices)) for name in names])[index]
        if len(slices) > limits.SLICES + 1:
            raise DataError(f"--by {by}: over the limit of {limits.SLICES} values. Slice by a coarser column.")
    return Chunk(pages.lengths, weights(pages, config), Where(pages.units(config) % BUCKETS, in_slice), gains)
