"""The whole product in one command, on a simulated shop."""

import logging
from dataclasses import replace
from pathlib import Path

import polars as pl

from slaterank.cli import show
from slaterank.config import Config
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.evaluation.report import write_report
from slaterank.simulation.simulate import Truth, simulate
from slaterank.training.run import Sources, run

log = logging.getLogger(__name__)

_PAGES, _DAYS, _EPOCHS = 12_000, 14, 3


def run_demo(out: Path) -> None:
    log.info(f"Simulating {_PAGES:,} pages of a shop in {out}.")
    simulate(out, _PAGES, _DAYS)
    config = Config.load(out / "config.yaml", [f"train.epochs={_EPOCHS}"])
    model = run(config, Sources.of(config), out=out / "model")
    judged = evaluate_log(model, out / "test.parquet", by="country")
    show.evaluation(replace(judged, model={key: draws for key, draws in judged.model.items() if key[2] == "all"}))
    write_report(out / "report.html", model, judged)

    candidates = pl.read_parquet(out / "candidates.parquet")
    truth = Truth(out, candidates)
    upstream = candidates.rename({"upstream_rank": "rank"}).filter(pl.col("rank") <= truth.page_size)
    pages = {"upstream order": upstream, "slaterank": model.rank(candidates, truth.page_size)}
    offers = candidates.filter(pl.col("page_id") == candidates["page_id"][0]).join(
        pl.read_parquet(out / "items.parquet"), "item_id"
    )
    one = [page.join(offers, ["page_id", "item_id"]).sort("rank").rows(named=True) for page in pages.values()]
    print("\nOne page, before and after:")
    cells = [[f"{row['category']:14} {row['shop_id']:9} {row['price']:7.2f}" for row in page] for page in one]
    show.table(["slot", *pages], [(slot, *pair) for slot, pair in enumerate(zip(*cells, strict=True), 1)])

    earned = {
        name: {what: values.mean() for what, values in truth.expected(page).items()} for name, page in pages.items()
    }
    base = earned["upstream order"]["gmv"]
    print(f"\nTrue expected results per page, on {candidates['page_id'].n_unique():,} new requests (simulated):")
    lines = [
        (name, f"{e['clicks']:.2f}", f"{e['orders']:.3f}", f"{e['gmv']:.2f}", f"{e['gmv'] / base - 1:+.1%}")
        for name, e in earned.items()
    ]
    show.table(["", "clicks", "orders", "GMV", "GMV lift"], lines)
    print(f"\nThe report is {out / 'report.html'}, and the model is {out / 'model'}.")
