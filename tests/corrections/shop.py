"""A shop whose true probabilities are known. By default, nothing in it needs a correction."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

from slaterank.config import parse_config

ITEMS = 60
_WORLD = np.random.default_rng(0)
PRICES = _WORLD.lognormal(3, 0.6, ITEMS).round(2)
_APPEAL = _WORLD.normal(0, 0.5, ITEMS)
CONFIG = """
columns:
  {page: page, item: item, position: position, user: user, time: time, price: price, shuffled: shuffled,
   revenue: paid, upstream_rank: upstream_rank}
labels: [click, order]
groups:
  item: {item: category, brand: category, price: number}
  cross: {match: number}
  upstream: {upstream_rank: number}
model: {width: 8, heads: 2}
train: {epochs: 3}
"""


def config(*overrides):
    return parse_config(CONFIG, "the shop", overrides)


def day(number, pages, seed=0, size=6, shuffled=0.05, curve=None, competition=0, **columns):
    """The live ranker sorts by a noisy `match`. `curve` is the position bias."""
    rng = np.random.default_rng([seed, number, pages])
    items = rng.random((pages, ITEMS)).argsort(axis=1)[:, :size]
    match = rng.normal(size=items.shape)
    ranks = (-match - rng.normal(size=items.shape)).argsort(axis=1).argsort(axis=1)
    is_shuffled = rng.random((pages, 1)) < shuffled
    slots = np.where(is_shuffled, rng.random(items.shape).argsort(axis=1), ranks)
    relevance = 1 / (1 + np.exp(1.3 - match - _APPEAL[items]))
    rates = relevance * np.take(np.ones(size) if curve is None else curve, slots)
    rates /= np.maximum(rates.sum(axis=1, keepdims=True) / 0.5, 1e-9) ** competition
    clicks = rng.random(items.shape) < rates
    orders = clicks & (rng.random(items.shape) < 0.4)
    per_row = {
        "page": np.repeat([f"{seed}-{number}-{at}" for at in range(pages)], size),
        "user": rng.integers(50_000, size=pages).repeat(size),
        "item": items,
        "brand": items % 5,
        "price": PRICES[items],
        "match": match,
        "position": slots + 1,
        "upstream_rank": ranks + 1,
        "shuffled": is_shuffled.repeat(size),
        "click": clicks,
        "order": orders,
        "paid": orders * PRICES[items] * rng.choice([1, 1, 2], items.shape),
        "relevance": relevance,
    }
    frame = pl.DataFrame({name: np.ravel(values) for name, values in per_row.items()})
    constants = {name: pl.lit(value) for name, value in columns.items()}
    return frame.with_columns(time=datetime(2026, 1, 1, 12) + timedelta(number), **constants).sort("page", "position")


def true_gmv(model, candidates, page_size):
    page = model.rank(candidates, page_size).join(candidates, ["page", "item"])
    return (page["relevance"] * page["price"]).sum()
