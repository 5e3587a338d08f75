"""The slices of `--by`: a column's values or, for a number with many, its deciles."""

import unicodedata
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import polars as pl

from slaterank import limits
from slaterank.errors import BadValue, DataError
from slaterank.features.catalogue import Catalogue
from slaterank.features.hashing import hash_ids
from slaterank.io.cast import raw_column
from slaterank.io.cells import to_id
from slaterank.io.columns import Column
from slaterank.io.notation import Notation, to_number
from slaterank.logs.pages import Pages

MISSING_SLICE = "(missing)"
_BINS = 10
_SAMPLE_ROWS = 200_000


def slice_key(name: str) -> str:
    """Names that differ only in letter case or in Unicode form are one slice."""
    return unicodedata.normalize("NFC", name).casefold()


def slice_column(name: str, catalogue: Catalogue | None) -> Column:
    return raw_column(name, optional=catalogue is not None and catalogue.key_of(name) is not None)


class Slices:
    """`names[0]` is the whole log."""

    def __init__(self, by: str | None, item_key: str, catalogue: Catalogue | None, log: Iterable[Pages]) -> None:
        self._by = by
        self._item_key = item_key
        self._catalogue = catalogue
        self.names = ["all"]
        self._edges = np.zeros(0)
        self._index = dict[str, int]()
        if by is None:
            return
        spellings: dict[str, str] = {}
        sample: list[str] = []
        for values in map(self._values, log):
            sample += values.head(max(0, _SAMPLE_ROWS - len(sample))).drop_nulls().to_list()
            for value in values.drop_nulls().unique().sort() if len(spellings) <= limits.SLICES else ():
                spellings[slice_key(value)] = min(value, spellings.get(slice_key(value), value))
        if len(spellings) > limits.SLICES:
            self._edges = np.unique(np.nanquantile(self._numbers(sample), np.linspace(0, 1, _BINS + 1)))
            self.names += [f"{low:.6g} to {high:.6g}" for low, high in pairwise(self._edges)]
        else:
            ordered = sorted(spellings.values())
            self._index = {slice_key(name): at for at, name in enumerate(ordered, 1)}
            self.names += [f"{by}=all" if name == "all" else unicodedata.normalize("NFC", name) for name in ordered]
        self._missing = len(self.names)

    def of(self, pages: Pages) -> np.ndarray:
        if self._by is None:
            return np.zeros(len(pages.frame), int)
        coded = self._values(pages).to_arrow().dictionary_encode()
        distinct = coded.dictionary.to_pylist()
        if len(self._edges):
            numbers = self._numbers(distinct)
            slices = np.where(np.isnan(numbers), self._missing, 1 + self._edges[1:-1].searchsorted(numbers, "right"))
        else:
            slices = np.array([self._index[slice_key(value)] for value in distinct], int)
        of_row = np.append(slices, self._missing)[coded.indices.fill_null(-1).to_numpy()]
        if (of_row == self._missing).any():
            self.names[self._missing :] = [MISSING_SLICE]
        return of_row

    def _values(self, pages: Pages) -> pl.Series:
        logged = self._texts(pages.frame[f"raw:{self._by}"])
        if self._catalogue is None or not logged.null_count() or not (key := self._catalogue.key_of(self._by or "")):
            return logged
        rows = self._catalogue.rows_of(hash_ids(pages.frame[self._item_key].to_list()))
        return logged.fill_null(self._texts(pl.Series(self._catalogue.take(key, rows))))

    def _texts(self, series: pl.Series) -> pl.Series:
        """A list is sliced by its first value."""
        cells = (series.list.first() if isinstance(series.dtype, pl.List) else series).to_list()
        try:
            known = {cell: to_id(cell) for cell in set(cells)}
        except (BadValue, TypeError):
            raise DataError(f"--by {self._by}: its values cannot name slices. Choose a category or a number.") from None
        return pl.Series([known[cell] for cell in cells], dtype=pl.String)

    def _numbers(self, texts: list[str]) -> np.ndarray:
        try:
            return np.array([to_number(text, Notation()) for text in texts])
        except BadValue:
            raise DataError(
                f"--by {self._by}: over the limit of {limits.SLICES} values. Slice by a coarser column."
            ) from None
