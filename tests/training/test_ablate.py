import json

import numpy as np
import pytest

from slaterank.training.ablate import Runs, without_each_group
from tests import tiny


def rows_of(out):
    rows = json.loads((out / "ablation.json").read_text())["metrics"]
    return {row["variant"]: row for row in rows if (row["label"], row["metric"]) == ("click", "auc")}


@pytest.mark.slow
def test_planted_groups_come_out_as_such(cli, tmp_path):
    log = tiny.log(1_000)
    groups = {"decisive": {"quality": "number"}, "useless": {"noise": "number"}}
    sections = {"groups": groups, "labels": ["click"], "model": {"width": 8, "layers": 1, "derived": []}}
    config = tiny.project(tmp_path, log.with_columns(noise=np.random.default_rng(0).normal(size=len(log))), **sections)
    assert cli("ablate", config, "--out", tmp_path / "out", "--groups", "--seeds", 2)[0] == 0
    rows = rows_of(tmp_path / "out")
    assert rows["without decisive"]["verdict"] == "worse" and rows["without decisive"]["diff"] < -0.2
    assert rows["without useless"]["verdict"] == "within noise"


def test_without_the_item_there_are_no_rates_of_it(tmp_path):
    data = tiny.prepared(tmp_path, tiny.log())
    config, _ = without_each_group(data.encoder.config, data.encoder.layout)["without item"]
    assert [f.name for f in Runs(data, tmp_path).data(config).encoder.layout.fields if f.group == "@rates"] == [
        "country"
    ]


@pytest.mark.slow
def test_the_ladder_has_a_fair_control_and_continues_where_it_stopped(cli, tmp_path):
    command = ("ablate", tiny.project(tmp_path, train={"epochs": 1}), "--out", tmp_path / "out", "--seeds", 1)
    assert "+ energy norm" in cli(*command)[1]
    rows = rows_of(tmp_path / "out")
    assert rows["flat, as many parameters"]["parameters"] == pytest.approx(rows["group tokens"]["parameters"], rel=0.01)
    assert rows["flat"]["parameters"] < rows["group tokens"]["parameters"] < rows["+ gates"]["parameters"]
    assert "Ablation: auc" in (tmp_path / "out/report.html").read_text()
    next((tmp_path / "out/runs").glob("*.json")).unlink()
    assert cli(*command)[2].count("already done") == 4
    assert [row["value"] for row in rows_of(tmp_path / "out").values()] == [row["value"] for row in rows.values()]
