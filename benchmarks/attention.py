"""What attention learns by itself of brand fatigue, with and without its gates. The relations are left out."""

import slaterank as sr
from benchmarks.common import HELD_OUT_SEEDS, Judge, kept, run_parts, shop, table, yardsticks
from benchmarks.quality_shops import DAYS

_PAGES = 150_000
_ATTENTION_ALONE = ("model.derived=[matches, rates, relative]", "train.epochs=2")
_VARIANTS = {"attention with its gates": (), "without the gates": ("model.gates=[]",)}


@kept
def context_gain(variant: str, seed: int) -> list[float]:
    """True GMV over the live order, and the share of the way from the true sort to the true greedy search."""
    folder = shop(_PAGES, DAYS, "fatigue", 0, seed)
    judge = Judge(folder)
    overrides = [*_ATTENTION_ALONE, *_VARIANTS[variant], f"train.seed={seed}"]
    gain = judge.gain_of(sr.train(sr.Config.load(folder / "config.yaml", overrides)))
    sort, greedy = (own.mean() / judge.live["gmv"].mean() - 1 for own in yardsticks(judge.truth))
    return [gain, (gain - sort) / (greedy - sort)]


def alone() -> None:
    rows = ([name, *(f"{own:.1%}" for own in context_gain(name, HELD_OUT_SEEDS[0]))] for name in _VARIANTS)
    table(f"`fatigue`, with {_PAGES:,} pages", ["", "true GMV over the live order", "of the context gain"], rows)


if __name__ == "__main__":
    run_parts(__doc__, alone)
