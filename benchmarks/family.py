"""Which part of the network earns what, on validation pages. It continues where it was stopped."""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from benchmarks.common import RUNS, guessed_config, prepared, shop, table
from slaterank.cli.show import points
from slaterank.config import Config, changed
from slaterank.evaluation.comparison import compare
from slaterank.evaluation.metrics import NDCG
from slaterank.training.ablate import Plan, Runs, ladder

_MEMBERS = {
    "two tokens for the item group": {"tokens": {"item": 2}},
    "field tokens": {"tokenizer": "field"},
    "attention mixer": {"mixer": "attention"},
    "group_attention mixer": {"mixer": "group_attention"},
    "rankmixer": {"mixer": "rankmixer"},
    "+ output gate": {"gates": ["x", "q", "k", "out"]},
    "no decoder (layers: 0)": {"layers": 0},
}


def unequal_groups() -> Path:
    """Where the method says that the energy norm and the gates should help.

    Sparse ids stand beside a wide vector, one number beside 60 of noise, and an item suffers from a twin just above.
    """
    folder = RUNS / "unequal"
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    vectors = rng.normal(size=(2_000, 256))
    appeal = rng.normal(0, 0.7, 2_000)
    look = vectors @ rng.normal(0, 0.04, 256)
    kind = rng.integers(6, size=2_000)
    pl.DataFrame({"item_id": range(2_000), "kind": kind, "image": 30 * vectors}).write_parquet(folder / "items.parquet")
    for split, pages in (("train", 5_000), ("valid", 1_500)):
        items = (rng.zipf(1.2, (pages, 10)) - 1) % 2_000
        match = rng.normal(size=(pages, 10))
        follows_twin = np.diff(kind[items], axis=1, prepend=-1) == 0
        click = rng.logistic(size=items.shape) < -1.5 + appeal[items] + look[items] + 0.6 * match - follows_twin
        columns = {"page_id": np.arange(items.size) // 10 + pages, "item_id": items, "match": match, "click": click}
        noise = {f"n{at}": rng.standard_cauchy(items.size) for at in range(60)}
        pl.DataFrame({name: own.ravel() for name, own in columns.items()} | noise).write_parquet(
            folder / f"{split}.parquet"
        )
    groups = {
        "ids": {"item_id": "category", "kind": "category"},
        "image": {"image": "vector"},
        "cross": {"match": "number"},
    }
    config = {
        "data": {role: f"{role}.parquet" for role in ("train", "valid", "items")},
        "columns": {"page": "page_id", "item": "item_id"},
        "labels": ["click"],
        "groups": groups | {"noise": dict.fromkeys(noise, "number")},
        "model": {"width": 32, "derived": []},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "config.yaml"


def members(config: Config) -> Plan:
    variants = {name: (changed(config, model=keys), "default") for name, keys in _MEMBERS.items()}
    return {"default": (config, None), **variants}


def show(title: str, runs: Runs, plan: Plan, seeds: int) -> None:
    label = runs.prepared.encoder.config.labels[-1]
    compared = compare([runs.variant(name, *entry, seeds) for name, entry in plan.items()])
    cells = {
        (row["variant"], row["metric"]): f"{row['value']:.4f} {points(row)}"
        for row in compared
        if row["label"] == label and row["metric"] in ("auc", NDCG)
    }
    rows = [(name, against or "", cells[name, "auc"], cells[name, NDCG]) for name, (_, against) in plan.items()]
    table(f"{title}, {seeds} seeds", ["variant", "against", "AUC, and points (95%)", "NDCG@10, and points (95%)"], rows)


if __name__ == "__main__":
    logs = {
        "unequal": unequal_groups,
        "reference": lambda: shop(3_000, 10, "reference") / "config.yaml",
        "msrd": lambda: guessed_config(arguments.data / "msrd", "msrd"),
        "ranklens": lambda: guessed_config(arguments.data / "ranklens", "ranklens"),
        "members": lambda: shop(10_000) / "config.yaml",
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with ranklens/ and msrd/")
    parser.add_argument("logs", nargs="*", help=f"some of: {', '.join(logs)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    for name in arguments.logs or logs:
        data = prepared(logs[name](), f"train.epochs={arguments.epochs}")
        plan = members(data.encoder.config) if name == "members" else ladder(data.encoder)
        show(name, Runs(data, RUNS / "family"), plan, arguments.seeds)
