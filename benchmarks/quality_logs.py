"""slaterank beside the trees on RankLens. Settings are chosen on valid; test is read last."""

import time
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import paired, ranklens_config, table
from benchmarks.trees import Features, Table, Task, lightgbm, xgboost
from slaterank.evaluation.metrics import auc, ndcg_per_page
from slaterank.training.prepare import Sources, prepare


def run(folder: Path, seeds: int = 3) -> None:
    path = ranklens_config(folder)
    models, times = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        models.append(sr.train(sr.Config.load(path, [f"train.seed={seed}"])))
        times.append(time.perf_counter() - start)

    data = prepare(models[0].config, Sources.of(models[0].config))
    train, valid = Table.of_store(data.train), Table.of_store(data.valid)
    features = Features(data, train)

    def engineered(part: Table) -> np.ndarray:
        return features.engineered(part, page_ranks=True)

    def placed(part: Table) -> np.ndarray:
        return np.column_stack([engineered(part), part.slots])

    def tasks(inputs, ranking: bool = True) -> list[Task]:
        return [Task(inputs(part), part.labels[:, 0], part.lengths if ranking else None) for part in (train, valid)]

    few = features.categorical(few=True)
    rankers = {
        "LightGBM LambdaMART, raw columns": (
            features.raw,
            lightgbm(*tasks(features.raw), features.categorical(few=False)),
        ),
        "LightGBM LambdaMART, engineered": (engineered, lightgbm(*tasks(engineered), few)),
        "XGBoost ranker, engineered": (engineered, xgboost(*tasks(engineered))),
    }
    binary = lightgbm(*tasks(placed, ranking=False), few)

    log = pl.read_parquet(folder / "test.parquet")
    test = Table.of_source(data.encoder, log, shown=True)
    log = test.ids.join(log, ["page_id", "item_id"], maintain_order="left")
    clicks, tie_break = log["click"].to_numpy() > 0, np.random.default_rng(0).random(len(log))

    def judge(order_by: np.ndarray, as_shown: np.ndarray) -> tuple[np.ndarray, float]:
        slots = np.empty(len(log), int)
        slots[np.lexsort((tie_break, -order_by, test.page))] = test.slots
        return ndcg_per_page(slots, clicks.astype(float), test.lengths), auc(as_shown, clicks, np.ones(len(log)))

    results = {name: judge(*[predict(inputs(test))] * 2) for name, (inputs, predict) in rankers.items()}
    unplaced = np.column_stack([engineered(test), np.full(len(log), np.median(train.slots))])
    results["LightGBM binary, engineered"] = judge(binary(unplaced), binary(placed(test)))
    ours = [
        judge(
            -log.join(model.rank(log), ["page_id", "item_id"], maintain_order="left")["rank"].to_numpy(),
            model.predict(log)["p_click"].to_numpy(),
        )
        for model in models
    ]
    mean = np.mean([ndcgs for ndcgs, _ in ours], axis=0)
    judged = ~np.isnan(mean)
    users = log["user_id"].to_numpy()[test.slots == 0][judged]
    rows = [
        (name, f"{np.nanmean(ndcgs):.4f}", f"{area:.4f}", paired((mean - ndcgs)[judged], users))
        for name, (ndcgs, area) in results.items()
    ]
    rows.append(
        (
            f"slaterank, mean of {seeds} seeds",
            f"{np.nanmean(mean):.4f}",
            f"{np.mean([area for _, area in ours]):.4f}",
            "",
        )
    )
    table("RankLens, test", ["ranker", "NDCG@10", "pooled AUC", "slaterank's lead in NDCG (95%)"], rows)
    print(
        "\nPer seed:",
        ", ".join(f"{np.nanmean(ndcgs):.4f} in {took:.0f} s" for (ndcgs, _), took in zip(ours, times, strict=True)),
    )
