"""A small shop's event tables. Clicks name their page. Orders have only a user, an item and a time."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

START = datetime(2026, 3, 2, 7)


def event_tables(pages=40):
    """And the true log, in which no user sees an item twice within a day."""
    rng = np.random.default_rng(0)
    rows = []
    for page in range(pages):
        user = page % 8
        time = START + timedelta(seconds=page * 5_000 + int(rng.integers(1, 59)))
        for position in range(1, 5):
            item = 1 + (4 * (page // 8) + position + user) % 20
            click = rng.random() < 0.3
            order = click and rng.random() < 0.5
            rows.append((f"p{page}", f"u{user}", time, item, position, 5.25 + item, int(click), int(order)))
    names = ["page_id", "user_id", "time", "item_id", "position", "price", "click", "order"]
    log = pl.DataFrame(rows, names, orient="row")
    return log, {
        "pages": log.drop("click", "order"),
        "click": log.filter(click=1).select("page_id", "user_id", pl.col("time") + timedelta(seconds=9), "item_id"),
        "order": log.filter(order=1).select("user_id", pl.col("time") + timedelta(seconds=200), "item_id"),
    }
