"""Days of a shop whose arms change nothing. They are joined and checked, and nothing is trained on them."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

import slaterank as sr
from slaterank.config import parse_config
from tests.deployment.shop import name, write_events

ITEMS = pl.DataFrame({"item": range(60), "brand": [f"b{at % 6}" for at in range(60)]})
CONFIG = """
columns: {page: page, item: item, position: position, user: user, time: time, price: price}
labels: [click, order]
groups:
  item: {brand: category, price: number}
  cross: {match: number}
  context: {device: category}
model: {width: 8, layers: 0}
train: {epochs: 1}
"""
IS_MAIN = pl.col("arm") == "main"


def config(*overrides):
    return parse_config(CONFIG, "the shop", overrides)


def usual_day(day, pages=600, users=4_000, main_share=0.5, order_rate=0.25, size=8):
    rng = np.random.default_rng([1, day])
    user = rng.integers(users, size=pages)
    items = rng.random((pages, len(ITEMS))).argsort(axis=1)[:, :size]
    match = rng.random(items.shape).round(3)
    clicks = rng.random(items.shape) < np.arange(1, size + 1) ** -0.3 / (1 + np.exp(3.2 - 3 * match))
    per_page = {
        "page": [f"{day}-{at}" for at in range(pages)],
        "user": [f"u{at}" for at in user],
        "time": [datetime(2026, 1, 1) + timedelta(day + at / pages) for at in range(pages)],
        "device": np.where(user % 5 < 2, "app", "web"),
        "arm": np.where(np.random.default_rng(0).random(users)[user] < main_share, "main", "old"),
    }
    per_row = {"item": items, "price": 10.0 + items, "match": match, "click": clicks.astype(int)}
    per_row |= {"position": np.tile(np.arange(size) + 1, (pages, 1)), "luck": rng.random(items.shape)}
    frame = pl.DataFrame(per_page)[np.arange(pages).repeat(size)]
    frame = frame.with_columns(**{key: values.ravel() for key, values in per_row.items()})
    return frame.with_columns(order=pl.col("click") * (pl.col("luck") < order_rate))


def without_orders(log, where, share=1.0):
    """`share` of them go."""
    is_lost = where & (pl.col("luck").hash() % 1_000 < 1_000 * share)
    return log.with_columns(order=pl.col("order") * ~is_lost)


def write(folder, day, log, labels=("click", "order")):
    (served := folder / "served" / name(day)).mkdir(parents=True, exist_ok=True)
    log.drop(*labels, "luck", "amount", strict=False).write_parquet(served / "pages.parquet")
    for label in labels:
        amount = [pl.col("amount" if "amount" in log else "price").alias("amount")] * (label == "order")
        write_events(folder, label, log.filter(pl.col(label) == 1).select("page", "user", "item", "time", *amount), day)


class Shop:
    """`nights` takes the next days, from the day 5 on."""

    def __init__(self, folder, set_clock):
        self.folder = folder
        self.next_day = 5
        self._set_clock = set_clock

    def nights(self, *logs, **options):
        for log in logs:
            write(self.folder, self.next_day, log(self.next_day), **options)
            self.next_day += 1
        self._set_clock(self.next_day + 1.04)
        return sr.daily(self.folder)

    def status(self):
        """With a few pages on the day that has not closed yet."""
        (served := self.folder / "served" / name(self.next_day)).mkdir(parents=True, exist_ok=True)
        usual_day(self.next_day, 5).drop("click", "order", "luck").write_parquet(served / "pages.parquet")
        return sr.status(self.folder)
