"""By true money: wrong prices, the learned revenue, and a weight on margin."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, SHORTLIST, Judge, shop, with_rank
from benchmarks.results import Case, Tables, kept, over_seeds, table
from benchmarks.shops import DAYS, PAGES
from slaterank.corrections.prices import Prices
from slaterank.corrections.revenue import RevenueFactors

_SEEDS = HELD_OUT_SEEDS[:1]
_KEYS = ["page_id", "item_id"]
_LUXURY = 6  # times its neighbours' price
_LUXURY_ITEMS = 10


def _with(model: sr.Model, **corrections: object) -> sr.Model:
    return sr.Model(replace(model.internal, corrections=replace(model.internal.corrections, **corrections)))


def _without_evidence(model: sr.Model) -> sr.Model:
    return _with(model, prices=Prices())


def _top_three_share(model: sr.Model, candidates: pl.DataFrame, marked: pl.DataFrame) -> float:
    return len(model.rank(candidates, 3, shortlist=SHORTLIST).join(marked, _KEYS, "semi")) / len(marked)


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
    worst = model.rank(candidates, shortlist=SHORTLIST).group_by("page_id").agg(pl.col("item_id").last(), is_worst=True)
    marked = candidates.join(worst, _KEYS, "left", maintain_order="left")
    dearer = pl.Series(np.random.default_rng(0).choice([3, 7, 20], len(marked)))
    wrong_prices = {
        "of 9999": pl.lit(9_999.0),
        "in cents": 100 * price,
        "of 3 to 20 times its page's median": price.median().over("page_id") * dearer,
    }
    found = {}
    for name, wrong in wrong_prices.items():
        changed = marked.with_columns(price=pl.when("is_worst").then(wrong).otherwise(price))
        found[f"the worst item, with a price {name}"] = [_top_three_share(each, changed, worst) for each in models]
    luxury = candidates.filter(is_luxury)
    found["an item that sells at six times its page's median"] = [
        _top_three_share(each, candidates, luxury) for each in models
    ]
    return found


@kept
def money_gains(seed: int) -> dict[str, dict[str, float]]:
    folder = shop(PAGES, DAYS, "returns", 0.05, seed)
    model = sr.train(sr.Config.load(folder / "config.yaml", [f"train.seed={seed}"]))
    models = {
        "the price": _with(model, revenue=RevenueFactors()),
        "`columns.revenue`": model,
        "that, and a weight of 3 on margin": with_rank(model, value={"gmv": 1, "margin": 3}),
        "`columns.revenue`, with every price believed": _without_evidence(model),
    }
    judge = Judge(folder)
    return {name: judge.gains_of(each) for name, each in models.items()}


def cases() -> list[Case]:
    return [partial(measure, seed) for seed in _SEEDS for measure in (wrong_price_shares, money_gains)]


def tables() -> Tables:
    shares = [wrong_price_shares(seed) for seed in _SEEDS]
    gains = [money_gains(seed) for seed in _SEEDS]
    price_rows = [
        [name, *(over_seeds([of_seed[name][at] for of_seed in shares], "{:.1%}") for at in (0, 1))]
        for name in shares[0]
    ]
    money_rows = [
        [name, *(over_seeds([of_seed[name][measure] for of_seed in gains]) for measure in ("revenue", "margin"))]
        for name in gains[0]
    ]
    return {
        "prices": table(
            ["pages on which it is in the top three", "slaterank", "if every price is believed"], price_rows
        ),
        "revenue": table(["pages built by", "true net revenue over the live order", "true margin"], money_rows),
    }
