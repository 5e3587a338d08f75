"""The model family side by side: the ladder, tokenizers and mixers. It continues where it was stopped."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

import slaterank as sr
from benchmarks.common import RUNS, paired, ranklens_config, shop, table
from slaterank.cli.show import points
from slaterank.config import resolve
from slaterank.evaluation.comparison import compare
from slaterank.evaluation.metrics import NDCG
from slaterank.simulation.simulate import Truth
from slaterank.training.ablate import Plan, Runs, changed, ladder
from slaterank.training.prepare import Sources

_PAGES, _DAYS, _EPOCHS, _SEEDS, _LARGER_PAGE = 10_000, 30, 2, 3, 20
_OFF = {"derived": []}
_POINTWISE = {"layers": 0, "mixer": "attention", "derived": []}


def _runs(path: Path) -> tuple[sr.Config, Runs]:
    config = resolve(sr.Config.load(path, [f"train.epochs={_EPOCHS}"]))
    return config, Runs(Sources.of(config), RUNS / "family")


def _compared(runs: Runs, plan: Plan, label: str, seeds: int = _SEEDS) -> list[list[str]]:
    rows = {
        (row["variant"], row["metric"]): row
        for row in compare([runs.variant(name, *entry, seeds) for name, entry in plan.items()])
        if row["label"] == label
    }

    def cell(row: dict) -> str:
        if row["diff"] is None:
            return f"{row['value']:.4f}"
        return f"{row['value']:.4f}, {points(row)}"

    return [
        [
            name,
            against or "",
            cell(rows[name, "auc"]),
            cell(rows[name, NDCG]),
            f"{rows[name, 'auc']['parameters']:,}",
            f"{rows[name, 'auc']['ms']:.1f}",
        ]
        for name, (_, against) in plan.items()
    ]


def ladder_rows(path: Path, derived: bool) -> list[list[str]]:
    config, runs = _runs(path)
    config = config if derived else changed(config, model=_OFF)
    return _compared(runs, ladder(runs.data(config).encoder), config.labels[-1])


def member_rows(path: Path) -> list[list[str]]:
    config, runs = _runs(path)
    options = {
        "two tokens for the item group": {"tokens": {"item": 2}},
        "field tokens": {"tokenizer": "field"},
        "attention mixer": {"mixer": "attention"},
        "group_attention mixer": {"mixer": "group_attention"},
        "rankmixer": {"mixer": "rankmixer"},
        "+ output gate": {"gates": ["x", "q", "k", "out"]},
        "no decoder (layers: 0)": {"layers": 0},
    }
    plan = {"default": (config, None)} | {
        name: (changed(config, model=model), "default") for name, model in options.items()
    }
    return _compared(runs, plan, config.labels[-1], seeds=2)


def pointwise_curves(path: Path, image: Path) -> list[list[str]]:
    config, _ = _runs(path)
    figure = Figure((6.4, 3.4), layout="constrained")
    axes, rows = figure.subplots(), []
    for tokenizer in ("flat", "field"):
        record = sr.train(changed(config, model=_POINTWISE | {"tokenizer": tokenizer}))._parts.record
        steps, areas = np.array([(point["step"], point["auc"]) for point in record.steps]).T
        axes.plot(steps, areas, marker="o", label=f"{tokenizer} tokens")
        rows.append([tokenizer, *(f"{areas[at]:.4f} at {steps[at]:.0f}" for at in (0, 1, len(steps) // 2, -1))])
    axes.set(xlabel="step", ylabel="training AUC of orders")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(image, dpi=110)
    return rows


def earning_rows(path: Path) -> list[list[str]]:
    """Of the ladder's own models, averaged over their seeds."""
    config, runs = _runs(path)
    candidates = pl.read_parquet(path.parent / "candidates.parquet")
    truth = Truth(path.parent, candidates)
    bare, full = (ladder(runs.data(each).encoder) for each in (changed(config, model=_OFF), config))
    setups = {
        "flat, no derived inputs": (bare["flat"][0], truth.page_size),
        "flat": (full["flat"][0], truth.page_size),
        "full": (full["+ gates"][0], truth.page_size),
        f"full, a page of {_LARGER_PAGE}": (full["+ gates"][0], _LARGER_PAGE),
    }
    earned = {}
    for name, (variant, size) in setups.items():
        models = [sr.load(runs.path(changed(variant, train={"seed": seed}))) for seed in range(_SEEDS)]
        results = [truth.expected(model.rank(candidates, size)) for model in models]
        earned[name] = {
            what: np.mean([result[what] for result in results], axis=0) for what in ("gmv", "orders", "clicks")
        }
    flat = earned["flat"]
    return [
        [
            name,
            *(
                f"{own[what].mean():.3f}"
                + ("" if own is flat else ", " + paired((own[what] - flat[what]) / flat[what].mean(), form="{:+.1%}"))
                for what in own
            ),
        ]
        for name, own in earned.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranklens", type=Path, help="the folder that benchmarks.ranklens_tables wrote")
    parser.add_argument("--plot", type=Path, default=RUNS / "pointwise.png")
    parser.add_argument("--cores", type=int, default=2)
    arguments = parser.parse_args()
    simulated = shop(_PAGES, _DAYS) / "config.yaml"
    logs = {"Simulated shop": simulated} | (
        {"RankLens": ranklens_config(arguments.ranklens)} if arguments.ranklens else {}
    )
    header = ["variant", "against", "AUC, and points (95%)", "NDCG@10, and points (95%)", "parameters", "ms a page"]
    with ProcessPoolExecutor(arguments.cores, get_context("spawn")) as pool:
        ladders = {
            f"{name}, derived inputs {'on' if derived else 'off'}": pool.submit(ladder_rows, path, derived)
            for derived in (True, False)
            for name, path in logs.items()
        }
        for title, job in ladders.items():
            table(title, header, job.result())
        members, curves, earnings = (
            pool.submit(member_rows, simulated),
            pool.submit(pointwise_curves, simulated, arguments.plot),
            pool.submit(earning_rows, simulated),
        )
        table("Tokenizers and mixers, simulated shop", header, members.result())
        table("Training AUC of the pointwise Transformer, by step", ["tokenizer", "", "", "", ""], curves.result())
        table("True results a page, and against flat (95%)", ["model", "GMV", "orders", "clicks"], earnings.result())
