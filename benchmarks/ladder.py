"""The published ladder: flat inputs, group tokens, the energy norm and the gates, each on top of the last."""

from functools import partial
from itertools import pairwise

import numpy as np

import slaterank as sr
from benchmarks import real_logs
from benchmarks.common import HELD_OUT_SEEDS, Judge, prepared, shop
from benchmarks.results import Case, Tables, kept, over_seeds, table, verdict
from benchmarks.shops import DAYS

_STEPS = {
    "flat": ["model.tokenizer=flat", "model.energy_norm=false", "model.gates=[]"],
    "group tokens": ["model.energy_norm=false", "model.gates=[]"],
    "+ energy norm": ["model.gates=[]"],
    "+ gates": [],
}
_LONG_LOG_PAGES = 150_000
_TWO_EPOCHS = "train.epochs=2"
_ATTENTION_ALONE = "model.derived=[matches, rates, relative]"


@kept
def on_ranklens(step: str, seed: int) -> dict[str, float]:
    path = real_logs.config_of("ranklens")
    config = sr.Config.load(path, [*_STEPS[step], _TWO_EPOCHS, f"train.seed={seed}"])
    figures = sr.train(config, prepared=prepared(path).workspace.place).internal.record.validation
    return {"AUC": 100 * figures["auc"], "NDCG@10": 100 * figures["ndcg@10"]}


@kept
def on_fatigue(step: str, seed: int) -> dict[str, float]:
    """Without the relations and the pair effects, so that only attention can see the items above."""
    folder = shop(_LONG_LOG_PAGES, DAYS, "fatigue", 0, seed)
    path = folder / "config.yaml"
    config = sr.Config.load(path, [*_STEPS[step], _ATTENTION_ALONE, _TWO_EPOCHS, f"train.seed={seed}"])
    model = sr.train(config, prepared=prepared(path, _ATTENTION_ALONE).workspace.place)
    judge = Judge(folder)
    gain = judge.gains_of(model)["gmv"]
    return {"true GMV": 100 * gain, "context share": judge.context_share(gain)}


def cases() -> list[Case]:
    attention = [partial(on_fatigue, step, HELD_OUT_SEEDS[0]) for step in list(_STEPS)[-2:]]
    return [*attention, *(partial(on_ranklens, step, seed) for step in _STEPS for seed in HELD_OUT_SEEDS)]


def _column(results: dict[str, list[dict[str, float]]], metric: str) -> list[str]:
    """The first step's figure, and then each step's points over the step before."""
    by_step = [np.array([of_seed[metric] for of_seed in of_step]) for of_step in results.values()]
    steps = [after - before for before, after in pairwise(by_step)]
    cells = [over_seeds(step, "{:+.2f}") for step in steps]
    marked = [cell if verdict(step) == "a tie" else f"**{cell}**" for cell, step in zip(cells, steps, strict=True)]
    return [f"{by_step[0].mean():.2f}", *marked]


def tables() -> Tables:
    real = {step: [on_ranklens(step, seed) for seed in HELD_OUT_SEEDS] for step in _STEPS}
    columns = {f"RankLens: {metric}": _column(real, metric) for metric in ("AUC", "NDCG@10")}
    variants = {"attention with its gates": "+ gates", "without the gates": "+ energy norm"}
    long_log = {name: on_fatigue(step, HELD_OUT_SEEDS[0]) for name, step in variants.items()}
    attention = [[name, f"{of['true GMV']:+.1f}%", f"{of['context share']:.0%}"] for name, of in long_log.items()]
    return {
        "ladder": table(["", *columns], zip(_STEPS, *columns.values(), strict=True)),
        "attention": table(["", "true GMV over the live order", "of the context gain"], attention),
    }
