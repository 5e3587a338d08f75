"""Scoring and ranking whole logs, as streams of frames in the input's order."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from slaterank.decoding.backend import Backend, score_shown
from slaterank.decoding.search import Search, build_pages
from slaterank.errors import ConfigError
from slaterank.features.block import from_frame
from slaterank.features.encoder import Encoded, Encoder
from slaterank.io.files import Source
from slaterank.io.schema import echo_columns
from slaterank.io.spool import KEY, Spool
from slaterank.logs.catalogue import optional_where_listed
from slaterank.logs.pages import FIRST, ROW, Log, Pages

log = logging.getLogger(__name__)

Gaps = Counter[tuple[str, str]]


def encode_pages(encoder: Encoder, pages: Pages) -> Encoded:
    return encoder.encode(from_frame(pages.frame, pages.lengths, encoder.columns))


def order_by_id(pages: Pages, item: str) -> np.ndarray:
    """The rows, with each page's in the order of their ids: whole numbers by size, then text."""
    ids = pages.frame[item]
    digits = pl.select(pl.when(ids.str.contains("^[0-9]+$")).then(ids.str.len_bytes())).to_series()
    keys = pl.DataFrame({"page": pages.spread(pages.starts), "digits": digits, "id": ids, "row": pages.frame[ROW]})
    return keys.select(pl.arg_sort_by(keys.columns, nulls_last=True)).to_series().to_numpy()


def predict_frames(encoder: Encoder, engine: Backend, source: Source) -> Iterator[pl.DataFrame]:
    config, gaps = encoder.config, Gaps()
    columns = optional_where_listed(list(encoder.features.values()), encoder.catalogue)
    pages_of = Log(source, config, [*echo_columns(config), *columns], by_item=encoder.statistics.order_leaks)

    def score(pages: Pages) -> pl.DataFrame:
        encoded = encode_pages(encoder, pages)
        gaps.update({key: rows for key, rows in encoded.gaps.items() if key[0] != "unpriced"})
        predicted = score_shown(engine, encoded.inputs, pages.lengths, config.model.funnel)
        return _result(encoder, pages.frame, pages.frame[ROW].to_numpy(), _named(encoder, predicted))

    yield from _in_order(map(score, pages_of))
    report_gaps(gaps, pages_of.origin, pages_of.rows)


def rank_frames(encoder: Encoder, engine: Backend, source: Source, search: Search) -> Iterator[pl.DataFrame]:
    config, gaps = encoder.config, Gaps()
    columns = [*echo_columns(config), *optional_where_listed(encoder.columns, encoder.catalogue)]
    pages_of = Log(source, config, columns, shown=False)

    def rank(pages: Pages) -> pl.DataFrame:
        frame = pages.frame[order_by_id(pages, encoder.item.key)].with_columns(pages.frame[FIRST])
        ids = frame[encoder.item.key]
        candidates = Pages(frame.filter(frame[FIRST] | ids.ne_missing(ids.shift(1))))
        encoded = encode_pages(encoder, candidates)
        placed = build_pages(engine, encoded, search)
        gaps.update(encoded.gaps + Counter({("repeated", encoder.item.name): len(frame) - len(candidates.frame)}))
        gaps["broken", ""] += int(placed.breaks_rule.sum())
        values = {"rank": placed.slot + 1, "value": placed.value, **_named(encoder, placed.probabilities)}
        values |= {"breaks_rule": placed.breaks_rule} if search.rules else {}
        key = candidates.spread(pages.per_page(ROW))[placed.row]
        return _result(encoder, candidates.frame[placed.row], key, values)

    yield from _in_order(map(rank, pages_of))
    report_gaps(gaps, pages_of.origin, pages_of.rows)


def report_gaps(gaps: Gaps, origin: str, rows: int) -> None:
    if unknown := [f"{name} {count:,}" for (what, name), count in gaps.items() if what == "unknown" and count]:
        log.warning(f"{origin}: of {rows:,} rows, these hold an id unknown to training: {', '.join(unknown)}.")
    if empty := [name for (what, name), count in gaps.items() if what == "missing" and count == rows]:
        log.warning(f"{origin}: these features are missing in every row: {', '.join(empty)}.")
    notes = {
        "unlisted": "have an unknown item, with no row in the catalogue",
        "unpriced": "have a missing or negative price, so their gmv is 0",
        "repeated": "repeat an item of their page, which is placed once",
        "broken": "break a rule that could not be met; see breaks_rule",
    }
    for (what, _), count in gaps.items():
        if count and what in notes:
            log.warning(f"{origin}: {count:,} rows {notes[what]}.")


def _named(encoder: Encoder, predicted: np.ndarray) -> dict[str, np.ndarray]:
    return {f"p_{label}": predicted[:, at] for at, label in enumerate(encoder.config.labels)}


def _result(encoder: Encoder, rows: pl.DataFrame, key: np.ndarray, values: dict[str, np.ndarray]) -> pl.DataFrame:
    ids = {column.name: rows[column.key] for column in echo_columns(encoder.config)}
    if clash := ids.keys() & values.keys():
        raise ConfigError(f"The id column '{clash.pop()}' has the name of a result column. Rename it.")
    return pl.DataFrame({**ids, **values, KEY: key})


def _in_order(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    spool = Spool()
    for frame in frames:
        spool.add(frame)
    for frame in spool:
        yield frame.drop(KEY)
