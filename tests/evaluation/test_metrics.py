import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

import slaterank as sr
from slaterank.corrections.resampling import BUCKETS
from slaterank.evaluation import sums
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.evaluation.sums import ALL, PooledAuc, Where, interval
from slaterank.evaluation.verdicts import notes
from tests import tiny

LOG = tiny.log(150, seed=1, size=(2, 16))


def values(frame, **where):
    return dict(frame.filter(**where).select("metric", "value").rows())


def ndcg(log, ranked, gain):
    pages = log.join(ranked, ["page", "item"]).with_columns(gain=gain).partition_by("page")
    return np.mean([ndcg_score([page["gain"]], [-page["rank"]], k=10) for page in pages if page["gain"].sum()])


@pytest.mark.parametrize("country", ["all", "NA"])
def test_the_metrics_equal_scikit_learns(model, country, tmp_path):
    model.save(tmp_path)
    (tmp_path / "config.yaml").write_text((tmp_path / "config.yaml").read_text().replace("gmv: 1.0", "order: 1.0"))
    by_order = sr.load(tmp_path)
    log = LOG.filter(country=country) if country != "all" else LOG
    log = log.with_columns(p=model.predict(log)["p_order"])
    pages = log.group_by("page").agg(pl.col("order").max(), any=1 - (1 - pl.col("p")).product())
    mixed = [page for page in log.partition_by("page") if page["order"].n_unique() == 2]
    found = sr.evaluate(model, LOG, by="country")
    assert values(found, label="order", slice=country) == pytest.approx(
        {
            "auc": roc_auc_score(log["order"], log["p"]),
            "gauc": np.average(
                [roc_auc_score(page["order"], page["p"]) for page in mixed], weights=list(map(len, mixed))
            ),
            "page_auc": roc_auc_score(pages["order"], pages["any"]),
            "logloss": log_loss(log["order"], log["p"]),
            "calibration": log["p"].sum() / log["order"].sum(),
            "ndcg@10": ndcg(log, by_order.rank(log), pl.col("order")),
        },
        rel=1e-5,
    )
    gmv = ndcg(log, model.rank(log), pl.col("price") * pl.col("order"))
    assert values(found, label="gmv", slice=country) == pytest.approx({"ndcg@10": gmv})
    assert found.select((pl.col("low") <= pl.col("value")) & (pl.col("value") <= pl.col("high"))).to_series().all()


def test_the_intervals_are_those_of_a_plain_bootstrap_over_users(model):
    log = LOG.with_columns(p=model.predict(LOG)["p_click"])
    users = log.partition_by("user")
    rng = np.random.default_rng(0)
    draws = [pl.concat(users[at] for at in rng.integers(len(users), size=len(users))) for _ in range(400)]
    oracles = {
        "auc": lambda draw: roc_auc_score(draw["click"], draw["p"]),
        "logloss": lambda draw: log_loss(draw["click"], draw["p"]),
        "calibration": lambda draw: draw["p"].sum() / draw["click"].sum(),
    }
    found = sr.evaluate(model, LOG).filter(label="click")
    for metric, oracle in oracles.items():
        low, high = np.quantile(list(map(oracle, draws)), [0.025, 0.975])
        assert found.filter(metric=metric).select("low", "high").row(0) == pytest.approx(
            (low, high), abs=0.12 * (high - low)
        )


def test_a_score_column_is_a_baseline(model):
    rows = sr.evaluate(model, LOG, baseline_score="quality").filter(label="click")
    by_quality = LOG.select("page", "item", rank=(-pl.col("quality")).rank().over("page"))
    baseline = dict(rows.select("metric", pl.col("value") - pl.col("diff")).rows())
    assert baseline["auc"] == pytest.approx(roc_auc_score(LOG["click"], LOG["quality"]))
    assert baseline["ndcg@10"] == pytest.approx(ndcg(LOG, by_quality, pl.col("click")), abs=1e-3)
    assert baseline["logloss"] is baseline["calibration"] is None


def test_items_that_the_model_cannot_tell_apart_get_the_mean_over_their_orders(model):
    twins = LOG.head(1).drop("item", "position", "click").join(pl.DataFrame({"item": list("abcd")}), how="cross")
    for clicked in "ad":
        log = twins.with_columns(click=pl.col("item") == clicked, order=0, position=pl.int_range(1, 5))
        assert values(sr.evaluate(model, log), label="click")["ndcg@10"] == pytest.approx(0.6404, abs=1e-4)


def test_a_number_with_many_values_is_sliced_into_bins_and_drift_is_named(model, caplog):
    assert sr.evaluate(model, LOG, by="quality")["slice"].n_unique() == 11
    assert "drifted" not in caplog.text
    sr.evaluate(model, LOG.with_columns(age=pl.col("age") + 500, country=pl.lit("new"), quality=None))
    for finding in (
        "'age' has drifted: 100%",
        "'country' has drifted: it is unknown",
        "'quality' has drifted: it is missing",
    ):
        assert finding in caplog.text


def test_graded_labels_rank_by_expected_gain_and_ndcg_uses_the_gains():
    def graded(log):
        return log.with_columns(grade=(pl.col("quality") * 1.2 + 1).round().clip(0, 3))

    config = tiny.config("labels=[grade]", "gains={grade: {1: 1, 2: 3, 3: 7}}", "columns.price=null")
    model = sr.train(config, graded(tiny.log(400)), items=tiny.catalogue())
    log = graded(LOG)
    ranked = model.rank(log)
    gain = 2 ** pl.col("grade") - 1
    assert values(sr.evaluate(model, log))["ndcg@10"] == pytest.approx(ndcg(log, ranked, gain))
    means = log.join(ranked, ["page", "item"]).group_by("grade").agg(pl.col("value", "p_grade").mean()).sort("grade")
    assert means["value"].is_sorted() and means["value"][3] > 4 and means["p_grade"][3] <= 1


def test_reranked_ndcg_cannot_see_the_logged_order(model):
    best_first = LOG.with_columns(position=(-pl.col("click") - pl.col("order")).rank("ordinal").over("page"))
    one, other = (sr.evaluate(model, log).filter(metric="ndcg@10")["value"] for log in (LOG, best_first))
    assert one.to_list() == pytest.approx(other.to_list())
    assert evaluate_log(model.internal, best_first).reference["click", "ndcg@10", "all"][0] == pytest.approx(1)


def test_pages_without_both_outcomes_are_counted(model):
    pages = LOG.group_by("page").agg(none=pl.col("click").max() == 0, only=pl.col("click").min() == 1)
    note = notes(evaluate_log(model.internal, LOG))[0]
    assert f"{pages['none'].sum()} pages with no positive" in note and f"{pages['only'].sum()} with only" in note


def test_a_log_without_positives_gives_nulls(model):
    found = values(sr.evaluate(model, LOG.with_columns(order=0)), label="order")
    assert [metric for metric, value in found.items() if value is not None] == ["logloss"]


def test_differences_are_paired(model):
    other = sr.train(tiny.config("train.seed=1"), tiny.log(), items=tiny.catalogue())
    row = sr.evaluate(model, LOG, baseline=other).row(0, named=True)
    assert row["diff"] == pytest.approx(row["value"] - sr.evaluate(other, LOG)["value"][0])
    assert row["diff_high"] - row["diff_low"] < row["high"] - row["low"]
    assert not sr.evaluate(model, LOG, baseline=model).select("diff", "diff_low", "diff_high").to_numpy().any()


def test_users_are_resampled_and_not_pages(model):
    copies = pl.concat(LOG.with_columns(pl.col("page") + str(copy)) for copy in range(6))
    once, by_user, by_page = (
        sr.evaluate(model, log).select("low", "high").row(0, named=True) for log in (LOG, copies, copies.drop("user"))
    )
    assert by_user == pytest.approx(once, rel=1e-4)
    assert by_page["high"] - by_page["low"] < 0.6 * (once["high"] - once["low"])


def pooled(scores, is_positive, weights, buckets):
    area = PooledAuc()
    for rows in np.array_split(np.arange(len(scores)), 5):
        area.add(Where(buckets[rows], np.zeros(len(rows), int)), scores[rows], is_positive[rows], weights[rows])
    return area.draws()[ALL]


def test_pooled_auc_is_exact_with_ties_weights_and_spills_and_its_interval_is_the_bootstraps(monkeypatch):
    monkeypatch.setattr(sums, "_RUN_BYTES", 5_000)
    rng = np.random.default_rng(0)
    scores = rng.random(3_000).round(2)
    weights = rng.random(3_000)
    buckets = rng.integers(BUCKETS, size=3_000)
    is_positive = rng.random(3_000) < scores / 2
    value, low, high = interval(pooled(scores, is_positive, weights, buckets))
    assert value == pytest.approx(roc_auc_score(is_positive, scores, sample_weight=weights), abs=1e-12)
    plain = [
        roc_auc_score(is_positive, scores, sample_weight=weights * draw[buckets]) for draw in sums.resampling()[1:300]
    ]
    assert (low, high) == pytest.approx(np.quantile(plain, [0.025, 0.975]), abs=0.004)
