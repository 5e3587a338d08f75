"""Write the samples of a new format version: `python -m tests.formats.make`. Those of a released one never change."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import polars as pl
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank import clock
from slaterank.model.folder import FORMAT
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.training.loop import Trainer
from slaterank.training.run import Options, run
from tests import tiny
from tests.deployment import shop


def make_deployment():
    """It has learned one day, and the next one waits."""
    roles = {role: role for role in ("page", "item", "position", "user", "time", "price")}
    config = tiny.config(f"columns={roles}", "model={width: 8, heads: 2, layers: 1}")
    with clock.simulated(Path("clock")) as set_time:
        set_time(tiny.START + 5 * 86_400)
        sr.deploy(sr.train(config, tiny.log(), items=tiny.catalogue()), "deployment")
        for day in (5, 6):
            shop.write_day("deployment", day)
        set_time(tiny.START + 7.1 * 86_400)
        assert sr.daily("deployment")["outcome"] == "promoted"
    Path("clock").unlink()
    shutil.rmtree("deployment/reports")
    sr.predict("deployment", tiny.log(20)).write_parquet("deployment-predicted.parquet")


if __name__ == "__main__":
    shutil.rmtree(folder := Path(__file__).parent / f"v{FORMAT}", ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)  # so that no path of this machine is stored
    rules = [{"column": "brand", "at_most": 1, "within": 2}, {"column": "tags", "exclude": ["u4"]}]
    roles = {role: role for role in ("page", "item", "position", "user", "time", "price")}
    log = tiny.log(60).with_columns(
        query=pl.format("t{} shoes", pl.col("age") % 3),
        upstream_rank="position",
        paid=pl.col("order") * pl.col("price") * (1 + pl.col("item") % 3),
    )
    groups = tiny.config().model_dump(exclude_defaults=True)["groups"]
    tiny.project(
        Path(),
        log,
        model={"width": 8, "heads": 2},
        rank={"rules": rules, "value": {"gmv": 1, "margin": 2}, "competition": 0.3},
        gate=[{"label": "order", "metric": "logloss", "tolerance": 0.02}],
        columns=roles | {"upstream_rank": "upstream_rank", "revenue": "paid"},
        amounts={"margin": "quality"},
        groups=groups | {"query": {"query": "text"}, "upstream": {"upstream_rank": "number"}},
    )
    config = sr.Config.load("config.yaml")
    config.data.train = Path("log.parquet")
    config.data.items = Path("items.parquet")

    sr.prepare(config, "prepared")
    model = sr.Model(run(config, None, Options(out=Path("trained"))))
    (exported := tiny.exported(model)).save("exported")
    tiny.exported(exported, int8=True).save("int8")
    model.predict(log).write_parquet("predicted.parquet")
    model.rank(log).write_parquet("ranked.parquet")
    with patch.object(Trainer, "validate", side_effect=[None, KeyboardInterrupt]), suppress(KeyboardInterrupt):
        run(config, None, Options(out=Path("unfinished")))
    Path("policy.yaml").write_text("rules: [{column: stock, exclude: {below: 1}, when: {country: [TH]}}]\n")
    settings = Settings(
        "exported", log="served", explore=0.5, policy="policy.yaml", store="store.db", event_log="events"
    )
    with TestClient(create_app(settings), client=("127.0.0.1", 1)) as client:
        client.post("/items", json={"items": [{"item": 1, "stock": 0}, {"item": 2, "price": 9.5}]}).raise_for_status()
        clicks = log.filter(click=1).select("page", "item", "user", label=pl.lit("click"))
        client.post("/events", json={"events": clicks.to_dicts()}).raise_for_status()
        for page in log.partition_by("page")[:10]:
            body = tiny.request(page, page_id=page["page"][0])
            body["context"] |= {"user": page["user"][0], "query": page["query"][0]}
            client.post("/rank", json=body).raise_for_status()
    make_deployment()
    for file in Path().rglob("store.db"):
        with closing(sqlite3.connect(file)) as store:
            store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for file in [*Path().rglob("store.db-*"), *Path().rglob(".*lock*")]:
        file.unlink()
