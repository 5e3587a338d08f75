"""Counts that show whether a log's pages, positions and labels are what the config says, and the warnings from them."""

import logging
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from slaterank.config import Config
from slaterank.errors import DataError
from slaterank.logs.labels import Targets
from slaterank.logs.pages import Pages
from slaterank.logs.positions import page_start_positions, shuffled_rows

log = logging.getLogger(__name__)

_FEWEST_PAGES = 10  # fewer pages than this can be sorted by their label by chance
_NEARLY_ALL = 0.95


@dataclass
class Audit:
    config: Config
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, pages: Pages) -> None:
        self.counts.update(rows=len(pages.frame), pages=len(pages), one_row_pages=int((pages.lengths == 1).sum()))
        self._count_labels(pages)
        self._count_upstream_order(pages)
        if self.config.columns.position:
            self._count_positions(pages)

    @property
    def order_leaks(self) -> bool:
        """Whether the rows were sorted by a label after the fact."""
        return any(
            (mixed := self.counts[f"mixed {label}"]) >= _FEWEST_PAGES
            and self.counts[f"{end} {label}"] >= _NEARLY_ALL * mixed
            for label in self.config.labels
            for end in ("top", "bottom")
        )

    @property
    def in_upstream_order(self) -> bool:
        """Whether the slot and the upstream rank are one and the same, so that their effects cannot be told apart."""
        return self.counts["neighbours in order"] >= _NEARLY_ALL * self.counts["ranked neighbours"] > 0

    def refuse_unshown_rows(self, origin: str) -> None:
        """Rows without a position that hardly ever have a positive were never shown, and are no negatives."""
        counts = self.counts
        label = self.config.labels[0]
        found = counts["positive without a position"]
        shown_rate = (counts[f"positive {label}"] - found) / max(counts["rows"] - counts["no position"], 1)
        expected = counts["no position"] * shown_rate
        if expected >= _FEWEST_PAGES and found < expected / 10:
            raise DataError(
                f"{origin}: {counts['no position']:,} rows lack a position in '{self.config.columns.position}', and"
                f" only {found:,} of them have a {label}. So they seem to have been retrieved and not shown. Set"
                " data.skip_unshown: true, or give them their positions."
            )

    def report(self, origin: str) -> None:
        for finding in self.findings():
            log.warning(f"{origin}: {finding}")

    def findings(self) -> list[str]:
        counts = self.counts
        roles = self.config.columns
        found = []
        if counts["one_row_pages"] == counts["pages"] > 1:
            found.append(
                f"every page has one row, so there is nothing to rank. '{roles.page}' seems to name a row."
                " The page column must name one page view."
            )
        if counts["repeated positions"]:
            found.append(
                f"positions repeat on {counts['repeated positions']:,} pages of {counts['pages']:,}. '{roles.page}' may"
                " name a visit or a URL, which holds several page views. The page column must name one page view."
            )
        if counts["no position"]:
            found.append(
                f"{counts['no position']:,} rows lack a position in '{roles.position}', and go last on their pages."
            )
        return found + self._label_findings()

    def _label_findings(self) -> list[str]:
        counts = self.counts
        config = self.config
        found = []
        if counts["implied"]:
            found.append(
                f"{counts['implied']:,} rows have a later label without an earlier one, and count as having both."
                " A few are usual, such as orders whose click was lost. If there are many, check the order of the"
                f" labels ({', '.join(config.labels)}), or set model.funnel: false."
            )
        for label in (label for label in config.labels if label not in config.gains):
            if counts[f"positive {label}"] == counts["rows"]:
                found.append(f"the label '{label}' has no negative row. If it holds grades or stars, give it `gains`.")
            elif counts[f"fractional {label}"]:
                found.append(f"the label '{label}' holds fractions, which all count as 1. Give it `gains` to use them.")
        if self.order_leaks:
            cause = f"the position '{config.columns.position}'" if config.columns.position else "the row order"
            found.append(
                f"{cause} leaks the label, and gives it away: each page's positive rows stand together at one end."
                " Training does not learn from this order. Log each item's position as it was shown."
            )
        return found

    def _count_labels(self, pages: Pages) -> None:
        targets = Targets(self.config)
        positives = targets.positives(pages)
        self.counts["implied"] += int((positives != targets.logged(pages)).any(axis=1).sum())
        from_bottom = pages.spread(pages.lengths) - 1 - pages.slots
        for label, is_positive in zip(self.config.labels, positives[:, targets.first].T, strict=True):
            per_page = np.add.reduceat(is_positive, pages.starts, dtype=np.int64)
            mixed = (per_page > 0) & (per_page < pages.lengths)
            self.counts[f"mixed {label}"] += int(mixed.sum())
            self.counts[f"positive {label}"] += int(per_page.sum())
            self.counts[f"fractional {label}"] += int((pages.frame[f"label:{label}"].to_numpy() % 1 > 0).sum())
            for end, depth in (("top", pages.slots), ("bottom", from_bottom)):
                packed = np.add.reduceat(is_positive * depth, pages.starts) == per_page * (per_page - 1) // 2
                self.counts[f"{end} {label}"] += int((mixed & packed).sum())

    def _count_positions(self, pages: Pages) -> None:
        positions = pages.numbers(self.config.columns.position)
        repeats = np.append(False, positions[1:] == positions[:-1]) & (pages.slots > 0)
        _, is_later, is_clear = page_start_positions(pages, self.config)
        self.counts["repeated positions"] += int(np.logical_or.reduceat(repeats, pages.starts).sum())
        self.counts["no position"] += int(np.isnan(positions).sum())
        is_positive = Targets(self.config).positives(pages)[:, 0]
        self.counts["positive without a position"] += int(is_positive[np.isnan(positions)].sum())
        self.counts["later pages"] += int(is_later.sum())
        self.counts["unclear later pages"] += int((is_later & ~is_clear).sum())

    def _count_upstream_order(self, pages: Pages) -> None:
        shuffled = shuffled_rows(pages, self.config)
        self.counts["shuffled rows"] += int(shuffled.sum())
        steps = np.diff(pages.numbers(self.config.columns.upstream_rank))
        counted = (pages.slots[1:] > 0) & ~np.isnan(steps) & ~shuffled[1:] & ~shuffled[:-1]
        self.counts["ranked neighbours"] += int(counted.sum())
        self.counts["neighbours in order"] += int((steps[counted] > 0).sum())
