import json

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.deployment.arms import compare_arms
from slaterank.deployment.profiles import BUCKETS
from slaterank.deployment.state import Day, Profile
from tests.deployment.shop import edit, log_of, name, write_day


def test_status_says_what_became_of_each_day_and_splits_gmv_by_arm(cli, deployment, set_clock):
    set_clock(7.9)
    code, out, _ = cli("status", deployment)
    assert code == 0 and out.startswith("Healthy.") and len(out.splitlines()) < 20 and "main against old" in out
    status = json.loads(cli("status", deployment, "--json")[1])
    assert status == sr.status(deployment) and [own["outcome"] for own in status["days"]] == ["learned"] * 2
    log = log_of(6).filter(arm="main")
    main = status["arms"][0]
    assert main["gmv_per_page"] == pytest.approx((log["order"] * log["price"]).sum() / log["page"].n_unique())
    assert main["gmv_per_page"] == pytest.approx(main["clicks_per_page"] * main["conversion"] * main["order_value"])


def test_status_notices_a_job_that_has_stopped_and_a_rule_that_matches_nothing(deployment, set_clock):
    edit(
        deployment / "policy.yaml",
        "rules: []",
        "rules: [{column: brand, exclude: [B1, bb2], when: {country: [th, XX]}}]",
    )
    write_day(deployment, 7)
    set_clock(20)
    problems = " ".join(sr.status(deployment)["problems"])
    assert "`daily` has not run" in problems and f"No page has been logged since {name(7)}" in problems
    assert "Nothing has 'bb2' in 'brand'" in problems and "Nothing has 'xx' in 'country'" in problems


def simulated_days(rng, lift):
    """Visitors differ, and come back. An order is rare, and its value has a long tail."""
    visitors = 2_000
    keenness = rng.gamma(1, 1, (2, visitors))
    for _ in range(30):
        pages = rng.poisson(0.5, (2, visitors))
        orders = rng.poisson(pages * keenness * 0.03 * np.array([[1 + lift], [1]]))
        sums = np.stack([pages, orders * rng.lognormal(3, 0.7, orders.shape)], axis=1)
        buckets = [[np.bincount(np.arange(visitors) % BUCKETS, own).tolist() for own in arm] for arm in sums]
        usual = {"pages": 1, "rows": 1, "expected": {}, "present": {}}
        arms = [Profile(**usual, positives={"order": own.sum()}, buckets=buckets[at]) for at, own in enumerate(orders)]
        yield Day(arms=dict(zip(("main", "old"), arms, strict=True)))


def test_the_arms_interval_holds_on_every_day_at_once_and_still_finds_a_lift():
    def intervals(seed, lift):
        days = list(simulated_days(np.random.default_rng(seed), lift))
        return [compare_arms(days[:count], "main", "old") for count in range(1, 31)]

    ever_missed = [
        any(own["low"] is not None and not own["low"] < 0 < own["high"] for own in intervals(seed, 0))
        for seed in range(100)
    ]
    assert np.mean(ever_missed) <= 0.05
    assert all(intervals(seed, 0.5)[-1]["low"] > 0 for seed in range(5))


def test_abtest_reads_a_deployment_since_its_shares_last_changed(cli, deployment, set_clock):
    whole = sr.abtest(deployment).filter(metric="gmv")
    logs = (
        pl.concat([log_of(5), log_of(6)])
        .group_by("arm")
        .agg((pl.col("order") * pl.col("price")).sum() / pl.n_unique("user"))
    )
    assert whole.select("control", "treatment").row(0) == pytest.approx(
        tuple(logs.sort("arm", descending=True)["order"])
    )
    is_control = pl.col("page").str.ends_with("1")
    write_day(
        deployment, 7, log_of(7).with_columns(arm=pl.when(is_control).then(pl.lit("old")).otherwise(pl.lit("main")))
    )
    edit(deployment / "policy.yaml", "share: 0.5", "share: 0.1")
    sr.daily(deployment)
    code, out, err = cli("abtest", deployment)
    assert code == 0 and f"1 days, from {name(7)}" in err and "as those shares would give" in out
