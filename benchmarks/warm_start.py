"""Sixty daily warm starts against one run over all the days. Counts grow, and the simulated catalogue turns over."""

import argparse

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import paired, shop, table, true_gmv
from slaterank.simulation.truth import Truth

_DAYS = 60
_PAGES_A_DAY = 200

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    folder = shop(_DAYS * _PAGES_A_DAY, _DAYS)
    candidates = pl.read_parquet(folder / "candidates.parquet")
    truth = Truth(folder, candidates)
    gmv = {}
    losses = {}
    for seed in range(seeds):
        config = sr.Config.load(folder / "config.yaml", ["train.order=time", "data.valid=null", f"train.seed={seed}"])
        chained = None
        for day in sorted((folder / "train").iterdir()):
            chained = sr.train(config, day, start=chained)
        for name, model in {"one run": sr.train(config), f"a chain of {_DAYS}": chained}.items():
            gmv.setdefault(name, []).append(true_gmv(truth, model, candidates))
            judged = sr.evaluate(model, folder / "valid.parquet").filter(label="order", metric="logloss")
            losses.setdefault(name, []).append(judged["value"].item())
    base = np.mean(gmv["one run"], axis=0)
    rows = [
        (
            name,
            ", ".join(f"{loss:.4f}" for loss in losses[name]),
            ", ".join(f"{own.mean():.2f}" for own in by_seed),
            paired((np.mean(by_seed, axis=0) - base) / base.mean(), form="{:+.1%}"),
        )
        for name, by_seed in gmv.items()
    ]
    table(f"After day {_DAYS}", ["training", "order log loss, by seed", "true GMV, by seed", "against one run"], rows)
