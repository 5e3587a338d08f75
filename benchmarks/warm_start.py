"""Can a new model catch up with one that has trained for six months? All are judged on the same simulated next days."""

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import paired, shop, table, true_gmv
from slaterank.cli.show import points
from slaterank.evaluation.comparison import Variant, compare
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.simulation.simulate import Truth

_DAYS, _RECENT, _PAGES_A_DAY, _SEEDS = 180, 60, 300, 2
_FLAT = ["model.tokenizer=flat", "model.energy_norm=false", "model.gates=[]"]
_VETERAN = f"flat, {_DAYS} days"

if __name__ == "__main__":
    folder = shop(_DAYS * _PAGES_A_DAY, _DAYS)
    recent = pl.read_parquet(sorted((folder / "train").iterdir())[-_RECENT:])
    next_days = pl.read_parquet([folder / "valid.parquet", folder / "test.parquet"])
    candidates = pl.read_parquet(folder / "candidates.parquet")
    truth, draws, gmv = Truth(folder, candidates), {}, {}
    for seed in range(_SEEDS):
        common = ["train.order=time", "data.valid=null", f"train.seed={seed}"]
        flat, full = (sr.Config.load(folder / "config.yaml", common + more) for more in (_FLAT, []))
        veteran = sr.train(flat)
        models = {
            f"flat, cold, {_RECENT} days": sr.train(flat, recent),
            f"full, cold, {_RECENT} days": sr.train(full, recent),
            _VETERAN: veteran,
            f"full, warm from that, {_RECENT} days": sr.train(full, recent, start=veteran),
        }
        for name, model in models.items():
            draws.setdefault(name, []).append(evaluate_log(model, next_days).model)
            gmv.setdefault(name, []).append(true_gmv(truth, model, candidates))
    compared = compare([Variant(name, _VETERAN, seeds, 0, 0) for name, seeds in draws.items()])
    gmv = {name: np.mean(seeds, axis=0) for name, seeds in gmv.items()}
    rows = [
        (
            row["variant"],
            f"{row['value']:.4f}",
            points(row),
            f"{gmv[row['variant']].mean():.2f}",
            paired((gmv[row["variant"]] - gmv[_VETERAN]) / gmv[_VETERAN].mean(), form="{:+.1%}"),
        )
        for row in compared
        if (row["label"], row["metric"]) == ("order", "auc")
    ]
    table(
        f"The two days after day {_DAYS}",
        ["model", "order AUC", f"points against {_VETERAN}", "true GMV", "against it"],
        rows,
    )
