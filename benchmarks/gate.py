"""How often the gate that `init` writes lets a worse model through, and an honest retraining."""

from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, kept, run_parts, shop, table
from benchmarks.lift import redrawn, true_lifts
from benchmarks.quality_shops import DAYS, PAGES
from benchmarks.untidy import first_model
from slaterank.config import changed
from slaterank.evaluation.evaluate import Question
from slaterank.evaluation.gate import CANNOT_TELL, FAILS, exit_code, run_gate
from slaterank.model.ranker import Ranker
from slaterank.model.storing import with_config
from slaterank.simulation import tables
from slaterank.simulation.truth import Truth, world_of

_SHUFFLED = 0.05
_MODELS = 10
_DRAWS = 5
_DAY_SIZES = (700, 3_000, 20_000)
_LOSS = 0.03


def _day(folder: Path, day: int, pages: int) -> pl.DataFrame:
    return tables.traffic(world_of(folder), np.random.default_rng([11, day]), day, pages, f"d{day}", True, _SHUFFLED)


def _spoiled(
    folder: Path, ranker: Ranker, baseline: Ranker, log: pl.DataFrame, seed: int
) -> tuple[Ranker, pl.DataFrame]:
    """Random boosts make its order truly 3% worse. Its probabilities stay right, so only the lift can tell."""
    boosted = with_config(ranker, changed(ranker.config, columns={"boost": "noise"}))
    noise = np.random.default_rng(seed).normal(size=len(log))
    sample = log["page_id"].is_in(log["page_id"].unique(maintain_order=True).head(2_500).implode())
    wanted = (1 + true_lifts(folder, baseline, log.filter(sample))["gmv"]) * (1 - _LOSS) - 1
    low, high = 0.0, 1.5
    for _ in range(7):
        spread = (low + high) / 2
        noisy = log.with_columns(noise=np.exp(spread * noise))
        is_too_good = true_lifts(folder, boosted, noisy.filter(sample))["gmv"] > wanted
        low, high = (spread, high) if is_too_good else (low, spread)
    return boosted, noisy


@kept
def exit_codes(seed: int, number: int) -> dict[str, list[int]]:
    """Of one retraining and its spoiled copy, each against the first model."""
    folder = shop(PAGES, DAYS, "no-context", _SHUFFLED, seed)
    config, first = first_model(folder, seed)
    question = Question(first.internal, for_gate=True)
    trained_on, judged_on = (_day(folder, DAYS + 2 * number + later, _DAY_SIZES[-1]) for later in (0, 1))
    honest = sr.train(config, trained_on, start=first).internal
    worse, log = _spoiled(folder, honest, first.internal, judged_on, number)
    codes = {}
    for name, ranker in {"retrained": honest, "3% worse": worse}.items():
        for pages in _DAY_SIZES:
            day = log.filter(log["page_id"].rle_id() < pages)
            found = islice(redrawn(ranker, day, Truth(folder, day), question), _DRAWS)
            codes[f"{name}, on {pages:,} pages"] = [exit_code(run_gate(own)) for own in found]
    return codes


def rates(seed: int = HELD_OUT_SEEDS[0], models: int = _MODELS) -> None:
    results = [exit_codes(seed, number) for number in range(models)]
    rows = [
        [case, *(sum(own[case].count(code) for own in results) for code in (0, CANNOT_TELL, FAILS))]
        for case in results[0]
    ]
    table(f"Of {models * _DRAWS} comparisons", ["model", "passes", "cannot tell", "fails"], rows)


if __name__ == "__main__":
    run_parts(__doc__, rates)
