"""From a log to a fitted encoder and stores of encoded pages."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from slaterank.config import Config
from slaterank.errors import ConfigError, DataError
from slaterank.evaluation.evaluate import judged_columns
from slaterank.features.block import Block, from_frame
from slaterank.features.encoder import Encoder
from slaterank.features.fit import outcomes, survey
from slaterank.features.rates import FOLDS, EarlierDays, OtherFolds
from slaterank.features.vocabulary import Vocabulary
from slaterank.io.cast import vector_width
from slaterank.io.files import Source
from slaterank.io.schema import Column, feature_columns
from slaterank.logs.catalogue import optional_where_listed, read_catalogue
from slaterank.logs.outcomes import labels, weights
from slaterank.logs.pages import TIME, Log, Pages
from slaterank.model.parts import Parts, Seen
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
    seen: Seen  # once the training pages have been trained on


def prepare(config: Config, sources: Sources, start: Parts | None = None) -> Prepared | None:
    """None if `start` has seen every page, and has this very network."""
    old, before = (start.encoder, start.seen) if start else (None, Seen())
    catalogue, widths = _catalogue(config, sources, old)
    pages = Selection.all_of(Log(sources.train, config, _columns(config, catalogue, widths), time=True), config)
    seen, holds_out = pages.among(before), sources.valid is None and config.train.order != "time"
    if old and seen.any() and _same_network(old.config, config):
        log.warning(
            f"{pages.log.origin}: {seen.sum():,} pages are skipped, since the model was trained on them before."
        )
        if seen.all() or (holds_out and (seen != pages.held_out()).all()):  # the very same log again
            return None
        pages = pages.only(~seen)
    held = pages.held_out() & holds_out
    pages, held_out = pages.only(~held), pages.only(held)

    found, again = survey(pages, config, catalogue, pages.rows), bool(len(pages.only(seen)))
    found.audit.report(pages.log.origin)
    encoder = found.encoder(pages.log.origin, old, again)
    statistics, days = encoder.statistics, pages.days
    if sources.valid is not None:
        held_out = Selection.all_of(Log(sources.valid, config, _columns(config, catalogue, statistics.widths)), config)
        if shared := np.isin(held_out.hashes, pages.hashes).sum():
            log.warning(f"{held_out.log.origin}: {shared:,} validation pages are also in training, which flatters it.")

    statistics.half_life = statistics.half_life or max(_SHORTEST_HALF_LIFE, float(np.ptp(days)) / 2)
    rated, last_day = {name: encoder.vocabularies[name] for name in encoder.layout.rated}, statistics.last_day
    if again:
        train = _replay(encoder, pages, seen, rated, last_day)
    else:
        train = _store(encoder, _rate(encoder, pages, rated, last_day))
    if config.columns.time:
        statistics.last_day = int(days.max(initial=days[0] if last_day is None else last_day))
    unrated = ((chunk, _block(encoder, chunk), None) for chunk in held_out)
    valid, new = _store(encoder, unrated) if len(held_out) else None, pages.chosen & ~seen
    return Prepared(encoder, train, days, valid, held_out, before.plus(pages.marks[new], pages.times[new]))


def _catalogue(config: Config, sources: Sources, start: Encoder | None) -> tuple[pl.DataFrame | None, dict[str, int]]:
    """And the vectors' lengths, as far as it or the earlier model fixes them."""
    widths = start.statistics.widths if start else {}
    catalogue = start.catalogue if start and start.config.columns.item == config.columns.item else None
    if sources.items is not None:
        catalogue = read_catalogue(sources.items, config, widths)
    for series in catalogue if catalogue is not None else ():
        if series.name.startswith("vector:"):
            widths[series.name.removeprefix("vector:")] = vector_width(series)
    return catalogue, widths


def _columns(config: Config, catalogue: pl.DataFrame | None, widths: dict[str, int]) -> list[Column]:
    return [*optional_where_listed(feature_columns(config, widths), catalogue), *judged_columns(config, catalogue)]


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
    if config.columns.time and (continued or len(np.unique(pages.days)) >= _FEWEST_DAYS):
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
