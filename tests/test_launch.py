"""The whole loop, by the commands of docs/launch.md, with simulated shoppers at a real server."""

import re
import sys

import polars as pl
import pytest

import slaterank as sr
from benchmarks import launch as guide
from tests.serving.test_routes import until

# The command, with the quick tracer of the other tests.
COMMAND = f"""#!{sys.executable}
import sys
from slaterank.cli import main
if sys.argv[1] == "export":
    sys.path.append({str(guide.ROOT)!r})
    from slaterank.model import tracing
    from tests.conftest import trace_quickly
    tracing._graph = trace_quickly
main()
"""


def test_the_launch_guide(tmp_path):
    (command := tmp_path / "slaterank").write_text(COMMAND)
    command.chmod(0o755)
    sr.simulate(tmp_path / "shop", pages=1_200, days=3, preset="returns")
    launch = guide.Launch(tmp_path / "shop", tmp_path, bin_folder=tmp_path)
    init, rest = guide.FIRST.split("slaterank train")
    launch.run(init)
    # Days this small can only pass a lenient gate.
    config = re.sub(r"tolerance: [\d.]+", "tolerance: 0.9", (tmp_path / "config.yaml").read_text())
    (tmp_path / "config.yaml").write_text(config + "train: {epochs: 1}\n")
    launch.run(f"slaterank train{rest}{guide.PUSH}")

    guide_explores = guide.SERVE
    shown = []
    days = []
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(guide, "SERVE", guide_explores.replace("0.05", "0.5").replace("--workers 2", ""))
        for day, share in ((3, 1), (4, 0.5)):
            with launch.serving(share) as (client, _):
                shown.append(launch.visit(client, day, 250))
            days.append(launch.close_day(day))
        assert set(shown[0]["arm"]) == {"old"} and (shown[1]["item_id"] % 50 > 0).all()

        launch.run(guide.DAILY, DAY=days[0])
        log = pl.read_parquet(tmp_path / f"logs/{days[0]}/log.parquet")
        assert (len(log), log["click"].sum(), log["order"].sum()) == (
            3_000,
            *shown[0].select("click", "order").sum().row(0),
        )
        assert (
            log["gmv"].sum() == pytest.approx(shown[0]["revenue"].sum()) and log["clicked_before"].list.len().sum() > 0
        )

        with launch.serving(0.5) as (client, _):
            old = client.get("/health").json()["model"]
            assert "Gate, passes: lift of gmv" in launch.run(guide.DAILY, DAY=days[1])[1]
            until(lambda: client.get("/health").json()["model"] != old)
            launch.run(guide.ROLL_BACK)
            until(lambda: client.get("/health").json()["model"] == old)
    assert "lift over the live order" in launch.run(guide.LIFT, DAY=days[0])[1]
    printed = launch.run(guide.READ_OUT, TEST_DAYS=days[1])[1]
    assert "order/click" in printed and "as equal buckets would give" in printed
