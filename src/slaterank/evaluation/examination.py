"""Each slot's examination rate θ, as a log's shuffled rows show it, with its resampled values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slaterank.config import Config
from slaterank.corrections.resampling import BUCKETS, DRAWS, resampling
from slaterank.logs.labels import Targets, row_weights
from slaterank.logs.pages import Pages
from slaterank.logs.positions import SURFACES, ShuffleCounts, answer_lengths, first_slots, shuffled_rows, surfaces_of

_NEARLY_ALL = 0.99
_FLAT = 0.9  # on real pages, the lower half is examined far less than this
_FEWEST_CLICKS_A_SLOT = 5  # with fewer, some slots have none, and resampling cannot see their noise


@dataclass
class LiftScope:
    """Which rows the lift may move. The surfaces' slots are numbered one run after another."""

    position_base: int | None
    is_covered: np.ndarray  # per slot. Each run's last value stands for all further slots
    on_shuffled_pages: bool
    surfaces: Sequence[str] = ()  # that have a run of their own. All other pages share the first

    @property
    def run_length(self) -> int:
        return len(self.is_covered) // (1 + len(self.surfaces))

    def slots(self, pages: Pages, config: Config, places: np.ndarray | None = None) -> np.ndarray:
        """Of the rows as logged, or in those `places` on their pages."""
        slots_above = pages.spread(first_slots(pages, config, self.position_base))
        slots = slots_above + (pages.slots if places is None else places)
        slots = slots.clip(0, self.run_length - 1)
        for name, is_on_it in surfaces_of(pages, config).items() if self.surfaces else ():
            if name in self.surfaces:
                slots += is_on_it * self.run_length * (1 + self.surfaces.index(name))
        return slots

    def first_covered_slots(self) -> np.ndarray:
        """For each slot, the first covered one of its run."""
        runs = self.is_covered.reshape(-1, self.run_length)
        return (runs.argmax(axis=1) + self.run_length * np.arange(len(runs))).repeat(self.run_length)

    def pages(self, pages: Pages, config: Config) -> np.ndarray:
        return ~np.logical_or.reduceat(shuffled_rows(pages, config), pages.starts) | self.on_shuffled_pages

    def covers(self, slots: np.ndarray) -> np.ndarray:
        return self.is_covered.take(slots, mode="clip")


@dataclass
class Examination:
    scope: LiftScope
    rates: np.ndarray  # [1 + DRAWS, slots]: θ, and 1 where it is unknown. The last value goes on
    clicks: float | None  # on shuffled rows; None if the user gave θ

    @cached_property
    def log_deviations(self) -> np.ndarray:
        """[1 + DRAWS, slots]: how far each draw's log θ is from their mean. The first row is zero."""
        drawn = np.log(self.rates[1:])
        return np.vstack([np.zeros(drawn.shape[1]), drawn - drawn.mean(axis=0)])

    def ratios(self, new_slots: np.ndarray, old_slots: np.ndarray) -> np.ndarray:
        """[1 + DRAWS, rows]: θ(new) / θ(old), and its draws.

        Noise in θ raises the mean of a ratio, as for a log-normal variable, and that is taken out. The draws are linear
        in log θ (the delta method). Ratios of resampled counts would have long tails, and give too wide an interval.
        """
        last = self.rates.shape[1] - 1
        new_slots = new_slots.clip(0, last)
        old_slots = old_slots.clip(0, last)
        deviations = self.log_deviations[:, new_slots] - self.log_deviations[:, old_slots]
        inflation = np.exp(deviations[1:].var(axis=0) / 2)
        return self.rates[0, new_slots] / self.rates[0, old_slots] / inflation * (1 + deviations)

    def of_slots(self, slots: np.ndarray) -> np.ndarray:
        """θ, or NaN where no shuffle covers the slot."""
        return np.where(self.scope.covers(slots), self.rates[0].take(slots, mode="clip"), np.nan)

    def curves(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Per surface, its covered slots and their rates [1 + DRAWS, slots]. The first run has no name."""
        length = self.scope.run_length
        covered = map(np.flatnonzero, self.scope.is_covered.reshape(-1, length))
        runs = enumerate(zip(("", *self.scope.surfaces), covered, strict=True))
        return {name: (slots, self.rates[:, run * length + slots]) for run, (name, slots) in runs if len(slots)}

    @property
    def has_few_clicks(self) -> bool:
        return self.clicks is not None and self.clicks < _FEWEST_CLICKS_A_SLOT * self.scope.is_covered.sum()

    @property
    def is_flat(self) -> bool:
        """Whether the lower half of the covered slots is examined about as much as the upper half, beyond noise."""
        for slots, rates in self.curves().values():
            half = -(-len(slots) // 2)
            if np.quantile(rates[:, -half:].mean(axis=1) / rates[:, :half].mean(axis=1), 0.025) <= _FLAT:
                return False
        return True


def estimate_examination(log: Iterable[Pages], config: Config, position_base: int | None) -> Examination | None:
    """From the log's shuffled rows, or else from the config."""
    counts: dict[str, ShuffleCounts] = {}  # per surface. Pages without one count under ""
    shuffled_pages = movable_pages = 0
    for pages in log if config.columns.shuffled else ():
        shuffled = shuffled_rows(pages, config)
        slots = pages.slots + pages.spread(first_slots(pages, config, position_base))
        clicks = Targets(config).logged(pages)[:, 0] * row_weights(pages, config)
        buckets = pages.units(config) % BUCKETS
        surfaces = surfaces_of(pages, config)
        surfaces = {name: rows for name, rows in surfaces.items() if name in counts or len(counts) <= SURFACES}
        has_none = ~np.any([np.zeros_like(shuffled), *surfaces.values()], axis=0)
        for name, rows in {"": has_none, **surfaces}.items():
            found = ShuffleCounts.count(slots, answer_lengths(pages), shuffled & rows, clicks, buckets, BUCKETS)
            counts[name] = counts[name] + found if name in counts else found
        shuffled_pages += int(np.logical_or.reduceat(shuffled, pages.starts).sum())
        movable_pages += int((pages.lengths > 1).sum())
    all_shuffled = shuffled_pages >= _NEARLY_ALL * movable_pages > 0
    if measured := _measured(counts, position_base, all_shuffled):
        return measured
    if given := config.model.position_bias:
        rates = np.tile(np.array(given) / given[0], (1 + DRAWS, 1))
        return Examination(LiftScope(position_base, np.ones(len(given), bool), all_shuffled), rates, None)
    return None


def _measured(counts: dict[str, ShuffleCounts], position_base: int | None, all_shuffled: bool) -> Examination | None:
    covered = {name: each.covered_slots() if each.clicks.any() else np.zeros(0, int) for name, each in counts.items()}
    if not any(map(len, covered.values())):
        return None
    run_length = max(slots.max(initial=0) for slots in covered.values()) + 2
    rates = np.ones((1 + DRAWS, len(counts) * run_length))
    is_covered = np.zeros(rates.shape[1], bool)
    for run, (name, of_surface) in enumerate(counts.items()):
        if len(slots := run * run_length + covered[name]):
            draws = (resampling() @ of_surface.clicks.reshape(BUCKETS, -1)).reshape(-1, *of_surface.pages.shape)
            rates[:, slots] = ShuffleCounts(draws, of_surface.pages).examination()
            is_covered[slots] = True
    scope = LiftScope(position_base, is_covered, all_shuffled, list(counts)[1:])
    return Examination(scope, rates, float(sum(each.clicks.sum() for each in counts.values())))
