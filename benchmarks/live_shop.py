"""Simulated shoppers who visit a real server. The launch guide's test uses them too."""

import http.client
import json
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from slaterank.simulation import tables
from slaterank.simulation.truth import MARKER, Truth
from slaterank.simulation.world import World

_OF_ITEMS = ["item_id", "price", "relevance", "upstream_rank"]


def visit(shop: Path, port: int, day: int, pages: int, events: Path) -> pl.DataFrame:
    """One day's traffic. Its clicks and orders go to `events`. Gives each page's arm, model and true expected GMV."""
    world = World(**json.loads((shop / MARKER).read_text()))
    rng = np.random.default_rng([3, day])
    offers = tables.traffic(world, rng, day, pages, f"live{day}", logged=False)
    truth = Truth(shop, offers)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    answers = []
    for page in offers.partition_by("page_id"):
        live_page = page.sort("upstream_rank").head(truth.page_size)
        context = live_page.drop(*_OF_ITEMS).row(0, named=True)
        body = {"page_id": context.pop("page_id"), "context": context, "items": live_page[_OF_ITEMS].to_dicts()}
        connection.request("POST", "/rank", json.dumps(body, default=str))
        response = connection.getresponse()
        answers.append(json.load(response))
        assert response.status == 200, answers[-1]
    connection.close()

    rows = [(answer["page_id"], item["item_id"], item["rank"]) for answer in answers for item in answer["items"]]
    ranked = pl.DataFrame(rows, ["page_id", "item_id", "rank"], orient="row").cast({"item_id": offers["item_id"].dtype})
    shown = truth.outcomes(ranked, rng).join(offers, ["page_id", "item_id"])
    clicks = shown.filter("click").select("page_id", "item_id", pl.col("time") + timedelta(seconds=20))
    orders = shown.filter("order").select("user_id", "item_id", pl.col("time") + timedelta(minutes=2))
    for name, table in {"clicks": clicks, "orders": orders}.items():
        (events / name).mkdir(parents=True, exist_ok=True)
        table.write_parquet(events / name / f"{day}.parquet")

    live = truth.expected(offers.filter(pl.col("upstream_rank") <= truth.page_size), "upstream_rank")["gmv"]
    served = {key: [answer[key] for answer in answers] for key in ("arm", "model")}
    return pl.DataFrame({**served, "gmv": truth.expected(ranked)["gmv"], "live_gmv": live})
