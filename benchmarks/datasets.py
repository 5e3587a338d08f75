"""Logs that the benchmarks derive or simulate. Each is written once, to `runs/`."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.common import RUNS

SPLITS = ("train", "valid", "test")


def in_upstream_order(ranklens: Path) -> Path:
    """RankLens as a live ranker would have logged it: sorted by the click plus noise, which no column holds."""
    folder = RUNS / "ranklens-upstream"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(ranklens / "items.parquet", folder / "items.parquet")
    slots = pl.int_range(1, pl.len() + 1).over("page_id")
    for seed, split in enumerate(SPLITS):
        log = pl.read_parquet(ranklens / f"{split}.parquet")
        score = log["click"].to_numpy() + np.random.default_rng(seed).normal(0, 0.8, len(log))
        ordered = log.sort("page_id", pl.Series(-score))
        ordered.with_columns(position=slots, upstream_rank=slots).write_parquet(folder / f"{split}.parquet")
    return folder


def split_by_film(msrd: Path) -> Path:
    """MSRD split again, so that queries about one film stay together. A query is about its most often relevant film."""
    folder = RUNS / "msrd-by-film"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(msrd / "items.parquet", folder / "items.parquet")
    log = pl.read_parquet([msrd / f"{split}.parquet" for split in SPLITS])
    relevant = log.filter(pl.col("relevant") > 0).with_columns(times=pl.len().over("item_id"))
    films = relevant.sort("times", "item_id").group_by("page_id").agg(pl.col("item_id").last())
    digits = [int(hashlib.sha256(film.encode()).hexdigest(), 16) % 10 for film in films["item_id"]]
    splits = films.select(
        "page_id", split=pl.Series([{0: "test", 1: "test", 2: "valid"}.get(digit, "train") for digit in digits])
    )
    for (split,), part in (
        log.join(splits, "page_id", maintain_order="left")
        .partition_by("split", as_dict=True, include_key=False)
        .items()
    ):
        part.write_parquet(folder / f"{split}.parquet")
    return folder


def graded(train_pages: int, seed: int = 0) -> Path:
    """Simulated, and shaped like a LETOR set: 50 correlated, skewed numbers, no ids, and grades from 0 to 4.

    Relevance has linear terms, thresholds and products, of 15 features. The others are noisy copies, or noise.
    """
    folder = RUNS / f"graded-{train_pages}-{seed}"
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    loadings = rng.normal(size=(8, 50)) * (rng.random((8, 50)) < 0.25)
    slopes = rng.normal(0, 0.35, 8)
    for split, pages in zip(SPLITS, (train_pages, train_pages // 3, 2_000), strict=True):
        page = np.repeat(np.arange(pages), rng.integers(8, 40, pages))
        x = rng.normal(size=(len(page), 8)) @ loadings + rng.normal(size=(len(page), 50))
        x /= np.sqrt(np.square(loadings).sum(axis=0) + 1)
        relevance = x[:, :8] @ slopes + 0.7 * (x[:, 8] > 0.5) + 0.6 * (x[:, 9] > 0) * (x[:, 10] > 0)
        relevance += 0.4 * x[:, 11] * x[:, 12] + 0.4 * np.abs(x[:, 13]) + 0.5 * np.tanh(2 * x[:, 14])
        relevance += rng.normal(0, 0.4, pages)[page] + rng.normal(0, 0.9, len(page))
        grades = np.quantile(relevance, [0.55, 0.8, 0.93, 0.98]).searchsorted(relevance)
        x += rng.normal(0, 0.5, (pages, 50))[page] * (np.arange(50) % 3 == 0)  # as a query shifts its BM25 scores
        x[:, ::2] = np.exp(x[:, ::2])
        numbers = {f"f{at}": x[:, at].round(4) for at in range(50)}
        ids = {"page_id": [f"{split}-{at}" for at in page], "item_id": [f"{split}-{at}" for at in range(len(page))]}
        pl.DataFrame({**ids, **numbers, "grade": grades}).write_parquet(folder / f"{split}.parquet")
    return folder
