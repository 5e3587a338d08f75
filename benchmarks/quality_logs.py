"""slaterank beside LambdaMART on logs with labels. Settings are chosen on valid; test is read last."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks import datasets
from benchmarks.common import guessed_config, paired, prepared, table
from benchmarks.trees import Features, Grid, Table, Task, lightgbm
from slaterank.evaluation.metrics import ndcg_per_page
from slaterank.logs.labels import Targets
from slaterank.preparation.prepared import Prepared

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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


def lambdamart(data: Prepared, test: TestPages) -> dict[str, np.ndarray]:
    """On slaterank's own inputs, with z-scores and ranks within the page. In search, also without the rates."""
    parts = Table.train_and_valid(data)
    features = Features(data.encoder.layout, parts[0])
    gains = Targets(data.encoder.config).gains[:, 0]
    setups = {"LambdaMART": ""} | (
        {"LambdaMART, without rates": "@rates"} if data.encoder.statistics.query_features else {}
    )
    results = {}
    for name, without in setups.items():
        xs = [features.engineered(part, page_ranks=True, without=without) for part in (*parts, test.table)]
        tasks = [Task(x, (part.positives @ gains).round(), part.lengths) for x, part in zip(xs, parts, strict=False)]
        results[name] = test.ndcg(lightgbm(*tasks, features.categorical(), _GRID)(xs[-1]))
    return results


def compare(name: str, folder: Path, seeds: int, *overrides: str, pointwise: bool = False) -> None:
    """With the config that `init` writes."""
    path = guessed_config(folder, name)
    data = prepared(path, *overrides)
    test = TestPages(data, folder / "test.parquet")

    def trained(*more: str) -> tuple[np.ndarray, str]:
        configs = [sr.Config.load(path, [*overrides, *more, f"train.seed={seed}"]) for seed in range(seeds)]
        start = time.process_time()
        models = [sr.train(config, prepared=data.workspace.place) for config in configs]
        took = (time.process_time() - start) / seeds
        ndcgs = [test.of_model(model) for model in models]
        return np.mean(ndcgs, axis=0), f"{', '.join(f'{np.nanmean(own):.4f}' for own in ndcgs)}; {took:.0f} CPU s each"

    ours, by_seed = trained()
    print(f"\n{name}: slaterank {np.nanmean(ours):.4f} ({by_seed})", flush=True)
    peers = lambdamart(data, test) | ({"layers: 0": trained("model.layers=0")[0]} if pointwise else {})
    if data.encoder.config.columns.upstream_rank:
        peers["the shown order"] = test.ndcg(-test.table.slots)
    judged = ~np.isnan(ours)
    rows = [
        (peer, f"{np.nanmean(own):.4f}", paired((ours - own)[judged], test.units[judged]))
        for peer, own in peers.items()
    ]
    table(f"{name}, test", ["ranker", "NDCG@10", "slaterank's lead (95%)"], rows)


def cases(data: Path, seeds: int) -> dict[str, Callable[[], None]]:
    ranklens = data / "ranklens"
    msrd = data / "msrd"
    embedded = [
        f"groups.{name}={{kind: text, model: {MINILM}}}"
        for name in ("query.query", "item_text.title", "item_text.overview")
    ]
    return {
        "ranklens": lambda: compare("ranklens", ranklens, seeds),
        "resorted": lambda: compare("resorted", datasets.in_upstream_order(ranklens), seeds, pointwise=True),
        "msrd": lambda: compare("msrd", msrd, seeds),
        "by-film": lambda: compare("by-film", datasets.split_by_film(msrd), seeds),
        "minilm": lambda: compare("minilm", msrd, seeds, *embedded),
        "graded-400": lambda: compare("graded-400", datasets.graded(400, seed=1), seeds),
        "graded-3000": lambda: compare("graded-3000", datasets.graded(3_000, seed=1), seeds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with ranklens/ and msrd/")
    parser.add_argument("cases", nargs="*", help=f"some of: {', '.join(cases(Path(), 0))}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    known = cases(arguments.data, arguments.seeds)
    for case in arguments.cases or known:
        known[case]()
