import json
from importlib.metadata import version
from pathlib import Path

import polars as pl
import pytest

from tests import tiny

RANKLENS = Path(__file__).parents[3] / "shared/data/ranklens"


def test_evaluate_prints_only_json_or_a_table_with_the_caveat(cli, folder, tmp_path):
    tiny.log(30, seed=1).write_parquet(log := tmp_path / "log.parquet")
    rows = json.loads(cli("evaluate", folder, log, "--json", "--baseline", folder, "--by", "brand")[1])["metrics"]
    assert list(rows[0]) == ["label", "metric", "slice", "value", "low", "high", "diff", "diff_low", "diff_high"]
    assert {row["metric"] for row in rows} == {"auc", "gauc", "page_auc", "logloss", "calibration", "ndcg@10"}
    assert {row["slice"] for row in rows} == {"all", "b0", "b1", "b2", "b3"}
    out = cli("evaluate", folder, log)[1]
    assert out.startswith("What the model's pages would earn") and len(out.splitlines()) < 12
    out = cli("evaluate", folder, log, "--details")[1]
    assert "position alone" in out and "shown order" in out and "copies the old ranker" in out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nothing.yaml --out m", "nothing.yaml: No such file"),
        ("train config.yaml --out .", "not a slaterank model"),
        ("rank nothing log.parquet --out o.csv", "not a model folder"),
        ("rank MODEL nothing.csv --out o.csv", "nothing.csv: no Parquet"),
        ("rank MODEL log.parquet --out o.xls", "must end in"),
        ("rank MODEL log.parquet --out o.csv --page-size 0", "1 or more"),
        ("predict MODEL log.parquet --out log.parquet", "would be lost"),
        ("predict MODEL . --out log.parquet", "would be lost"),
        ("predict MODEL log.parquet --out log.parquet/o.csv", "log.parquet"),
        ("evaluate MODEL log.parquet --by contry", "Did you mean 'country'"),
        ("export MODEL --out MODEL", "would be lost"),
        ("evaluate MODEL log.parquet --report log.parquet/r.html", "cannot be written"),
        ("serve MODEL --arm b=upstream", "NAME=MODEL:SHARE"),
        ("simulate --out s --preset big", "big"),
    ],
)
def test_a_mistake_exits_2_with_a_message(cli, folder, tmp_path, monkeypatch, command, message):
    tiny.project(tmp_path)
    monkeypatch.chdir(tmp_path)
    code, out, err = cli(*(folder if word == "MODEL" else word for word in command.split()))
    assert (code, out) == (2, "") and message in err


def test_the_version_is_the_packages(cli):
    assert cli("--version")[:2] == (0, f"slaterank {version('slaterank')}\n")


@pytest.mark.skipif(not RANKLENS.exists(), reason="RankLens is not beside the checkout")
@pytest.mark.slow
def test_ranklens_from_init_to_pages(cli, tmp_path):
    sources = [RANKLENS / "train.parquet", "--valid", RANKLENS / "valid.parquet", "--items", RANKLENS / "items.parquet"]
    assert cli("init", *sources, "--out", tmp_path / "c.yaml")[0] == 0
    assert cli("train", tmp_path / "c.yaml", "--out", tmp_path / "m", "--set", "train.epochs=1")[0] == 0
    assert (
        cli("rank", tmp_path / "m", RANKLENS / "test.parquet", "--out", tmp_path / "r.parquet", "--page-size", 10)[0]
        == 0
    )
    log = pl.read_parquet(RANKLENS / "test.parquet").join(
        pl.read_parquet(tmp_path / "r.parquet"), ["page_id", "item_id"], how="left"
    )
    best = pl.col("click").rank("ordinal", descending=True)
    found, ideal = ((pl.col("click") / (rank + 1).log(2)).filter(rank <= 10).sum() for rank in (pl.col("rank"), best))
    assert log.group_by("page_id").agg(ndcg=found / ideal)["ndcg"].drop_nans().mean() >= 0.6
