"""slaterank beside LambdaMART on two real logs. Settings are chosen on valid; test is read last."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks import release
from benchmarks.common import HELD_OUT_SEEDS, bootstrap_interval, guessed_config, paired, prepared
from benchmarks.results import Case, Tables, kept, over_seeds, table, verdict
from benchmarks.trees import Features, Grid, Table, Task, lightgbm
from slaterank.evaluation.metrics import ndcg_per_page
from slaterank.logs.labels import Targets
from slaterank.preparation.prepared import Prepared

DATA = Path(os.environ.get("DATA") or "data")
NAMES = {"ranklens": "RankLens", "msrd": "MSRD"}
_GRID = Grid(depths=(3, 5), leaf_rows=(50, 500), rate=0.06)
_IDS = ["page_id", "item_id"]


class TestPages:
    def __init__(self, data: Prepared, file: Path) -> None:
        config = data.encoder.config
        log = pl.read_parquet(file).unique(_IDS, keep="first", maintain_order=True)
        self.table = Table.of_source(data.encoder, log, shown=True)
        self.log = self.table.ids.join(log, _IDS, maintain_order="left")
        grades = self.log[config.labels[0]].to_numpy()
        listed = config.gains.get(config.labels[0])
        self.gains = np.array([listed.get(grade, 0) for grade in grades]) if listed else (grades > 0).astype(float)
        self.units = self.log[config.columns.user or "page_id"].to_numpy()[self.table.slots == 0]

    def ndcg(self, scores: np.ndarray) -> np.ndarray:
        """Per page. Ties are broken at random."""
        slots = np.empty(len(scores), int)
        lots = np.random.default_rng(0).random(len(scores))
        slots[np.lexsort((lots, -scores, self.table.page))] = self.table.slots
        return ndcg_per_page(slots, self.gains, self.table.lengths)

    def of_model(self, model: sr.Model) -> np.ndarray:
        return self.ndcg(-self.log.join(model.rank(self.log), _IDS, maintain_order="left")["rank"].to_numpy())


def config_of(log: str) -> Path:
    return guessed_config(DATA / log, log)


@kept
def tree_ndcgs(log: str) -> dict[str, list]:
    """Per test page. The best trees get slaterank's inputs, with z-scores and ranks within the page."""
    data = prepared(config_of(log))
    test = TestPages(data, DATA / log / "test.parquet")
    parts = Table.train_and_valid(data)
    features = Features(data.encoder.layout, parts[0])
    gains = Targets(data.encoder.config).gains[:, 0]
    results = {"units": test.units.tolist()}
    for name, inputs_of in {"raw": features.raw, "best": partial(features.engineered, page_ranks=True)}.items():
        tasks = [Task(inputs_of(part), (part.positives @ gains).round(), part.lengths) for part in parts]
        predict = lightgbm(*tasks, features.categorical(), _GRID)
        results[name] = test.ndcg(predict(inputs_of(test.table))).tolist()
    return results


@kept
def our_ndcgs(log: str, seed: int, version: str) -> list[float]:
    test = TestPages(prepared(config_of(log)), DATA / log / "test.parquet")
    return test.of_model(release.model(config_of(log), seed, version)).tolist()


def compared(log: str) -> tuple[float, float, list[float], str]:
    """LambdaMART's NDCG, the best trees', ours by seed, and our lead over the best trees with its interval."""
    trees = tree_ndcgs(log)
    by_seed = np.array([our_ndcgs(log, seed, release.NOW) for seed in HELD_OUT_SEEDS])
    lead = paired(*_leads(log))
    return np.nanmean(trees["raw"]), np.nanmean(trees["best"]), np.nanmean(by_seed, axis=1).tolist(), lead


def verdict_on(log: str) -> str:
    """A lead must be beyond both the spread of seeds and the noise of the test pages."""
    _, best, ours, _ = compared(log)
    low, high = bootstrap_interval(*_leads(log))
    return "a tie" if low <= 0 <= high else verdict(np.array(ours) - best)


def _leads(log: str) -> tuple[np.ndarray, np.ndarray]:
    """Over the best trees, per judged page; and its user or query."""
    trees = tree_ndcgs(log)
    leads = np.mean([our_ndcgs(log, seed, release.NOW) for seed in HELD_OUT_SEEDS], axis=0) - trees["best"]
    return leads[~np.isnan(leads)], np.array(trees["units"])[~np.isnan(leads)]


def cases() -> list[Case]:
    ours = [partial(our_ndcgs, log, seed, release.NOW) for log in NAMES for seed in HELD_OUT_SEEDS]
    return [*(partial(tree_ndcgs, log) for log in NAMES), *ours]


def tables() -> Tables:
    rows = []
    for log, name in NAMES.items():
        raw, best, ours, lead = compared(log)
        rows.append([name, f"{raw:.4f}", f"{best:.4f}", over_seeds(ours, "{:.4f}"), lead])
    return {"real-logs": table(["test NDCG@10", "LambdaMART", "best trees", "slaterank", "lead (95%)"], rows)}
