"""One read-out, for `status`, the report and `abtest`."""

import json
import shutil
from datetime import datetime
from functools import partial

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from benchmarks.experiments import SCENARIOS, shares_of_runs
from tests.deployment.days import IS_MAIN, usual_day, without_orders
from tests.deployment.shop import edit, name

LARGE_DAY = partial(usual_day, pages=2_000)


def mismatches(shop, caplog):
    caplog.clear()
    sr.abtest(shop.folder)
    return [test["mismatch"] for test in shop.status()["comparisons"] if test["mismatch"]], "mismatch" in caplog.text


def apply(shop, **arms):
    (file := shop.folder.with_name("policy.yaml")).write_text(json.dumps({"rules": [], "arms": arms}))
    return sr.apply(file, shop.folder)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [name for name, scenario in SCENARIOS.items() if scenario.days == 30][1:5])
def test_an_interval_that_is_read_every_day_holds(scenario):
    assert shares_of_runs(SCENARIOS[scenario], 20)["missed"] <= 0.1


def test_a_large_loss_is_seen_by_the_third_day():
    assert shares_of_runs(SCENARIOS["a true −40%, spread 1, three days"], 100)["found"] >= 0.9


def test_status_the_report_and_abtest_give_one_lift_per_visitor(cli, usual_shop, charts):
    usual_shop.nights(usual_day, usual_day, usual_day)
    log = pl.concat(map(usual_day, (5, 6, 7)))
    per_visitor = dict(log.group_by("arm").agg((pl.col("order") * pl.col("price")).sum() / pl.n_unique("user")).rows())
    (test,) = usual_shop.status()["comparisons"]
    assert (test["arm"], test["against"]) == ("main", "old")
    assert test["lift"] == pytest.approx(per_visitor["main"] / per_visitor["old"] - 1)
    earned = log.filter(IS_MAIN, order=1)["price"].sum()
    assert test["extra"]["gmv"]["value"] == pytest.approx(earned - earned / (1 + test["lift"]))

    for options in ({}, {"by": "device"}, {"metrics": ["gmv", "match"], "unit": "user"}):
        row = sr.abtest(usual_shop.folder, **options).row(0, named=True)
        assert [row[key] for key in ("lift", "low", "high")] == pytest.approx(
            [test[key] for key in ("lift", "low", "high")]
        )
    assert f"<b>{test['lift']:+.1%}</b>" in (usual_shop.folder / f"reports/{name(7)}.html").read_text()
    code, out, _ = cli("status", usual_shop.folder)
    assert code == 0 and f"gmv {test['lift']:+.1%}" in out and len(out.splitlines()) <= 24
    assert "u1" not in (usual_shop.folder / "state.json").read_text()


def test_days_on_which_main_does_badly_count_and_status_says_that_it_is_losing(cli, usual_shop):
    usual_shop.nights(LARGE_DAY, *[lambda day: without_orders(LARGE_DAY(day), IS_MAIN, 0.9)] * 2)
    status = usual_shop.status()
    assert status["comparisons"][0]["days"] == 3 and status["comparisons"][0]["lift"] == pytest.approx(-0.6, abs=0.1)
    code, out, _ = cli("status", usual_shop.folder)
    assert code == 6 and "`main` is losing to `old`" in out.splitlines()[1] and "rollback" in out


@pytest.mark.slow
def test_the_last_week_is_shown_and_a_finished_test_stays(usual_shop):
    usual_shop.nights(
        *[lambda day: without_orders(usual_day(day), ~IS_MAIN, 0.4)] * 4,
        *[lambda day: without_orders(usual_day(day), IS_MAIN, 0.3)] * 7,
    )
    (test,) = usual_shop.status()["comparisons"]
    assert (
        test["last_week"]["gmv"]["lift"] == pytest.approx(-0.3, abs=0.12)
        and test["lift"] > test["last_week"]["gmv"]["lift"] + 0.1
    )
    shutil.rmtree(usual_shop.folder / "served" / name(usual_shop.next_day))
    apply(usual_shop)
    usual_shop.next_day += 2
    usual_shop.nights(*[partial(usual_day, pages=100, main_share=1)] * 9)
    assert usual_shop.status()["comparisons"] == [test | {"running": False}]


def test_one_huge_order_and_one_crawler_hardly_move_it(usual_shop):
    def odd_day(day):
        log = LARGE_DAY(day)
        is_huge = IS_MAIN & ((pl.col("order") * IS_MAIN).cum_sum() == 1)
        crawled = usual_day(day, 1_000).with_columns(
            page="c" + pl.col("page"), user=pl.lit("bot"), arm=pl.lit("main"), click=0, order=0
        )
        return pl.concat(
            [
                log.with_columns(amount=pl.when(is_huge).then(999_999).otherwise("price")),
                crawled.with_columns(amount="price"),
            ],
            how="vertical_relaxed",
        )

    usual_shop.nights(LARGE_DAY, odd_day)
    log = pl.concat(map(LARGE_DAY, (5, 6)))
    main, old = (
        log.group_by("arm").agg((pl.col("order") * pl.col("price")).sum() / pl.n_unique("user")).sort("arm")["order"]
    )
    (test,) = usual_shop.status()["comparisons"]
    assert test["lift"] == pytest.approx(main / old - 1, abs=0.02) and (test["capped_orders"], test["crawlers"]) == (
        1,
        1,
    )


def test_lost_visitors_are_said_before_any_lift(cli, usual_shop):
    usual_shop.nights(*[lambda day: usual_day(day, 1_500, 20_000).filter(~IS_MAIN | (pl.col("device") == "web"))] * 2)
    assert "the lift cannot be trusted" in usual_shop.status()["problems"][0]
    assert "the lift cannot be trusted" in (usual_shop.folder / f"reports/{name(6)}.html").read_text()


@pytest.mark.slow
def test_each_day_is_held_to_the_shares_that_served_it(usual_shop, caplog):
    usual_shop.nights(usual_day, usual_day)
    edit(usual_shop.folder / "policy.yaml", "share: 0.5", "share: 0.1")
    assert mismatches(usual_shop, caplog) == ([], False)
    usual_shop.nights(usual_day, partial(usual_day, main_share=0.9))
    assert mismatches(usual_shop, caplog) == ([], False)
    usual_shop.nights(usual_day, usual_day, usual_day)
    assert mismatches(usual_shop, caplog)[1]


def test_a_ramp_that_nobody_watched_is_no_mismatch(usual_shop, caplog):
    edit(usual_shop.folder / "policy.yaml", "share: 0.5", "share: 0.9")
    usual_shop.nights(*(partial(usual_day, main_share=share) for share in (0.02, 0.02, 0.1, 0.1)))
    assert mismatches(usual_shop, caplog) == ([], False) and usual_shop.status()["comparisons"][0]["days"] == 4


def test_with_a_challenger_each_figure_names_its_arms_and_the_holdbacks_test_goes_on(cli, usual_shop, set_clock):
    def three_arms(day):
        is_challenger = IS_MAIN & (pl.col("user").hash() % 2 == 0)
        return usual_day(day).with_columns(arm=pl.when(is_challenger).then(pl.lit("clicks")).otherwise("arm"))

    usual_shop.nights(usual_day)
    set_clock(6)
    changes = apply(usual_shop, old={"model": "upstream", "share": 0.5}, clicks={"share": 0.25, "value": {"click": 1}})[
        "changes"
    ]
    assert "The arm 'clicks' starts, with 25% of the visitors." in changes
    usual_shop.nights(three_arms)
    tests = [
        (test["arm"], test["against"], test["days"], test["mismatch"]) for test in usual_shop.status()["comparisons"]
    ]
    assert tests == [("main", "old", 2, None), ("clicks", "old", 1, None), ("clicks", "main", 1, None)]
    assert cli("abtest", usual_shop.folder)[1].startswith("main against old")
    assert cli("abtest", usual_shop.folder, "--treatment", "clicks")[1].startswith("clicks against old")


def test_volume_that_moves_between_slices_is_named(usual_shop, caplog):
    def with_a_feed(day):
        is_feed = pl.col("page").hash() % 10 < pl.when(IS_MAIN).then(6).otherwise(4)
        return usual_day(day, 2_000, users=200).with_columns(
            entry=pl.when(is_feed).then(pl.lit("feed")).otherwise(pl.lit("search"))
        )

    usual_shop.nights(with_a_feed)
    design = {"unit": "user", "bucket": "arm", "control": "old", "treatment": "main", "metrics": "order"}
    for source, options in ((usual_shop.folder, {}), (with_a_feed(5), design)):
        for by, shifts in (("entry", True), ("position", False)):
            caplog.clear()
            sr.abtest(source, **options, by=by)
            assert ("The treatment shifts" in caplog.text) == shifts


def test_a_value_from_before_the_test_narrows_the_interval(usual_shop):
    habit = (pl.col("user").hash() % 100).cast(float)
    usual_shop.nights(
        lambda day: usual_day(day, users=100_000).with_columns(habit=habit, time_spent=habit + pl.col("match"))
    )
    plain, adjusted = (
        sr.abtest(usual_shop.folder, metrics="time_spent", before=before) for before in ({}, {"time_spent": "habit"})
    )
    assert np.ptp(adjusted.select("low", "high").to_numpy()) < np.ptp(plain.select("low", "high").to_numpy()) / 3


def test_main_is_losing_to_a_holdback_that_is_not_the_control(usual_shop):
    apply(usual_shop, old={"model": usual_shop.status()["live"]["version"], "share": 0.5})
    usual_shop.nights(*[lambda day: without_orders(LARGE_DAY(day), IS_MAIN, 0.5)] * 2)
    assert usual_shop.status()["problems"][0].startswith("`main` is losing to `old`: that has +")


def test_abtest_leaves_out_the_part_of_a_day_before_an_arm_was_defined_anew(usual_shop, set_clock):
    apply(usual_shop, old={"share": 0.5, "value": {"click": 1}})
    set_clock(5.8)
    apply(usual_shop, old={"share": 0.5, "value": {"order": 1}})
    is_earlier = ~IS_MAIN & (pl.col("time") < datetime(2026, 1, 6, 19))
    usual_shop.nights(*[lambda day: without_orders(usual_day(day), is_earlier, 0.6)] * 2)
    assert sr.abtest(usual_shop.folder)["lift"][0] == pytest.approx(usual_shop.status()["comparisons"][0]["lift"])


@pytest.mark.slow
def test_the_last_week_has_each_visitors_pages_after_a_change_of_shares(usual_shop, set_clock):
    set_clock(11)
    apply(usual_shop, old={"model": "upstream", "share": 0.51})
    usual_shop.nights(*[partial(usual_day, pages=100, users=50_000)] * 11)
    last_week = usual_shop.status()["comparisons"][0]["last_week"]
    assert last_week["page_views"]["control"] == pytest.approx(1, abs=0.03)
    log = pl.concat(usual_day(day, pages=100, users=50_000) for day in range(9, 16))
    assert last_week["click"]["treatment"] == pytest.approx(log.filter(IS_MAIN)["click"].mean() * 8, rel=0.01)
