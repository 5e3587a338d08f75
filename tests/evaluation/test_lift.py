import json
import shutil

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.evaluation.context import InContext
from slaterank.evaluation.examination import Examination
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth
from tests import tiny


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Position bias is strong, and the model was trained before any shuffling."""
    before = tmp_path_factory.mktemp("before")
    folder = tmp_path_factory.mktemp("shop")
    simulate(before, 3_000, 3, "strong-bias")
    simulate(folder, 8_000, 4, "strong-bias", shuffled=0.4)
    sr.train(sr.Config.load(before / "config.yaml", ["model={width: 16, layers: 0}", "train.epochs=2"])).save(
        folder / "model"
    )
    return folder


def lifts(frame):
    return {row["label"]: row for row in frame.filter(metric="lift").rows(named=True)}


@pytest.mark.slow
def test_the_interval_covers_the_true_lift_and_a_copy_of_the_live_order_gets_zero(shop):
    log = pl.read_parquet(shop / "train").with_columns(live=-pl.col("position"))
    model = sr.load(shop / "model")
    found = lifts(sr.evaluate(model, log, baseline_score="live", shuffled="shuffled"))
    live = log.filter(~pl.col("shuffled"))
    truth = Truth(shop, live)
    before, after = truth.expected(live, "position"), truth.expected(model.rank(live))
    for label, measure in {"click": "clicks", "order": "orders", "gmv": "gmv"}.items():
        row = found[label]
        assert row["low"] < after[measure].sum() / before[measure].sum() - 1 < row["high"] < row["low"] + 0.15
        assert row["diff"] == pytest.approx(row["value"], abs=1e-9)


def test_with_a_given_position_bias_the_lift_is_the_formula(served, monkeypatch):
    monkeypatch.setattr(InContext, "_usual_factors", np.ones((1, 2)))  # as if the items above did nothing on average
    theta = pl.Series([1.0, 0.5, 0.25, 0.2, 0.1, 0.1, 0.1])
    log = tiny.log(100, seed=1)
    text = (served / "config.yaml").read_text()
    (served / "config.yaml").write_text(text.replace("position_bias: null", f"position_bias: {theta[:5].to_list()}"))
    ranker = (model := sr.load(served)).internal

    def first_slot_rates(pages):
        bodies = map(tiny.request, pages.partition_by("page"))
        encoded = (tiny.encode(model, body["items"], **body["context"]) for body in bodies)
        logits = (ranker.scorer.shown_logits(own.inputs, own.lengths) for own in encoded)
        return pl.concat(pl.Series(ranker.scorer.probabilities(own, 0)[:, 0]) for own in logits)

    new = model.rank(log).join(log.with_columns(shown=first_slot_rates(log)), ["page", "item"], maintain_order="left")
    now = theta.gather(new["rank"] - 1)
    then = theta.gather(new["position"] - 1)
    earned = now * first_slot_rates(new) + now / then * (new["click"] - then * new["shown"])
    assert lifts(sr.evaluate(model, log))["click"]["value"] == pytest.approx(
        earned.sum() / log["click"].sum() - 1, abs=1e-4
    )


def test_without_shuffled_rows_there_is_no_lift(cli, shop):
    command = ("evaluate", shop / "model", shop / "test.parquet")
    _, out, err = cli(*command, "--json")
    assert "lift" not in {row["metric"] for row in json.loads(out)["metrics"]} and "--explore 0.05" in err


@pytest.mark.slow
def test_the_gate_passes_a_good_model_and_stops_a_bad_or_miscalibrated_one(cli, shop, tmp_path):
    bad = tiny.with_rank(shutil.copytree(shop / "model", tmp_path / "bad"), value={"gmv": -1})
    flags = ("--shuffled", "shuffled", "--fail-if-worse")
    log = shop / "train"
    code, out, _ = cli("evaluate", shop / "model", log, *flags, "--details", "--report", tmp_path / "r.html")
    assert code == 0 and "users in each arm" in out and "lift over the live order" in out
    assert all(text in (tmp_path / "r.html").read_text() for text in ("would earn", "passes", "osition bias"))
    for more in ((), ("--baseline", shop / "model")):
        code, out, _ = cli("evaluate", bad, log, *flags, *more)
        assert code == 3 and "earn less" in out
    pl.read_parquet(shop / "test.parquet").with_columns(order="click").write_parquet(tmp_path / "off.parquet")
    code, out, _ = cli("evaluate", shop / "model", tmp_path / "off.parquet", *flags)
    assert code == 3 and "Gate, fails: calibration of order" in out
    _, out, _ = cli("evaluate", shop / "model", tmp_path / "off.parquet", *flags, "--baseline", shop / "model")
    assert "Gate, passes: calibration of order" in out  # as in a sale, the baseline is just as far off


def test_python_gives_the_gates_verdict_and_the_groups_importances(model):
    found = sr.evaluate(model, tiny.log(400, seed=1), gate=True, importances=True)
    assert found.filter(metric="gate").select("slice", "value").rows() == [("passes", 0)]
    importances = found.filter(metric="importance").sort("value")
    assert set(importances["slice"]) >= set(model.config.groups) and importances["slice"][-1] in ("cross", "@relative")


@pytest.mark.slow
def test_training_learns_the_bias_from_shuffled_rows_and_without_them_says_what_would_settle_it(shop, caplog):
    config = sr.Config.load(shop / "config.yaml", ["model={width: 8, layers: 0}", "train.epochs=1"])
    examination = sr.train(config).internal.corrections.position_bias.examination
    assert examination[[0, 1, 3, 7]] == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8], rel=0.25)
    config.columns.shuffled = None
    fixed = sr.train(
        config, pl.read_parquet(shop / "test.parquet").filter(~pl.col("shuffled"))
    ).internal.corrections.position_bias
    assert not fixed.logits.any() and "To settle it" in caplog.text
    assert all(1 / slot < rate < 1 for slot, rate in enumerate(fixed.examination[1:], 2))  # less bias than there is


def test_where_the_slot_does_not_matter_the_verdict_points_to_ndcg(cli, served, tmp_path):
    log = tiny.log(3_000, seed=2, size=(4, 5)).with_columns(mixed=True, own=pl.when(pl.col("item") > 0).then("price"))
    log.with_columns(click=pl.col("quality") > 0, order=pl.col("quality") > 1).write_parquet(tmp_path / "log.parquet")
    flags = ("--shuffled", "mixed", "--baseline-score", "own", "--details")
    printed = cli("evaluate", served, tmp_path / "log.parquet", *flags)[1]
    assert "Judge by NDCG" in printed
    assert f"{log['own'].null_count():,} rows have no baseline score" in printed


def test_a_ratio_of_noisy_rates_is_unbiased_and_its_draws_have_its_spread():
    rng = np.random.default_rng(0)
    clicks = np.array([30, 10])
    found = []
    for _ in range(2_000):
        counted = rng.poisson(clicks)
        rates = np.vstack([counted, rng.poisson(counted, (200, 2))]) + 0.5
        draws = Examination(None, rates, None).ratios(np.array([0]), np.array([1]))[:, 0]
        found.append((draws[0], draws[1:].std()))
    values, spreads = np.array(found).T
    assert values.mean() == pytest.approx(3, rel=0.04)
    assert spreads.mean() == pytest.approx(values.std(), rel=0.25)


def test_training_refuses_a_shuffled_column_that_the_config_does_not_name():
    with pytest.raises(sr.SlaterankError, match=r"set columns\.shuffled"):
        sr.train(tiny.config("train.epochs=1"), tiny.log(30).with_columns(shuffled=True), items=tiny.catalogue())
