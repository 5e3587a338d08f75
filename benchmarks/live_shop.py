"""Simulated shoppers who visit a real server. The launch guide's test uses them too."""

import http.client
import json
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from pydantic_core import to_json

from slaterank.simulation import tables
from slaterank.simulation.truth import Truth, world_of

_OF_CONTEXT = ["time", "user_id", "country", "age", "average_spend", "query", "query_searches", "device", "hour"]
_OF_CONTEXT += ["clicked_before", "user_vec"]


def post_json(connection: http.client.HTTPConnection, path: str, body: dict) -> dict:
    connection.request("POST", path, to_json(body))
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == 200, answer
    return answer


def requests_of(offers: pl.DataFrame, truth: Truth) -> Iterator[dict]:
    """All of each request's candidates, in the live ranker's order."""
    for page, size in zip(offers.partition_by("page_id"), truth.page_sizes.tolist(), strict=True):
        context = page[_OF_CONTEXT].row(0, named=True)
        items = page.drop("page_id", *_OF_CONTEXT).to_dicts()
        yield {"page_id": page["page_id"][0], "context": context, "items": items, "page_size": size}


def as_table(answers: list[dict]) -> pl.DataFrame:
    rows = [(answer["page_id"], item["item_id"], item["rank"]) for answer in answers for item in answer["items"]]
    return pl.DataFrame(rows, ["page_id", "item_id", "rank"], orient="row")


def visit(shop: Path, port: int, day: int, pages: int, events: Path) -> pl.DataFrame:
    """One day's traffic. Its clicks and orders go to `events`. Gives each page's arm, model and true expected GMV."""
    world = world_of(shop)
    rng = np.random.default_rng([3, day, world.seed])
    offers = tables.traffic(world, rng, day, pages, f"live{day}", logged=False)
    truth = Truth(world, offers)
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        answers = [post_json(connection, "/rank", body) for body in requests_of(offers, truth)]

    ranked = as_table(answers)
    shown = truth.outcomes(ranked, rng).join(offers, ["page_id", "item_id"])
    clicks = shown.filter("click").select("page_id", "item_id", pl.col("time") + timedelta(seconds=20))
    orders = shown.filter("order").select("user_id", "item_id", pl.col("time") + timedelta(minutes=2))
    for name, table in {"clicks": clicks, "orders": orders}.items():
        (events / name).mkdir(parents=True, exist_ok=True)
        table.write_parquet(events / name / f"{day}.parquet")

    live = truth.expected(truth.on_page(offers, "upstream_rank"), "upstream_rank")["gmv"]
    served = {key: [answer[key] for answer in answers] for key in ("arm", "model")}
    return pl.DataFrame({**served, "gmv": truth.expected(ranked)["gmv"], "live_gmv": live})
