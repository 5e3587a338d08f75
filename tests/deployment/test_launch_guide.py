"""The commands and the requests of docs/start/launch.md, as they stand there."""

import json
import re
import shlex
import shutil
import subprocess
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest

import slaterank as sr
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from tests import tiny
from tests.deployment.shop import log_of, orders_of, write_day
from tests.serving.test_process import serving
from tests.serving.test_routes import until

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/start/launch.md").read_text()
NAMES = {"page": "page_id", "item": "item_id", "user": "user_id", "before": "clicked_before"}


def visit(client, log):
    """The log's shoppers click and order the same items, wherever those now stand."""
    log = log.with_columns(pl.col("time").dt.truncate("1d") + timedelta(hours=1))
    for page in log.rename(NAMES).cast({"time": str}).partition_by("page_id"):
        context = page.select("user_id", "country", "age", "time").row(0, named=True)
        items = page.select("item_id", "price", "quality").to_dicts()
        assert client.post("/rank", json={"page_id": page["page_id"][0], "context": context, "items": items}).is_success
    clicks = log.filter(click=1).select("page", "item", "user", "time", label=pl.lit("click"))
    for events in (clicks, orders_of(log).with_columns(label=pl.lit("order"))):
        rows = events.rename(NAMES, strict=False).cast({"time": str}).to_dicts()
        assert client.post("/events", json={"events": rows}).is_success


@pytest.mark.slow
def test_the_launch_guide(cli, tmp_path, monkeypatch, set_clock):
    monkeypatch.chdir(tmp_path)
    tiny.log(600).rename(NAMES).write_parquet("log.parquet")
    tiny.catalogue().with_columns(recalled=pl.col("item") == 39).rename(NAMES, strict=False).write_parquet(
        "items.parquet"
    )
    lines = [line for block in re.findall(r"```sh\n(.*?)```", GUIDE, re.S) for line in block.splitlines()]
    commands = {words[1]: words[1:] for words in map(shlex.split, lines)}
    assert [word for name in ("deploy", "serve", "daily") for word in commands[name] if word.startswith("-")] == []

    def run(name):
        code, out, err = cli(*commands.pop(name))
        assert code == 0, out + err
        return out

    set_clock(5.9)
    for name in ("init", "train", "deploy"):
        run(name)
    for file, text in zip(
        ("shop/policy.yaml", "launch.yaml"), re.findall(r"```yaml\n(.*?)```", GUIDE, re.S), strict=True
    ):
        Path(file).write_text(text)
    with serving(*commands.pop("serve")[1:]) as (_, client):
        first = client.get("/health").json()["model"]
        for path, body in re.findall(r"POST (\S+) +(\{.*?\})\n(?=POST|```)", GUIDE, re.S):
            assert client.post(path, json=json.loads(body)).is_success
        visit(client, log_of(5, 400))
        set_clock(6.9)
        visit(client, log_of(6, 10))  # the day that has not closed yet
        until(lambda: not list(Path("shop").glob("*/.journals/*.jsonl")))
        set_clock(7.1)
        assert run("daily").startswith("The new version")
        until(lambda: client.get("/health").json()["model"] != first)
        assert "main against old" in run("status")
        assert "order/click" in run("abtest")
        run("rollback")
        until(lambda: client.get("/health").json()["model"] == first)
        assert "sampled requests get another page" in run("apply")
        until(lambda: list(client.get("/model").json()["arms"]) == ["main", "old", "orders"])
    assert "would earn" in run("evaluate") and not commands


@pytest.mark.slow
def test_the_changelogs_move_to_a_deployment_keeps_the_store_and_the_days(
    cli, first_model, tmp_path, monkeypatch, set_clock
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first_model, "trained/live")
    sr.push("store.db", items=pl.DataFrame({"item": [7], "recalled": True}))
    write_day(tmp_path, 5)
    set_clock(7.1)
    deploy, move = re.search(r"   ```sh\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)[1].strip().splitlines()
    assert cli(*shlex.split(deploy)[1:])[0] == 0 and subprocess.run(shlex.split(move), check=False).returncode == 0
    Path("shop/policy.yaml").write_text("{rules: [{column: recalled, exclude: [true]}], arms: {}}")
    answer = json.loads(Service(Settings("shop")).reply(b'{"items": [{"item": 7}, {"item": 8}]}').body)
    assert (answer["arm"], [entry["item"] for entry in answer["items"]]) == ("main", [8])
    assert sr.daily("shop")["days"][0]["outcome"] == "learned"
