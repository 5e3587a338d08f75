"""From a log to a fitted encoder and stores of encoded pages."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.data.block import Block, from_frame
from slaterank.data.cast import vector_width
from slaterank.data.catalogue import optional_where_listed, read_catalogue
from slaterank.data.files import Source
from slaterank.data.outcomes import labels, weights
from slaterank.data.pages import TIME, Log, Pages
from slaterank.data.schema import Column, feature_columns, value_columns
from slaterank.errors import ConfigError, DataError
from slaterank.evaluation.evaluate import judged_columns
from slaterank.features.encoder import Encoder
from slaterank.features.fit import outcomes, survey
from slaterank.features.rates import FOLDS, EarlierDays, OtherFolds
from slaterank.features.vocabulary import Vocabulary
from slaterank.training.split import Selection
from slaterank.training.store import Batch, Store

log = logging.getLogger(__name__)

_FEWEST_DAYS, _SHORTEST_HALF_LIFE = 3, 14.0
Rated = tuple[Pages, Block, dict[str, np.ndarray] | None]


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


@dataclass
class Prepared:
    encoder: Encoder
    train: Store
    days: np.ndarray  # of each training page
    valid: Store | None
    held_out: Selection
    fingerprint: int


def prepare(config: Config, sources: Sources, start: Encoder | None = None) -> Prepared | None:
    """None if `start` has seen every page, and has this very network."""
    catalogue, columns = _columns(config, sources, start)
    pages = Selection.all_of(Log(sources.train, config, columns, time=True))
    seen = pages.seen_by(start.statistics) if start else ~pages.chosen
    if start and seen.any() and _same_network(start.config, config):
        log.warning(
            f"{pages.log.origin}: {seen.sum():,} pages are skipped, since the model was already trained on them."
        )
        if not len(pages := pages.only(~seen)):
            return None
    if sources.valid is None:
        held = pages.held_out() & (config.train.order != "time")
        pages, held_out = pages.only(~held), pages.only(held)
    else:
        held_out = Selection.all_of(Log(sources.valid, config, columns))
        if shared := np.isin(held_out.hashes, pages.hashes).sum():
            log.warning(f"{held_out.log.origin}: {shared:,} validation pages are also in training, which flatters it.")

    found, again = survey(pages, config, catalogue, pages.rows), bool(len(pages.only(seen)))
    found.audit.report(pages.log.origin)
    encoder = found.encoder(pages.log.origin, start, again)
    statistics, days = encoder.statistics, pages.days
    statistics.half_life = statistics.half_life or max(_SHORTEST_HALF_LIFE, float(np.ptp(days)) / 2)
    rated = {name: encoder.vocabularies[name] for name in encoder.layout.rated}
    last_day = max(statistics.days, default=None)
    if again:
        train = _replay(encoder, pages, seen, rated, last_day)
    else:
        train = _store(encoder, _rate(encoder, pages, rated, last_day))
    pages.mark_seen(statistics)
    unrated = ((chunk, _block(encoder, chunk), None) for chunk in held_out)
    valid = _store(encoder, unrated) if len(held_out) else None
    fingerprint = pages.log.fingerprint + held_out.log.fingerprint
    return Prepared(encoder, train, days, valid, held_out, fingerprint)


def _columns(config: Config, sources: Sources, start: Encoder | None) -> tuple[pl.DataFrame | None, list[Column]]:
    widths = start.statistics.widths if start else {}
    catalogue = start.catalogue if start and start.config.columns.item == config.columns.item else None
    if sources.items is not None:
        catalogue = read_catalogue(sources.items, config, widths)
    for series in catalogue if catalogue is not None else ():
        if series.name.startswith("vector:"):
            widths[series.name.removeprefix("vector:")] = vector_width(series)
    columns = optional_where_listed([*feature_columns(config, widths), *value_columns(config)], catalogue)
    return catalogue, [*columns, *judged_columns(config, catalogue)]


def _same_network(old: Config, new: Config) -> bool:
    return (old.labels, old.groups, old.model) == (new.labels, new.groups, new.model)


def _replay(
    encoder: Encoder, pages: Selection, seen: np.ndarray, rated: dict[str, Vocabulary], last_day: int | None
) -> Store:
    """The kept tallies hold these pages' labels. So training gets fresh ones, and only new pages are added."""
    log.info(f"{len(pages.only(seen)):,} pages seen before are trained on again, since the network has changed.")
    afresh = {name: replace(known, tallies=np.zeros_like(known.tallies)) for name, known in rated.items()}
    store = _store(encoder, _rate(encoder, pages, afresh, None))
    kept = {name: known for name, known in rated.items() if known.tallies.any()}
    for _ in _rate(encoder, pages.only(~seen), kept, last_day):
        pass
    for name in rated.keys() - kept.keys():
        rated[name].tallies = afresh[name].tallies
    return store


def _rate(encoder: Encoder, pages: Selection, rated: dict[str, Vocabulary], last_day: int | None) -> Iterator[Rated]:
    """Each chunk with tallies that leave out its own labels. At the end, `rated` has counted all the pages."""
    config = encoder.config
    continued = last_day is not None or config.train.order == "time"
    if pages.times is not None and (continued or len(np.unique(pages.days)) >= _FEWEST_DAYS):
        ledger = EarlierDays(rated, encoder.statistics.half_life, last_day)
        for chunk in pages:
            days = np.floor(chunk.per_page(TIME)).astype(int)
            for day in np.unique(days).tolist():
                block = _block(encoder, part := chunk.select(days == day))
                yield part, block, ledger.read_and_add(encoder.entries(block), outcomes(part, config), day)
        ledger.close()
        return
    folded = OtherFolds(rated)
    for chunk in pages if rated else ():
        folded.add(encoder.entries(_block(encoder, chunk)), outcomes(chunk, config), chunk.units(config) % FOLDS)
    for chunk in pages:
        block = _block(encoder, chunk)
        yield chunk, block, folded.read(encoder.entries(block), chunk.units(config) % FOLDS)
    folded.close()


def _block(encoder: Encoder, pages: Pages) -> Block:
    return from_frame(pages.frame, pages.lengths, encoder.columns)


def _store(encoder: Encoder, chunks: Iterable[Rated]) -> Store:
    store, config = Store(encoder.layout), encoder.config
    for pages, block, tallies in chunks:
        store.add(
            Batch(encoder.encode(block, tallies).inputs, pages.lengths, labels(pages, config), weights(pages, config))
        )
    store.close()
    if not store.weight:
        raise DataError(f"The weight column '{config.columns.weight}' is 0 in every row. Give weights above 0.")
    return store
