"""Writing the simulated shop's files, and grading pages built from them."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from slaterank.errors import ConfigError, DataError
from slaterank.io.atomic import write_bytes
from slaterank.io.output import write_table
from slaterank.io.storage import Place, remove_tree
from slaterank.simulation import tables
from slaterank.simulation.scenarios import SCENARIOS, shoppers_of
from slaterank.simulation.shoppers import Visits
from slaterank.simulation.world import Preset, World

MARKER = "shop.json"
_PAGES_AT_ONCE = 5_000


def simulate(
    out: Place, pages: int = 50_000, days: int = 30, preset: Preset = "shop", seed: int = 0, shuffled: float = 0
) -> None:
    """Write `pages` over `days` to train/, then a day each to valid, test and candidates, and a config for them."""
    if out.exists() and any(out.iterdir()) and not (out / MARKER).is_file():
        raise ConfigError(f"{out} is not empty and holds no simulated shop. Choose another --out.")
    if pages < days:
        raise ConfigError(f"--pages {pages} cannot fill --days {days}. Ask for more pages or fewer days.")
    world = World(preset, seed)
    write_bytes(out / MARKER, json.dumps({"preset": preset, "seed": seed}).encode() + b"\n")
    remove_tree(out / "train")

    def write(name: str, stream: int, day: int, count: int, logged: bool = True) -> None:
        rng = np.random.default_rng([seed, 2, stream, day])
        sizes = np.diff([*range(0, count, _PAGES_AT_ONCE), count])
        prefix = f"{'p' if logged else 'r'}{day}"
        parts = (
            tables.traffic(world, rng, day, size, f"{prefix}-{at}", logged, shuffled) for at, size in enumerate(sizes)
        )
        write_table(parts, out / name)

    for day in range(days):
        write(f"train/day-{day:03}.parquet", 0, day, pages // days + (day < pages % days))
    held_out = int(np.clip(pages // 10, 50, 5_000))
    write("valid.parquet", 0, days, held_out)
    write("test.parquet", 0, days + 1, held_out)
    write("candidates.parquet", 1, days + 1, min(held_out, 2_000), logged=False)
    write_table([tables.catalogue(world)], out / "items.parquet")
    roles = {"page": "page_id", "item": "item_id", "position": "position", "user": "user_id"}
    roles |= {"time": "time", "price": "price"}
    roles |= {"upstream_rank": "upstream_rank"} if preset in SCENARIOS or shuffled else {}
    roles |= {"shuffled": "shuffled"} if shuffled else {}
    config = {
        "data": {"train": "train", "valid": "valid.parquet", "items": "items.parquet"},
        "columns": roles,
        "labels": ["click", "order"],
        "groups": tables.groups(world),
        "model": {"width": 256 if preset == "reference" else 64},
    }
    write_bytes(out / "config.yaml", yaml.safe_dump(config, sort_keys=False, default_flow_style=None).encode())


class Truth:
    """The true rates behind `offers`: rows of a simulated shop's log or candidates, the same number per page."""

    def __init__(self, folder: Path, offers: pl.DataFrame) -> None:
        world = World(**json.loads((folder / MARKER).read_text()))
        self.page_size = world.size.page
        self._pages = offers["page_id"].unique(maintain_order=True)
        offers = self._in_page_order(offers)
        self._items = self._grid(offers["item_id"])
        day = self._grid((offers["time"] - tables.FIRST_DAY).dt.total_days())[:, 0]
        user, price, relevance = (self._grid(offers[name]) for name in ("user_id", "price", "relevance"))
        self.shoppers = shoppers_of(world, Visits(user[:, 0], day, self._items, price, relevance))

    def expected(self, ranked: pl.DataFrame, rank: str = "rank") -> dict[str, np.ndarray]:
        """True expected clicks, orders and GMV of each page in a table of `page_id`, `item_id` and `rank`."""
        return self.shoppers.expected(self._offers(ranked, rank))

    def outcomes(self, ranked: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
        """`ranked`, with what the shoppers happen to click and order."""
        click, order = self.shoppers.outcomes(self._offers(ranked, "rank"), rng)
        return self._in_page_order(ranked.sort("rank")).with_columns(click=click.ravel(), order=order.ravel())

    def _offers(self, ranked: pl.DataFrame, rank: str) -> np.ndarray:
        """[pages, slots]: which of its page's offers stands in each slot."""
        items = self._grid(self._in_page_order(ranked.sort(rank))["item_id"])
        matches = items[:, :, None] == self._items[:, None, :]
        if not matches.any(axis=2).all():
            raise DataError("A ranked item is not among its page's offers, so the pages are of other requests.")
        return matches.argmax(axis=2)

    def _in_page_order(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.sort(pl.col("page_id").cast(pl.Enum(self._pages)), maintain_order=True)

    def _grid(self, values: pl.Series) -> np.ndarray:
        return values.to_numpy().reshape(len(self._pages), -1)
