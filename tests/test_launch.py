"""The whole loop, by the commands of docs/launch.md, with simulated shoppers at a real server."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl

import slaterank as sr
from benchmarks.live_shop import visit
from slaterank.simulation.simulate import simulate
from tests.serving.test_process import serving
from tests.serving.test_routes import until

GUIDE = (Path(__file__).parents[1] / "docs/launch.md").read_text()
DAYS = {day: f"2026-01-0{day + 1}" for day in range(3, 6)}


def run(block, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", block], env=os.environ | variables | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_launch_guide(tmp_path, monkeypatch):
    first, explore, join, daily, split, read_out, roll_back = re.findall(r"```sh\n(.*?)```", GUIDE, re.S)
    monkeypatch.chdir(tmp_path)
    simulate(shop := tmp_path / "shop", 1_500, 3, "strong-bias")
    pl.read_parquet(shop / "train").write_parquet("log.parquet")
    shutil.copy(shop / "items.parquet", ".")
    run(first)

    for day, name in DAYS.items():
        with serving(*shlex.split(explore)[2:]) as (_, client):
            served = visit(shop, client.base_url.port, day, 50 if day == 5 else 800, Path("events"))
        assert set(served["arm"]) == {"old"}
        Path(f"served/{name}-parts").mkdir()
        for part in Path("served").glob("????-??-??/*.parquet"):  # the server dates its folders by the real clock
            part.rename(f"served/{name}-parts/{part.name}")
    for name in DAYS.values():
        Path(f"served/{name}-parts").replace(f"served/{name}")
    for day in (3, 4):
        run(join, DAY=DAYS[day])
    log = pl.read_parquet(f"logs/{DAYS[3]}/log.parquet")
    assert len(log) == 800 * 12 and 0.02 < log["shuffled"].mean() < 0.09
    assert log["click"].sum() == len(pl.read_parquet("events/clicks/3.parquet"))
    assert log["order"].sum() == len(pl.read_parquet("events/orders/3.parquet"))

    with serving(*shlex.split(split)[2:]) as (_, client):
        old = client.get("/health").json()["model"]
        assert "lift over the live order" in run(daily, DAY=DAYS[4], BEFORE=DAYS[3])
        new = sr.load(f"models/{DAYS[4]}").internal.version
        until(lambda: client.get("/health").json()["model"] == new)
        served = pl.concat(visit(shop, client.base_url.port, day, 400, Path("events")) for day in (6, 7))
        run(roll_back)
        until(lambda: client.get("/health").json()["model"] == old)
    assert set(served.select("arm", "model").rows()) == {("old", "upstream"), ("main", new)}
    printed = run(read_out)
    assert "order/click" in printed and "as equal buckets would give" in printed
