"""Amazon Toys and Games, by the protocol of the S³-Rec paper. It is no impression log: the other items are drawn."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, guessed_config
from benchmarks.real_logs import DATA
from benchmarks.results import RUNS, Case, Tables, alone, kept, table

_HISTORY = 20
_TRAINING_ROWS = 5
_TEST_ROWS = 100
PUBLISHED = {"popularity": 0.162, "SASRec": 0.314, "S³-Rec, the paper's best": 0.363}


def write_pages(source: Path, folder: Path) -> None:
    """Each person's last item is tested, the one before it validates, and every earlier step is a training page."""
    rng = np.random.default_rng(0)
    lines = [list(map(int, line.split())) for line in (source / "Toys_and_Games.txt").read_text().splitlines()]
    tags = json.loads((source / "Toys_and_Games_item2attributes.json").read_text())
    all_items = np.array(sorted({item for _, *items in lines for item in items}))

    pages: dict[str, list[tuple]] = {"train": [], "valid": [], "test": []}
    for user, *items in lines:
        never_had = np.setdiff1d(all_items, items)
        for step in range(1, len(items)):
            part = {len(items) - 1: "test", len(items) - 2: "valid"}.get(step, "train")
            drawn = rng.choice(never_had, (_TEST_ROWS if part == "test" else _TRAINING_ROWS) - 1, replace=False)
            shown = rng.permutation([items[step], *drawn])
            history = items[max(0, step - _HISTORY) : step]
            pages[part].append((f"{user}-{step}", user, history, shown.tolist(), (shown == items[step]).tolist()))

    folder.mkdir(parents=True, exist_ok=True)
    for part, of_part in pages.items():
        frame = pl.DataFrame(of_part, ["page_id", "user_id", "bought_before", "item_id", "bought"], orient="row")
        frame = frame.explode("item_id", "bought").cast({"bought": pl.Int8})
        frame.with_columns(position=pl.int_range(1, pl.len() + 1).over("page_id")).write_parquet(
            folder / f"{part}.parquet"
        )
    attributes = [[f"a{tag}" for tag in of_item] for of_item in tags.values()]
    pl.DataFrame({"item_id": list(map(int, tags)), "tags": attributes}).write_parquet(folder / "items.parquet")


def ndcg_of(model: sr.Model, test: pl.DataFrame) -> float:
    ranked = model.rank(test.drop("position", "bought"), 10).join(test.filter(bought=1), ["page_id", "item_id"])
    return float((1 / np.log2(1 + ranked["rank"].to_numpy())).sum() / test["page_id"].n_unique())


@kept
def test_ndcg(seed: int) -> float:
    """On all the test users, with the config that `init` writes."""
    with alone(folder := RUNS / "toys"):
        if not (folder / "items.parquet").exists():
            write_pages(DATA / "toys", folder)
    model = sr.train(sr.Config.load(guessed_config(folder, "toys"), [f"train.seed={seed}"]))
    return ndcg_of(model, pl.read_parquet(folder / "test.parquet"))


def cases() -> list[Case]:
    return [partial(test_ndcg, HELD_OUT_SEEDS[0])]


def tables() -> Tables:
    rows = [[f"{name}, as published", f"{ndcg:.3f}"] for name, ndcg in PUBLISHED.items()]
    return {"toys": table(["ranker", "test NDCG@10"], [*rows, ["slaterank", f"{test_ndcg(HELD_OUT_SEEDS[0]):.3f}"]])}
