"""The gate, real money, and verdicts on equal terms."""

import json

import numpy as np
import polars as pl
import pytest
import yaml

import slaterank as sr
from tests import tiny

LOG = tiny.log(500, seed=2)


def with_gate(folder, *checks):
    raw = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(raw | {"gate": list(checks)}, sort_keys=False))
    return folder


def test_the_gate_passes_fails_or_cannot_tell(cli, served, exported, tmp_path):
    LOG.write_parquet(log := tmp_path / "log.parquet")
    LOG.head(150).write_parquet(small := tmp_path / "small.parquet")
    ndcg = {"label": "gmv", "metric": "ndcg@10", "tolerance": 0.02}

    def gate(model, source=log):
        code, out, _ = cli("evaluate", model, source, "--baseline", exported, "--fail-if-worse")
        return code, [line for line in out.splitlines() if line.startswith("Gate")]

    code, lines = gate(with_gate(served, ndcg, {"label": "click", "metric": "logloss", "by": "country"}))
    assert code == 0 and len(lines) == 5 and all(line.startswith("Gate, passes") for line in lines)
    code, lines = gate(served, small)
    assert code == 4 and "times as much data" in lines[0]
    assert gate(with_gate(served, {"label": "gmv", "metric": "lift"}))[0] == 4
    assert gate(tiny.with_rank(with_gate(served, ndcg), value={"gmv": -1}))[0] == 3
    code, _, err = cli("evaluate", with_gate(served, ndcg | {"label": "ordr"}), log, "--fail-if-worse")
    assert code == 2 and "Did you mean 'order'" in err


def test_a_model_of_noise_is_never_better_than_the_true_relevance():
    def log(seed):
        rng = np.random.default_rng(seed)
        rows = pl.DataFrame(
            {"page": np.arange(3_000) // 10, "position": np.arange(3_000) % 10 + 1, "item": range(3_000)}
        )
        rows = rows.with_columns(
            noise=rng.random(3_000), relevance=rng.uniform(0.5, 1, 3_000), ad=rng.random(3_000) < 0.3
        )
        return rows.with_columns(click=pl.Series(rng.random(3_000)) < pl.col("relevance") / pl.col("position"))

    config = sr.Config(
        columns={"page": "page", "item": "item", "position": "position"},
        labels=["click"],
        groups={"item": {"noise": "number"}},
        model={"width": 8, "heads": 2},
        rank={"rules": [{"column": "ad", "values": [True], "slots": [1]}]},
    )
    rows = sr.evaluate(sr.train(config, log(0)), log(1), baseline_score="relevance").drop_nulls("diff")
    assert set(rows["metric"]) >= {"auc", "gauc", "ndcg@10"} and (rows["diff_low"] <= 0).all()


@pytest.fixture(scope="module")
def paid_model():
    """Brand b0 sells in threes, one order is huge, and margins fall with the item's number."""
    units = 1 + 2 * (pl.col("item") % 4 == 0)
    log = LOG.with_columns(paid=pl.col("order") * pl.col("price") * units, profit=15.0 - pl.col("item"))
    log[log["order"].cast(bool).arg_true()[1], "paid"] = 1e7
    config = tiny.config("columns.revenue=paid", "amounts={margin: profit}", "train.epochs=1")
    return sr.train(config, log, items=tiny.catalogue()), log


def test_revenue_is_learned_and_one_huge_order_decides_nothing(paid_model):
    model, log = paid_model
    ranked = model.rank(log).join(log, ["page", "item"])
    factors = ranked.group_by(in_threes=pl.col("item") % 4 == 0).agg(
        factor=(pl.col("value") / pl.col("p_order") / pl.col("price")).mean()
    )
    assert dict(factors.rows()) == pytest.approx({True: 3, False: 1}, rel=0.15)


def test_an_amount_is_weighted_judged_and_may_be_a_loss(cli, paid_model, tmp_path):
    model, log = paid_model
    model.save(tmp_path / "model")
    tiny.with_rank(tmp_path / "model", value={"margin": 1})
    ranked = sr.rank(tmp_path / "model", log).join(log, ["page", "item"])
    assert ranked["value"].to_list() == pytest.approx((ranked["p_order"] * ranked["profit"]).to_list(), abs=1e-5)
    rows = sr.evaluate(tmp_path / "model", log.with_columns(shuffled=True), baseline=model, shuffled="shuffled")
    assert rows.filter(label="margin", metric="ndcg@10")["diff"].item() > 0
    assert {"gmv", "margin"} <= set(rows.filter(metric="lift")["label"])


def test_evaluate_says_how_far_down_the_list_a_model_reaches(cli, tmp_path):
    log = LOG.head(600).with_columns(upstream_rank="position")
    log = log.with_columns(pl.when(pl.col("position") <= 3).then("position"))
    config = tiny.config("columns.upstream_rank=upstream_rank", "data.skip_unshown=true", "train.epochs=1")
    sr.train(config, log, items=tiny.catalogue()).save(tmp_path / "model")
    log.write_parquet(tmp_path / "log.parquet")
    logged, reach = json.loads(cli("evaluate", tmp_path / "model", tmp_path / "log.parquet", "--json")[1])["reach"]
    assert logged["unshown"] == 0
    assert 0.2 < reach["unshown"] < 0.6 and reach["deep_rank"] > 3


def test_for_a_scheduler_and_a_notebook(cli, tmp_path):
    out = cli("train", tiny.project(tmp_path), "--out", tmp_path / "model", "--json")[1]
    model = sr.export(tmp_path / "model", tmp_path / "served")
    assert json.loads(out)["curves"] == model.curves.to_dicts() and "validation" in model.curves["split"]
    assert sr.predict(tmp_path / "served", LOG.head(9)).equals(model.predict(LOG.head(9)))
