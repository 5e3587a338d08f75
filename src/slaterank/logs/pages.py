"""A log as chunks of whole pages, in an order that does not depend on the order of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from uuid import UUID

import numpy as np
import polars as pl

from slaterank import limits
from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.io.cast import id_column
from slaterank.io.columns import Column
from slaterank.io.external_sort import KEY, ExternalSort
from slaterank.io.notation import MISSING_WORDS, Notation
from slaterank.io.reading import Source, describe
from slaterank.io.typed import TypedReader
from slaterank.logs.roles import item_column, page_column, position_columns

# Columns that the library adds to a log's rows.
ROW = "@row"  # the row's place in the input
HASH = "@hash"  # of the page id
FIRST = "@first"  # true in the top row of each page
TIME = "@time"  # the earliest time on the page, in days
CHUNK_ROWS = 16_384
# How exports spell a missing user or page, in lower case.
NOBODY = sorted(MISSING_WORDS - {"nat", "nil"} | {"anonymous", "guest", "0" * 32, str(UUID(int=0))})


def is_nobody(text: str | None) -> bool:
    return text is None or text.lower() in NOBODY


def without_nobody(ids: pl.Series) -> pl.Series:
    """With null for each spelling of nobody."""
    return ids.set(ids.str.to_lowercase().is_in(NOBODY).fill_null(False), None)


def key_column(name: str, optional: bool = False, filled: bool = False) -> Column:
    """The id of a user or a page, in which nobody is missing."""
    return Column("key", name, _keys, optional, filled)


def _keys(series: pl.Series, column: Column, notation: Notation) -> pl.Series:
    ids = id_column(column.name).cast(series, column, notation)
    return ids if series.dtype.is_integer() else without_nobody(ids)


def stable_hash(ids: pl.Series) -> np.ndarray:
    """62 bits per id, the same in every process and under every library version."""
    runs = ids.fill_null("").rle().struct.unnest()
    digests = b"".join(blake2b(text.encode(), digest_size=8).digest() for text in runs["value"].to_list())
    hashes = (np.frombuffer(digests, "<u8") >> 2).astype(np.int64)
    return np.repeat(hashes, runs["len"].to_numpy().astype(np.int64))


def page_starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def page_of_rows(lengths: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(lengths)), lengths)


def slots_of_rows(lengths: np.ndarray) -> np.ndarray:
    """Each row's place on its page, from 0."""
    return np.arange(lengths.sum()) - np.repeat(page_starts(lengths), lengths)


@dataclass
class Pages:
    """Whole pages, one after another."""

    frame: pl.DataFrame

    @cached_property
    def starts(self) -> np.ndarray:
        return np.flatnonzero(self.frame[FIRST].to_numpy())

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts, append=len(self.frame))

    @cached_property
    def slots(self) -> np.ndarray:
        return slots_of_rows(self.lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def per_page(self, key: str) -> np.ndarray:
        return self.frame[key].gather(self.starts).to_numpy()

    def spread(self, per_page: np.ndarray) -> np.ndarray:
        return np.repeat(per_page, self.lengths, axis=0)

    def numbers(self, name: str | None) -> np.ndarray:
        """A number column, with NaN where it is missing or was not read."""
        series = self.frame.get_column(f"number:{name}", default=None)
        return np.full(len(self.frame), np.nan) if series is None else series.to_numpy()

    def shoppers(self, config: Config) -> np.ndarray:
        """Per page, the hash of its user, or else of its visitor. It is 0 for a guest with neither."""
        hashes = np.zeros(len(self), np.int64)
        for name in (config.columns.visitor, config.columns.user):
            if (column := self.frame.get_column(f"id:{name}", default=None)) is not None:
                ids = column.gather(self.starts)
                hashes = np.where(without_nobody(ids).is_null().to_numpy(), hashes, stable_hash(ids))
        return hashes

    def units(self, config: Config) -> np.ndarray:
        """Per row, the hash of its page's shopper, or else of its page: the unit of folds and of resampling."""
        shoppers = self.shoppers(config)
        return self.spread(np.where(shoppers != 0, shoppers, self.per_page(HASH)))

    def select(self, chosen: np.ndarray) -> "Pages":
        return self if chosen.all() else Pages(self.frame.filter(self.spread(chosen)))

    def chunks(self, rows: int = CHUNK_ROWS) -> Iterator["Pages"]:
        cuts = self.starts[np.unique(self.starts // rows, return_index=True)[1]]
        for start, size in zip(cuts, np.diff(cuts, append=len(self.frame)), strict=True):
            yield Pages(self.frame.slice(start, size))


def to_pages(frame: pl.DataFrame, config: Config, origin: str, by: Sequence[str], within: Sequence[Column]) -> Pages:
    """Sort pages `by` some keys, and their rows by the columns `within`, then as they came."""
    page = page_column(config)
    frame = frame.sort([*by, page.key, *(column.key for column in within), ROW], nulls_last=True)
    ids = frame[page.key]
    check_page_sizes(ids, config, origin)
    return Pages(frame.with_columns(ids.ne_missing(ids.shift(1)).alias(FIRST)))


def shown_order(config: Config, order_leaks: bool = False) -> list[Column]:
    """The columns that order a page's rows. An order that gives the label away is replaced by that of the ids."""
    if order_leaks:
        return [item_column(config)]
    return [*position_columns(config), item_column(config)] if config.columns.position else []


def check_page_sizes(ids: pl.Series, config: Config, origin: str) -> None:
    if len(ids) <= limits.PAGE_ITEMS:
        return
    page, size = ids.alias("page").value_counts(sort=True).row(0)
    if size > limits.PAGE_ITEMS:
        raise DataError(
            f"{origin}, column '{config.columns.page}': page '{page}' has at least {size:,} rows, over the limit"
            f" of {limits.PAGE_ITEMS:,} items per page. Check that this column names one page view."
        )


class Log:
    """Reads a source once, and can then be iterated many times. Pages come by the hash of their id."""

    def __init__(self, source: Source, config: Config, columns: Sequence[Column], within: Sequence[Column]) -> None:
        self.origin = describe(source)
        self.rows = 0
        self._config = config
        self._within = within
        self._sorted = ExternalSort()
        page = page_column(config)
        self.reader = TypedReader(source, [page, item_column(config), *within, *columns], config.data.csv)
        for frame in self.reader:
            check_page_sizes(frame[page.key], config, self.origin)
            hashes = pl.Series(HASH, stable_hash(frame[page.key]))
            rows = pl.int_range(self.rows, self.rows + len(frame), eager=True)
            self._sorted.add(frame.with_columns(hashes, hashes.alias(KEY), rows.alias(ROW)))
            self.rows += len(frame)

    def __iter__(self) -> Iterator[Pages]:
        for frame in self._sorted:
            yield from to_pages(frame, self._config, self.origin, [KEY], self._within).chunks()
