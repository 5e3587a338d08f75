"""Where a log's rows stood: their true slots, and how often each slot is examined."""

from dataclasses import dataclass

import numpy as np

from slaterank import limits
from slaterank.config import Config
from slaterank.logs.pages import Pages, page_of_rows
from slaterank.logs.roles import SHUFFLE_SET

EXAMINED_SLOTS = 100  # examination rates are estimated for so many slots at most
SURFACES = 16  # and for so many surfaces. Any others share the common curve
_PSEUDO_CLICKS = 0.5  # per slot, so that a slot without a click has a rate above 0
_COVERING_SHARE = 0.02  # of the pages that shuffled the commonest slot, and at least so many:
_COVERING_PAGES = 3


def first_slots(pages: Pages, config: Config, base: int | None) -> np.ndarray:
    """Per page, how many slots lie above its top row: 24 for page two of a result list of 24.

    `base` is the position that the log gives the very first slot. With None, every page starts at the top.
    """
    if base is None:
        return np.zeros(len(pages), np.int64)
    starts, is_later, is_clear = page_start_positions(pages, config)
    return np.where(is_later & is_clear, np.nan_to_num(starts) - base, 0).clip(0, limits.PAGE_ITEMS).astype(np.int64)


def page_start_positions(pages: Pages, config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per page: its smallest position; whether that is below the top; and whether its positions count slots.

    Whole numbers with few gaps count slots. Others, such as pixel offsets, only order the rows.
    """
    positions = pages.numbers(config.columns.position)
    starts, ends = np.fmin.reduceat(positions, pages.starts), np.fmax.reduceat(positions, pages.starts)
    is_clear = (starts % 1 == 0) & (ends - starts < 2 * pages.lengths)
    return starts, starts > 1, is_clear


def count_top_positions(pages: Pages, config: Config) -> np.ndarray:
    """How many pages start at position 0, and how many at 1."""
    starts, _, _ = page_start_positions(pages, config)
    return np.array([(starts == 0).sum(), (starts == 1).sum()])


def position_base(top_positions: np.ndarray) -> int | None:
    """The position of the very first slot, by the vote of `count_top_positions`."""
    return int(top_positions.argmax()) if top_positions.any() else None


def shuffled_rows(pages: Pages, config: Config) -> np.ndarray:
    return pages.numbers(config.columns.shuffled) > 0


def surfaces_of(pages: Pages, config: Config) -> dict[str, np.ndarray]:
    """The rows of each of the commonest surfaces."""
    values = pages.frame.get_column(f"id:{config.columns.surface}", default=None)
    if values is None:
        return {}
    values = values.cast(str)
    commonest = values.drop_nulls().value_counts(sort=True).to_series()[:SURFACES]
    return {name: values.eq_missing(name).to_numpy() for name in commonest.sort()}


def answer_lengths(pages: Pages) -> np.ndarray:
    """The rows of each answer. A page that was served in several has a shuffle of its own in each."""
    sets = np.nan_to_num(pages.numbers(SHUFFLE_SET))
    opens_answer = (pages.slots == 0) | (sets != np.roll(sets, 1))
    return np.diff(np.flatnonzero(opens_answer), append=len(sets))


@dataclass
class ShuffleCounts:
    """What shuffled rows say of position bias. Within a page's shuffled set, every slot gets the same items.

    So `clicks[k, j]`, the clicks in slot k on pages that also shuffled slot j, is to `clicks[j, k]` as θ(k) is to θ(j).
    Each page counts by one over the size of its set. Leading axes, if any, are resampling buckets or draws.
    """

    clicks: np.ndarray  # [..., slots, slots]
    pages: np.ndarray  # [slots, slots]: how many pages shuffled both

    @classmethod
    def of_lists(cls, clicks: list[list[float]], pages: list[list[float]]) -> "ShuffleCounts":
        return cls(*(np.array(rows, float).reshape(len(rows), len(rows)) for rows in (clicks, pages)))

    @classmethod
    def count(
        cls,
        slots: np.ndarray,
        lengths: np.ndarray,
        shuffled: np.ndarray,
        clicks: np.ndarray,
        buckets: np.ndarray | None = None,
        bucket_count: int = 1,
    ) -> "ShuffleCounts":
        rows = np.flatnonzero(shuffled & (slots < EXAMINED_SLOTS))
        size = int(slots[rows].max(initial=-1)) + 1
        page = np.unique(page_of_rows(lengths)[rows], return_inverse=True)[1]
        members = np.zeros((page.max(initial=-1) + 1, size))
        members[page, slots[rows]] = 1
        shares = members / members.sum(axis=1, keepdims=True)
        clicked = clicks[rows] > 0
        bucket = np.zeros(clicked.sum(), int) if buckets is None else buckets[rows[clicked]]
        table = np.zeros((bucket_count, size, size))
        np.add.at(table, (bucket, slots[rows[clicked]]), shares[page[clicked]] * clicks[rows[clicked], None])
        return cls(table[0] if buckets is None else table, members.T @ members)

    def __add__(self, other: "ShuffleCounts") -> "ShuffleCounts":
        return ShuffleCounts(add_padded(self.clicks, other.clicks), add_padded(self.pages, other.pages))

    def __mul__(self, weight: float) -> "ShuffleCounts":
        return ShuffleCounts(weight * self.clicks, weight * self.pages)

    def covered_slots(self) -> np.ndarray:
        """The largest set of slots that shuffles connect with each other. Only their rates can be compared."""
        shuffles = self.pages.diagonal()
        commonest = shuffles.max(initial=0)
        is_often = shuffles >= max(_COVERING_SHARE * commonest, min(_COVERING_PAGES, commonest))  # not one long page
        reach = (self.pages > 0) & is_often & is_often[:, None]
        for _ in range(max(1, len(reach)).bit_length()):
            reach = reach @ reach
        sizes = reach.sum(axis=1)
        return np.flatnonzero(reach[sizes.argmax()]) if sizes.max(initial=0) > 1 else np.zeros(0, int)

    def examination(self) -> np.ndarray:
        """[..., covered slots]: θ, relative to the first of them. It balances the clicks exchanged between slots."""
        covered = self.covered_slots()
        pages = self.pages[np.ix_(covered, covered)]
        flows = self.clicks[..., covered[:, None], covered] + _PSEUDO_CLICKS * pages / pages.sum(axis=1, keepdims=True)
        system = flows - np.eye(len(covered)) * flows.sum(axis=-2, keepdims=True)
        first = np.eye(len(covered))[0]
        system[..., 0, :] = first
        return np.linalg.solve(system, first)


def add_padded(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The sum of two arrays, where each counts as zero beyond its own shape."""
    total = np.zeros(np.maximum(one.shape, other.shape), np.result_type(one, other))
    for part in (one, other):
        total[tuple(map(slice, part.shape))] += part
    return total
