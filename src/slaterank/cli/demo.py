"""The whole product in one command, on a simulated shop."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl

import slaterank
from slaterank import clock
from slaterank.cli import deployments, show
from slaterank.config import Config
from slaterank.deployment.opening import open_model
from slaterank.evaluation.evaluate import Question, evaluate_log
from slaterank.evaluation.report import write_report
from slaterank.evaluation.results import Evaluation
from slaterank.evaluation.scorecard import LIFT
from slaterank.evaluation.sums import interval
from slaterank.io.storage import remove_tree
from slaterank.model.model import Model
from slaterank.model.storing import open_ranker
from slaterank.simulation import days
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth, world_of
from slaterank.training.run import Options, run

log = logging.getLogger(__name__)

PAGES = 12_000
DAYS = 14
SHUFFLED = 0.2
_EPOCHS = 3
_NIGHTS = 2
_PAGES_A_DAY = 1_000

# LightGBM is no dependency of ours. So the best trees' pages are stored, and graded here like the others.
TREE_PAGES = Path(__file__).with_name("demo_tree_pages.parquet")  # from `python -m benchmarks.demo_trees`


def run_demo(out: Path) -> None:
    log.info(f"Simulating {PAGES:,} pages of a shop in {out}, {SHUFFLED:.0%} of them shuffled.")
    simulate(out, PAGES, DAYS, shuffled=SHUFFLED)
    config = Config.load(out / "config.yaml", [f"train.epochs={_EPOCHS}"])
    run(config, None, Options(out=out / "model"))
    ranker = open_ranker(out / "model")  # as saved, so that the report names its version
    judged = evaluate_log(ranker, out / "test.parquet", Question(by="country"))
    show.evaluation(
        replace(judged, model={key: draws for key, draws in judged.model.items() if key[2] == "all"}), ranker
    )
    write_report(out / "report.html", ranker, str(out / "model"), judged)
    _show_lift(out, Model(ranker), judged)
    _show_new_requests(out, Model(ranker))
    _show_nights(out)
    print(f"\nThe report is {out / 'report.html'}, the model is {out / 'model'}, and its deployment {out / 'shop'}.")


def _show_lift(out: Path, model: Model, judged: Evaluation) -> None:
    shown = pl.read_parquet(out / "test.parquet").filter(~pl.col("shuffled").any().over("page_id"))
    truth = Truth(out, shown)
    before, after = truth.expected(shown, "position"), truth.expected(model.rank(shown))
    lines = []
    for label, measure in {"click": "clicks", "order": "orders", "gmv": "gmv"}.items():
        estimate = "{:+.1%} ({:+.1%} to {:+.1%})".format(*interval(judged.model[label, LIFT, "all"]))
        lines.append((label, estimate, f"{after[measure].sum() / before[measure].sum() - 1:+.1%}"))
    print("\nThe lift from reordering the shown items, which only a simulation can check:")
    show.table(["", "estimated from the log (95%)", "true"], lines)


def _show_new_requests(out: Path, model: Model) -> None:
    candidates = pl.read_parquet(out / "candidates.parquet")
    truth = Truth(out, candidates)
    live = candidates.rename({"upstream_rank": "rank"}).filter(pl.col("rank") <= truth.page_size)
    trees = pl.read_parquet(TREE_PAGES)
    pages = {"live order": live, "best trees": trees, "slaterank": model.rank(candidates, truth.page_size)}

    first = candidates.filter(pl.col("page_id") == candidates["page_id"][0])
    offers = first.join(pl.read_parquet(out / "items.parquet"), "item_id")
    rows = [page.join(offers, ["page_id", "item_id"]).sort("rank").rows(named=True) for page in pages.values()]
    cells = [[f"{row['category']:14} {row['shop_id']:9} {row['price']:7.2f}" for row in page] for page in rows]
    print("\nOne page, by each ranker:")
    show.table(["slot", *pages], [(slot, *row) for slot, row in enumerate(zip(*cells, strict=True), 1)])

    earned = {
        name: {what: by_page.mean() for what, by_page in truth.expected(page).items()} for name, page in pages.items()
    }
    base = earned["best trees"]["gmv"]
    lines = [
        (
            name,
            f"{means['clicks']:.2f}",
            f"{means['orders']:.3f}",
            f"{means['gmv']:.2f}",
            f"{means['gmv'] / base - 1:+.1%}",
        )
        for name, means in earned.items()
    ]
    print(f"\nTrue expected results per page, on {candidates['page_id'].n_unique():,} new requests (simulated):")
    show.table(["", "clicks", "orders", "GMV", "against the trees"], lines)


def _show_nights(out: Path) -> None:
    """The model gets half of the shoppers, and `daily` learns each day once its orders are in."""
    world = world_of(out)
    shop = out / "shop"
    remove_tree(shop)
    first_day = DAYS + 2  # after the validation and the test day
    log.info(f"\nDeploying the model, and running {_NIGHTS} nights of the daily job.")
    with clock.simulated(out / "clock") as set_time, _only_errors():
        set_time(days.night_of(first_day))
        slaterank.deploy(out / "model", shop)
        for day in range(first_day, first_day + _NIGHTS + 1):  # a day is learned in the second night after it
            days.visit(world, Model(open_model(shop, trained=True)), day, _PAGES_A_DAY).write(shop)
            set_time(days.night_of(day + 1))
            slaterank.daily(shop)
        print(f"\n`slaterank status`, after {_NIGHTS} nights of `slaterank daily`:")
        deployments.status(str(shop))


@contextmanager
def _only_errors() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
