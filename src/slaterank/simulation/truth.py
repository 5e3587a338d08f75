"""Grading pages by a simulated shop's true rates."""

import json
from pathlib import Path

import numpy as np
import polars as pl

from slaterank.errors import DataError
from slaterank.logs.pages import page_starts
from slaterank.simulation import tables, tastes
from slaterank.simulation.shoppers import Visits
from slaterank.simulation.world import World

MARKER = "shop.json"


def world_of(folder: Path) -> World:
    return World(**json.loads((folder / MARKER).read_text()))


class Truth:
    """The true rates behind `offers`: rows of a simulated shop's log or candidates."""

    def __init__(self, shop: Path | World, offers: pl.DataFrame) -> None:
        world = shop if isinstance(shop, World) else world_of(shop)
        self.page_size = world.size.page
        self._pages = offers["page_id"].unique(maintain_order=True)
        offers, rows, is_offered = self._on_grid(offers)
        self._items = offers["item_id"].to_numpy()[rows]
        day = (offers["time"] - tables.FIRST_DAY).dt.total_days().to_numpy()[rows[:, 0]]
        shopper = "visitor_id" if "visitor_id" in offers else "user_id"
        user, price, relevance = (offers[name].to_numpy()[rows] for name in (shopper, "price", "relevance"))
        has_tastes = world.preset == "tastes"
        wanted = tastes.wanted_categories(world, offers["query"].gather(rows[:, 0])) if has_tastes else None
        visits = Visits(user[:, 0], day, self._items, price, relevance, is_offered, wanted)
        self.shoppers = tables.shoppers_of(world, visits)
        self.page_sizes = np.minimum(world.page_sizes(user[:, 0], day), is_offered.sum(axis=1))

    def on_page(self, ranked: pl.DataFrame, rank: str = "rank") -> pl.DataFrame:
        """The rows that fit on each request's page."""
        return ranked.filter(pl.col(rank) <= pl.col("page_id").replace_strict(self._pages, self.page_sizes))

    def expected(self, ranked: pl.DataFrame, rank: str = "rank") -> dict[str, np.ndarray]:
        """True expected clicks, orders and money of each page in a table of `page_id`, `item_id` and `rank`."""
        _, page, is_shown = self._offers(ranked, rank)
        return self.shoppers.expected(page, is_shown)

    def outcomes(self, ranked: pl.DataFrame, rng: np.random.Generator, rank: str = "rank") -> pl.DataFrame:
        """`ranked`, with what the shoppers happen to click and order."""
        ordered, page, is_shown = self._offers(ranked, rank)
        drawn = self.shoppers.outcomes(page, rng)
        return ordered.with_columns(**{name: outcome[is_shown] for name, outcome in drawn.items()})

    def _offers(self, ranked: pl.DataFrame, rank: str) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
        """The rows in order; which of its page's offers stands in each slot [pages, slots]; and which slots exist."""
        ordered, rows, is_shown = self._on_grid(ranked.sort(rank))
        matches = ordered["item_id"].to_numpy()[rows][:, :, None] == self._items[:, None, :]
        if not matches.any(axis=2).all():
            raise DataError("A ranked item is not among its page's offers, so the pages are of other requests.")
        return ordered, matches.argmax(axis=2), is_shown

    def _on_grid(self, frame: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
        """The frame by page, its rows as [pages, longest], and which cells are real. Padding repeats the last row."""
        page = frame["page_id"].cast(pl.Enum(self._pages)).to_physical().to_numpy().astype(np.int64)
        lengths = np.bincount(page)[:, None]
        places = np.arange(lengths.max())
        rows = page_starts(lengths[:, 0])[:, None] + np.minimum(places, lengths - 1)
        return frame[np.argsort(page, kind="stable")], rows, places < lengths
