"""Wrong prices, in a simulated shop whose prices run from 5 to 2,000; and what holding them costs a clean shop."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, Judge, kept, over_seeds, run_parts, shop, table
from benchmarks.quality_shops import DAYS, PAGES

_KEYS = ["page_id", "item_id"]
_LUXURY = 6  # times its neighbours' price
_LUXURY_ITEMS = 10


def _without_evidence(model: sr.Model) -> sr.Model:
    return sr.Model(replace(model.internal, price_evidence={}))


def _top_three_share(model: sr.Model, candidates: pl.DataFrame, marked: pl.DataFrame) -> float:
    return len(model.rank(candidates, 3).join(marked, _KEYS, "semi")) / len(marked)


@kept
def wrong_price_shares(seed: int) -> dict[str, list[float]]:
    """Each with the evidence, and without it. Ten best sellers get six times their price, in the log too."""
    folder = shop(PAGES, DAYS, "wide-prices", 0, seed)
    log = pl.read_parquet(folder / "train")
    best_sellers = log.group_by("item_id").agg(pl.sum("order")).sort("order", "item_id")["item_id"][-_LUXURY_ITEMS:]
    is_luxury = pl.col("item_id").is_in(best_sellers.implode())
    price = pl.col("price")
    luxury_price = pl.when(is_luxury).then(_LUXURY * price.median().over("page_id")).otherwise(price)
    config = sr.Config.load(folder / "config.yaml", [f"train.seed={seed}", "data.valid=null"])
    model = sr.train(config, log.with_columns(price=luxury_price))
    models = model, _without_evidence(model)

    candidates = pl.read_parquet(folder / "candidates.parquet").with_columns(price=luxury_price)
    worst = model.rank(candidates).group_by("page_id").agg(pl.col("item_id").last(), is_worst=True)
    marked = candidates.join(worst, _KEYS, "left", maintain_order="left")
    dearer = pl.Series(np.random.default_rng(0).choice([3, 7, 20], len(marked)))
    wrong_prices = {
        "9999": pl.lit(9_999.0),
        "in cents": 100 * price,
        "of a dearer category": price.median().over("page_id") * dearer,
    }
    found = {}
    for name, wrong in wrong_prices.items():
        changed = marked.with_columns(price=pl.when("is_worst").then(wrong).otherwise(price))
        found[f"the worst item, with a price {name}"] = [_top_three_share(own, changed, worst) for own in models]
    luxury = candidates.filter(is_luxury)
    found["an item that sells at six times its page's median"] = [
        _top_three_share(own, candidates, luxury) for own in models
    ]
    return found


def wrong_prices(seeds: Sequence[int] = HELD_OUT_SEEDS[:1]) -> None:
    results = [wrong_price_shares(seed) for seed in seeds]
    rows = [[name, *(f"{own:.1%}" for own in np.mean([own[name] for own in results], 0))] for name in results[0]]
    table("Pages on which it is among the top three", ["", "slaterank", "without the evidence"], rows)


@kept
def clean_loss(preset: str, seed: int) -> float:
    folder = shop(PAGES, DAYS, preset, 0, seed)
    judge = Judge(folder)
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]))
    return judge.gain_of(_without_evidence(model)) - judge.gain_of(model)


def clean_shops(seeds: Sequence[int] = HELD_OUT_SEEDS[:1]) -> None:
    presets = ("shop", "wide-prices", "rare-orders")
    rows = ([name, over_seeds([100 * clean_loss(name, seed) for seed in seeds], "{:.2f}")] for name in presets)
    table("What the evidence costs where all prices are right", ["shop", "points of true GMV"], rows)


if __name__ == "__main__":
    run_parts(__doc__, wrong_prices, clean_shops)
