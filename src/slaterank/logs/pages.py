"""A log as chunks of whole pages, in an order that does not depend on the order of its rows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import numpy as np
import polars as pl

from slaterank import limits
from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.io.cast import read_typed
from slaterank.io.files import Source, describe
from slaterank.io.schema import Column, key_columns, order_columns
from slaterank.io.spool import KEY, Spool

log = logging.getLogger(__name__)

ROW, HASH, FIRST, TIME = "@row", "@hash", "@first", "@time"
_CHUNK_ROWS = 16_384


def stable_hash(ids: pl.Series) -> np.ndarray:
    """62 bits per id, the same in every process and under every library version."""
    runs = ids.fill_null("").rle().struct.unnest()
    digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in runs["value"].to_list())
    return np.repeat((np.frombuffer(digests, "<u8") >> 2).astype(np.int64), runs["len"].to_numpy().astype(np.int64))


@dataclass
class Pages:
    """Whole pages, one after another. `FIRST` marks each page's top row, and `ROW` is a row's place in the input."""

    frame: pl.DataFrame

    @cached_property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(self.frame[FIRST].to_numpy())

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.frame))

    @property
    def slots(self) -> np.ndarray:
        return np.arange(len(self.frame)) - self.spread(self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    def per_page(self, key: str) -> np.ndarray:
        return self.frame[key].gather(self.starts).to_numpy()

    def units(self, config: Config) -> np.ndarray:
        """Per row, the hash of its page's user, or else of its page: the unit of folds and of resampling."""
        hashes = self.per_page(HASH)
        if config.columns.user:
            users = self.frame[f"id:{config.columns.user}"].gather(self.starts)
            anonymous = users.fill_null("null").str.to_lowercase().is_in(["null", "none", "nan", "\\n"])
            hashes = np.where(anonymous.to_numpy(), hashes, stable_hash(users))
        return self.spread(hashes)

    def spread(self, per_page: np.ndarray) -> np.ndarray:
        return np.repeat(per_page, self.lengths, axis=0)

    def select(self, chosen: np.ndarray) -> "Pages":
        return self if chosen.all() else Pages(self.frame.filter(self.spread(chosen)))

    def chunks(self, rows: int) -> Iterator["Pages"]:
        cuts = self.starts[np.unique(self.starts // rows, return_index=True)[1]]
        for start, size in zip(cuts, np.diff(cuts, append=len(self.frame)), strict=True):
            yield Pages(self.frame.slice(start, size))


class Log:
    """Reads a source once; can then be iterated many times.

    Pages come by the hash of their id or, with `time`, by day and then by hash. With `shown` their rows
    come by position, if there is one. Otherwise they come as in the input or, with `by_item`, by their item.
    """

    def __init__(
        self,
        source: Source,
        config: Config,
        columns: Sequence[Column],
        *,
        shown: bool = True,
        by_item: bool = False,
        time: bool = False,
    ) -> None:
        self.origin = describe(source)
        self.rows = 0

        self._page, item = key_columns(config)
        position = order_columns(config) if shown else []
        within = [*position, item] if position or by_item else []
        self._order = [KEY, self._page.key, *(column.key for column in within), ROW]
        clock = [Column("time", config.columns.time, filled=True)] if time and config.columns.time else []
        self._spool = Spool()
        for frame in read_typed(source, [self._page, item, *position, *clock, *columns], config.data.csv):
            ids = frame[self._page.key]
            self._check_size(ids)
            hashes = pl.Series(HASH, stable_hash(ids))
            rows = pl.int_range(self.rows, self.rows + len(frame), eager=True)
            self._spool.add(frame.with_columns(hashes, hashes.alias(KEY), rows.alias(ROW)))
            self.rows += len(frame)

        if clock:
            self._sort_by_day(clock[0].key)

    def __iter__(self) -> Iterator[Pages]:
        for frame in self._spool:
            frame = frame.sort(self._order)
            ids = frame[self._page.key]
            self._check_size(ids)
            yield from Pages(frame.with_columns(ids.ne_missing(ids.shift(1)).alias(FIRST))).chunks(_CHUNK_ROWS)

    def _sort_by_day(self, clock: str) -> None:
        by_day, long_pages = Spool(), 0
        for frame in self._spool:
            frame = frame.with_columns(pl.nth(frame.get_column_index(clock)).min().over(HASH).alias(TIME))
            long_pages += frame.filter(frame[clock] - frame[TIME] >= 1)[HASH].n_unique()
            key = pl.col(TIME).floor().cast(pl.Int64) * 2**40 + pl.col(HASH) // 2**22
            by_day.add(frame.with_columns(key.alias(KEY)))
        self._spool = by_day
        if long_pages:
            log.warning(
                f"{self.origin}: {long_pages:,} page ids have rows a day or more apart. If ids start again each day,"
                " make them unique: rows with one id are read as one page."
            )

    def _check_size(self, ids: pl.Series) -> None:
        if len(ids) <= limits.PAGE_ITEMS:
            return
        page, size = ids.alias("page").value_counts(sort=True).row(0)
        if size > limits.PAGE_ITEMS:
            raise DataError(
                f"{self.origin}, column '{self._page.name}': page '{page}' has at least {size:,} rows, over the limit"
                f" of {limits.PAGE_ITEMS:,} items per page. Check that this column names one page view."
            )
