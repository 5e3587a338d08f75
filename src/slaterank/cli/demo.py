"""A first try in one command, on a simulated shop."""

import logging
from pathlib import Path

import polars as pl

from slaterank.cli import show
from slaterank.config import Config
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.evaluation.report import write_report
from slaterank.model.model import Model
from slaterank.model.storing import open_ranker
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth
from slaterank.simulation.world import Preset
from slaterank.training.run import Options, run

PRESET: Preset = "tastes"
PAGES = 12_000
DAYS = 14
SHUFFLED = 0.2
_EPOCHS = 3
_SHOWN_SLOTS = 8

# LightGBM is no dependency of ours. So the trees' pages are stored, and graded here like the others.
TREE_PAGES = Path(__file__).with_name("demo_tree_pages.parquet")  # from `python -m benchmarks.demo_trees`


def run_demo(out: Path) -> None:
    logging.getLogger("slaterank").setLevel(logging.ERROR)  # later days have new items, which each step would count
    show.say(
        "This shop is simulated, so the true earnings of any page are known. Its shoppers have tastes that are in",
        "no column, and they tire of a category or a seller that the page repeats.",
        "",
        f"Simulating a log of {PAGES:,} pages in {out}.",
    )
    simulate(out, PAGES, DAYS, PRESET, shuffled=SHUFFLED)
    show.say(f"Training the model, {out / 'model'}. That takes about a minute.")
    run(Config.load(out / "config.yaml", [f"train.epochs={_EPOCHS}"]), None, Options(out=out / "model"))
    ranker = open_ranker(out / "model")  # as saved, so that the report names its version
    show.say(f"Evaluating it on a later day. The details are in {out / 'report.html'}.")
    write_report(out / "report.html", ranker, str(out / "model"), evaluate_log(ranker, out / "test.parquet"))

    candidates = pl.read_parquet(out / "candidates.parquet")
    truth = Truth(out, candidates)
    trees = pl.read_parquet(TREE_PAGES)
    pages = {
        "live order": candidates.rename({"upstream_rank": "rank"}).filter(pl.col("rank") <= truth.page_size),
        "LambdaMART": trees.filter(ranker="LambdaMART"),
        "best trees": trees.filter(ranker="best trees"),
        "slaterank": Model(ranker).rank(candidates, truth.page_size),
    }
    _show_one_page(out, candidates, {name: pages[name] for name in ("live order", "slaterank")})
    _show_earnings(truth, pages)


def _show_one_page(out: Path, candidates: pl.DataFrame, pages: dict[str, pl.DataFrame]) -> None:
    first = candidates.filter(pl.col("page_id") == candidates["page_id"][0])
    offers = first.join(pl.read_parquet(out / "items.parquet"), "item_id")
    tops = [page.join(offers, ["page_id", "item_id"]).sort("rank").head(_SHOWN_SLOTS) for page in pages.values()]
    entry = "{:14} {:9} {:7.2f}"
    cells = [[entry.format(*row) for row in top["category", "shop_id", "price"].rows()] for top in tops]
    print("\nThe top of one page:")
    show.table(["slot", *pages], [(slot, *row) for slot, row in enumerate(zip(*cells, strict=True), 1)])


def _show_earnings(truth: Truth, pages: dict[str, pl.DataFrame]) -> None:
    earned = {name: truth.expected(page) for name, page in pages.items()}
    live = earned["live order"]["gmv"]
    lines = []
    for name, by_page in earned.items():
        means = [f"{by_page[what].mean():.2f}" for what in ("clicks", "orders", "gmv")]
        lines.append((name, *means, f"{by_page['gmv'].mean() / live.mean() - 1:+.1%}"))
    print(f"\nWhat a page truly earns in this simulation, on {len(live):,} new requests:")
    show.table(["", "clicks", "orders", "GMV", "over the live order"], lines)
