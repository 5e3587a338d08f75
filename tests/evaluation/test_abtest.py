import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.evaluation.abtest import Design, abtest

TWO_ARMS = Design("user", "bucket", ["0"], ["1"], ["gmv"])
POOLED = Design("user", "bucket", ["0", "1"], ["2", "3"], ["gmv"])


def users(seed, count=4_000, buckets=2, lift=0.0):
    """Most buy nothing, and a few buy a great deal."""
    rng = np.random.default_rng(seed)
    bucket = rng.integers(buckets, size=count)
    habit = rng.lognormal(0, 1.1, count)
    gmv = habit * (rng.random(count) < 0.3) * rng.lognormal(3, 0.5, count) * (1 + lift * (bucket >= buckets / 2))
    return pl.DataFrame(
        {
            "user": range(count),
            "bucket": bucket,
            "gmv": gmv,
            "before": habit,
            "country": rng.choice(["NA", "TH"], count),
        }
    )


def trials(seeds, lift):
    """Each trial is one slice, with users of its own."""
    rows = []
    for part in np.array_split(seeds, 4):
        frames = [
            users(seed, lift=lift).with_columns(pl.col("user") + seed * 10**4, trial=seed) for seed in part.tolist()
        ]
        rows += abtest(pl.concat(frames), replace(TWO_ARMS, by="trial")).rows[1:]
    assert len(rows) == len(seeds)
    return rows


@pytest.mark.slow
def test_500_trials_with_heavy_tails_hold_their_error_rates():
    alarms = np.mean([row["p"] < 0.05 for row in trials(range(500), 0)])
    covered = np.mean([row["low"] <= 0.1 <= row["high"] for row in trials(range(500, 1_000), 0.1)])
    print(f"significant {alarms:.1%}, covered {covered:.1%}")
    assert 0.03 <= alarms <= 0.07 and 0.93 <= covered <= 0.97


def test_daily_rows_equal_one_row_per_user_and_the_covariate_narrows_the_interval(cli, tmp_path):
    whole = users(0, buckets=4, lift=0.2)
    pl.concat(whole.with_columns(gmv=pl.col("gmv") * share) for share in (0.25, 0.75)).write_csv(tmp_path / "daily.csv")
    flags = [
        "--unit",
        "user",
        "--bucket",
        "bucket",
        "--control",
        "0,1",
        "--treatment",
        "2,3",
        "--metric",
        "gmv",
        "--by",
        "country",
    ]
    rows = json.loads(cli("abtest", tmp_path / "daily.csv", *flags, "--json")[1])["metrics"]
    control, treatment = (whole.filter((pl.col("bucket") >= 2) == arm)["gmv"].mean() for arm in (False, True))
    assert [row["slice"] for row in rows] == ["all", "NA", "TH"]
    assert rows[0] == pytest.approx(abtest(whole, POOLED).rows[0])
    assert list(rows[0]) == ["metric", "slice", "control", "treatment", "lift", "low", "high", "p"]
    assert rows[0]["lift"] == pytest.approx(treatment / control - 1)
    adjusted = json.loads(cli("abtest", tmp_path / "daily.csv", *flags, "--before", "gmv=before", "--json")[1])[
        "metrics"
    ][0]
    assert adjusted["high"] - adjusted["low"] < rows[0]["high"] - rows[0]["low"]
    assert "Sample ratio" in cli("abtest", tmp_path / "daily.csv", *flags)[1]


def test_the_checks_pass_a_fair_split_and_catch_an_unfair_one():
    fair = users(1, buckets=4)
    assert [passed for passed, _ in abtest(fair, POOLED).checks] == [True, True, True]
    lossy = fair.filter((pl.col("bucket") < 2) | (pl.col("user") % 4 > 0))
    passed, finding = abtest(lossy, POOLED).checks[0]
    assert not passed and "sample ratio mismatch" in finding
    skewed = fair.with_columns(gmv=pl.col("gmv") + 30 * (pl.col("bucket") == 1))
    assert [passed for passed, _ in abtest(skewed, POOLED).checks] == [True, False, True]


def test_a_user_in_both_arms_and_an_empty_bucket_are_errors():
    with pytest.raises(sr.SlaterankError, match="'0' is in both arms"):
        abtest(pl.concat([users(0), users(0).head(1).with_columns(bucket=1 - pl.col("bucket"))]), TWO_ARMS)
    with pytest.raises(sr.SlaterankError, match="no row is in bucket '2'"):
        abtest(users(0), POOLED)


def test_unequal_shares_ratio_metrics_and_slices_that_differ_only_in_spelling(cli, tmp_path):
    log = users(0, buckets=4).with_columns(
        bucket=pl.col("bucket") // 3, city=pl.Series(["Huế", "HUE\u0302\u0301"] * 2_000)
    )
    log.write_parquet(tmp_path / "log.parquet")
    command = (
        "abtest",
        tmp_path / "log.parquet",
        "--unit",
        "user",
        "--bucket",
        "bucket",
        "--control",
        0,
        "--treatment",
        1,
    )
    assert "mismatch" in cli(*command, "--metric", "gmv")[2]
    _, out, err = cli(*command, "--metric", "gmv/before", "--shares", "0.75,0.25", "--by", "city", "--json")
    whole, _ = json.loads(out)["metrics"]
    treated = log.filter(bucket=1)
    assert "mismatch" not in err and whole["treatment"] == pytest.approx(treated["gmv"].sum() / treated["before"].sum())


def test_a_smaller_loss_is_a_gain_and_guests_are_left_out(caplog):
    rng = np.random.default_rng(0)
    users = pl.DataFrame({"user": range(400), "arm": np.arange(400) % 2}).cast({"user": str})
    users = users.with_columns(margin=pl.Series(rng.normal(-4, 1, 400)) + 2 * pl.col("arm"))
    guests = users.head(10).with_columns(user=pl.lit("NULL"))
    (row,) = sr.abtest(pl.concat([users, guests]), "user", "arm", 0, 1, "margin").rows(named=True)
    assert 0.4 < row["low"] < row["lift"] < row["high"] < 0.6 and "10 rows have no 'user'" in caplog.text
    (row,) = sr.abtest(users.with_columns(pl.col("margin") + 3), "user", "arm", 0, 1, "margin").rows(named=True)
    assert 1 < row["low"] < row["lift"] < row["high"]


def test_a_treatment_that_moves_people_between_slices_is_noticed(caplog):
    user = pl.int_range(4_000, eager=True)
    rows = pl.DataFrame({"user": user + 1, "arm": user % 2, "gmv": user % 7})
    rows = rows.with_columns(segment=(user // 2 % 10 < 3 + 3 * (user % 2)).cast(str))
    sr.abtest(rows, "user", "arm", 0, 1, "gmv")
    assert "WARNING" not in caplog.text
    sr.abtest(rows, "user", "arm", 0, 1, "gmv", by="segment")
    assert any(own.levelname == "WARNING" and "true" in own.message for own in caplog.records)
