"""The examples that need no server of their own. tests/deployment runs the others."""

import re
import shutil
import subprocess
from pathlib import Path

import httpx
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from examples.caller import Results, post_events
from examples.tune import tune
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny

ROOT = Path(__file__).parents[1]


def test_the_caller_pages_through_the_hits_and_falls_back(tmp_path):
    config = tiny.config("columns.item=item_id", "groups={item: {price: number}}", "train.epochs=1")
    sr.train(config, tiny.log(30).rename({"item": "item_id"})).save(tmp_path)
    hits = [{"item_id": at, "price": 1 + at} for at in range(30)]
    results = Results(TestClient(create_app(Settings(tmp_path))), {}, hits)
    first, second = results.next_page(10), results.next_page(10)
    results._client = httpx.Client(
        base_url="http://server", transport=httpx.MockTransport(lambda _: httpx.Response(503))
    )
    assert first != hits[:10] and results.next_page() == [hit for hit in hits if hit not in first + second]
    assert not results.next_page()


def test_the_caller_posts_events_again_after_an_outage_and_loses_only_a_bad_one(exported, tmp_path):
    server = TestClient(create_app(Settings(exported, event_log=tmp_path)))
    outage = [httpx.Response(503)]

    def forward(request):
        if outage:
            return outage.pop()
        return httpx.Response(server.post("/events", content=request.content).status_code)

    events = [
        {"label": label, "user": "u1", "item": at} for at, label in enumerate(["click", "clack", "click", "click"])
    ]
    post_events(httpx.Client(base_url="http://server", transport=httpx.MockTransport(forward)), events)
    server.app.state.service.stop()
    assert sorted(pl.read_parquet(tmp_path / "click/*/*.parquet")["item"].cast(int)) == [0, 2, 3]


def test_the_search_over_settings(tmp_path):
    tiny.log(20, seed=1).write_parquet(tmp_path / "valid.parquet")
    data = {"train": "log.parquet", "valid": "valid.parquet", "items": "items.parquet"}
    study = tune(str(tiny.project(tmp_path, tiny.log(30), data=data)), 2, str(tmp_path / "prepared"))
    assert len({trial.value for trial in study.trials}) == 2


def test_the_alerts_name_real_metrics_and_pass_promtool(exported, tmp_path):
    offered = TestClient(create_app(Settings(exported, log=tmp_path))).get("/metrics").text
    used = re.findall(r"slaterank_\w+", (ROOT / "examples/alerts.yaml").read_text())
    assert [name for name in used if not re.search(rf"^{name}\b", offered, re.M)] == []
    if not (promtool := shutil.which("promtool") or shutil.which(ROOT / ".tools/bin/promtool")):
        pytest.skip("There is no promtool here.")
    subprocess.run([promtool, "check", "rules", ROOT / "examples/alerts.yaml"], check=True)
