"""Labels and weights of pages, and what they reveal about the log."""

import logging
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from slaterank.config import Config
from slaterank.logs.pages import HASH, Pages

log = logging.getLogger(__name__)


def raw_labels(pages: Pages, config: Config) -> np.ndarray:
    return np.stack([pages.frame[f"label:{label}"].to_numpy() > 0 for label in config.labels], axis=1)


def labels(pages: Pages, config: Config) -> np.ndarray:
    """[rows, labels]. In a funnel a later label implies the earlier ones."""
    is_positive = raw_labels(pages, config)
    return np.logical_or.accumulate(is_positive[:, ::-1], axis=1)[:, ::-1] if config.model.funnel else is_positive


def weights(pages: Pages, config: Config) -> np.ndarray:
    name = config.columns.weight
    return pages.frame[f"label:{name}"].to_numpy() if name else np.ones(len(pages.frame))


def marks(pages: Pages, config: Config) -> np.ndarray:
    """A number per page by which a model knows it again: its id and items. Without a time, ids often start again in
    each file, so there the labels count too."""
    items = pages.frame[f"id:{config.columns.item}"].to_arrow().dictionary_encode()
    rows = np.array([crc32(text.encode()) for text in items.dictionary.to_pylist()])[items.indices.to_numpy()]
    if not config.columns.time:
        rows *= 1 + raw_labels(pages, config) @ 2 ** np.arange(len(config.labels))
    return pages.per_page(HASH) ^ np.add.reduceat(rows, pages.starts)


@dataclass
class Audit:
    """Counts the rows that the funnel changes, and watches for a row order that gives the label away."""

    config: Config
    implied: int = 0

    def __post_init__(self) -> None:
        self._sorted = np.zeros((3, len(self.config.labels)))  # mixed pages; positives first; positives last

    def add(self, pages: Pages) -> None:
        is_positive = labels(pages, self.config)
        self.implied += int((is_positive != raw_labels(pages, self.config)).any(axis=1).sum())
        positives = np.add.reduceat(is_positive, pages.starts, dtype=np.int64)
        mixed = (positives > 0) & (positives < pages.lengths[:, None])
        slots = pages.slots
        self._sorted[0] += mixed.sum(axis=0)
        for row, depth in ((1, slots), (2, pages.spread(pages.lengths) - 1 - slots)):
            packed = np.add.reduceat(is_positive * depth[:, None], pages.starts) == positives * (positives - 1) // 2
            self._sorted[row] += (mixed & packed).sum(axis=0)

    @property
    def order_leaks(self) -> bool:
        mixed, packed = self._sorted[0], self._sorted[1:].max(axis=0)
        return not self.config.columns.position and bool(((mixed >= 10) & (packed >= 0.95 * mixed)).any())

    def report(self, origin: str) -> None:
        if self.implied:
            log.warning(
                f"{origin}: {self.implied:,} rows have a later label without an earlier one, which it implies."
                f" If that is wrong, change the order of the labels ({', '.join(self.config.labels)})"
                " or set model.funnel: false."
            )
        if self.order_leaks:
            log.warning(
                f"{origin}: the row order leaks the label: there is no position column, and each page's positive rows"
                " stand together at one end. Training does not learn from this order. Add a position column."
            )
