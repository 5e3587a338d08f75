"""A simulated shop's day of traffic, written into a deployment as a team that serves by other means would write it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from slaterank import clock
from slaterank.io.output import write_table
from slaterank.model.model import Model
from slaterank.simulation import tables
from slaterank.simulation.truth import Truth
from slaterank.simulation.world import VARIANTS, World

_FIRST_DAY = clock.day_number(f"{tables.FIRST_DAY:%Y-%m-%d}")
SHORTLIST = 12  # as a deployment's server has it
_ORDER_HOURS = 3  # on average, from the click
_LATEST_ORDER_HOURS = 20


def day_name(day: int) -> str:
    """Of a simulated day, which counts from 0."""
    return clock.day_name(_FIRST_DAY + day)


def night_of(day: int) -> float:
    """Two in the morning, in seconds since 1970."""
    return (_FIRST_DAY + day) * clock.DAY_SECONDS + 2 * 3_600


@dataclass
class Traffic:
    day: int
    rows: pl.DataFrame  # as shown, with the true `click` and `order`
    clicks: pl.DataFrame
    orders: pl.DataFrame  # they name no page, and many come on the next day

    def write(self, deployment: Path) -> None:
        """Events go to the day on which they arrive."""
        name = day_name(self.day)
        write_table([self.rows.drop("click", "order")], deployment / "served" / name / "pages.parquet")
        for label, events in (("click", self.clicks), ("order", self.orders)):
            for (arrival,), of_day in events.group_by(pl.col("time").dt.date().alias("day"), maintain_order=True):
                write_table([of_day], deployment / "events" / label / str(arrival) / f"of-{name}.parquet")


def visit(
    world: World,
    model: Model | None,
    day: int,
    pages: int,
    explore: float = 0.05,
    switching: float = 0,
    other: tuple[str, Model] | None = None,
) -> Traffic:
    """Half of the shoppers get the model's pages, and the rest the live order, or those of the `other` arm.

    A share `switching` of the buyers take another variant.
    """
    rng = np.random.default_rng([world.seed, 5, day])
    offers = tables.traffic(world, rng, day, pages, f"d{day}", logged=False)
    shopper = "visitor_id" if "visitor_id" in offers else "user_id"
    is_treated = (pl.col(shopper) // 3 % 2 == 0) & (model is not None)
    control = other[0] if other else "old"
    offers = offers.with_columns(arm=pl.when(is_treated).then(pl.lit("main")).otherwise(pl.lit(control)))
    ranked = offers.filter(arm="old").select("page_id", "item_id", rank="upstream_rank")
    for arm, of_arm in [("main", model), *([other] if other else [])]:
        if of_arm and len(treated := offers.filter(arm=arm)):
            model_pages = of_arm.rank(treated, world.size.page, shortlist=SHORTLIST)
            ranked = pl.concat([ranked, model_pages[ranked.columns]], how="vertical_relaxed")
    truth = Truth(world, offers)
    ranked = truth.on_page(ranked).sort("page_id", "rank")
    shuffled_pages = offers["page_id"].unique(maintain_order=True).filter(rng.random(pages) < explore)
    is_shuffled = pl.col("page_id").is_in(shuffled_pages.implode())
    ranked = ranked.with_columns(shuffled=is_shuffled, noise=rng.random(len(ranked)))
    shuffled_rank = pl.col("noise").rank("ordinal").over("page_id")
    ranked = ranked.with_columns(rank=pl.when("shuffled").then(shuffled_rank).otherwise("rank")).drop("noise")
    rows = truth.outcomes(ranked, rng).rename({"rank": "position"})
    rows = rows.join(offers, ["page_id", "item_id"], maintain_order="left")

    keys = [name for name in ("user_id", "visitor_id", "item_id") if name in rows]
    clicks = rows.filter("click").select("page_id", *keys, pl.col("time") + pl.duration(seconds=20))
    bought = rows.filter("order")
    seconds = 60 + (3_600 * rng.exponential(_ORDER_HOURS, len(bought)).clip(max=_LATEST_ORDER_HOURS)).astype(int)
    item = bought["item_id"].to_numpy()
    other_variant = item - item % VARIANTS + (item + 1) % VARIANTS
    orders = bought.select(*keys, pl.col("time") + pl.duration(seconds=pl.lit(seconds)), amount="price").with_columns(
        item_id=np.where(rng.random(len(item)) < switching, other_variant, item),
        order_id=pl.format(f"o{day}-{{}}", pl.int_range(pl.len())),
    )
    return Traffic(day, rows, clicks, orders)
