"""Each check sees its own fault, and keeps quiet otherwise."""

from datetime import timedelta
from functools import partial

import polars as pl
import pytest

import slaterank as sr
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.layout import Deployment
from slaterank.deployment.visitors import excess_pages
from tests.deployment import days
from tests.deployment.days import usual_day, without_orders
from tests.deployment.shop import edit, name, outcomes, write_events

IS_APP = pl.col("device") == "app"
IS_AFTERNOON = pl.col("time").dt.hour().is_between(13, 17)


def changed(**columns):
    return lambda day: usual_day(day).with_columns(**columns)


FAULTS = {
    "a stuck feature": (changed(match=0.0), "'match' has one value"),
    "a feature in another unit": (changed(match=100 * pl.col("match")), "90th percentile of 'match'"),
    "an app without events": (
        changed(click=pl.col("click") * ~IS_APP, order=pl.col("order") * ~IS_APP),
        "'app' in 'device'",
    ),
    "hours without events": (
        changed(click=pl.col("click") * ~IS_AFTERNOON, order=pl.col("order") * ~IS_AFTERNOON),
        ":00 UTC",
    ),
    "amounts in cents": (changed(amount=100 * pl.col("price")), "times its price"),
    "pages that lost their rows": (lambda day: usual_day(day).filter(pl.col("position") < 3), "A page has 2.0 rows"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_sets_its_day_aside_and_is_named(usual_shop, fault):
    broken, message = FAULTS[fault]
    first, second = usual_shop.nights(usual_day, broken)["days"]
    assert (first["outcome"], second["outcome"]) == ("waiting", "set aside") and message in second["reason"]


def test_events_that_fit_no_row_set_their_day_aside(usual_shop):
    strays = usual_day(6).filter(click=1).select("user", "time", page=pl.col("page") + "x", item="item")
    write_events(usual_shop.folder, "click", strays, "strays")
    assert "fit no shown row" in usual_shop.nights(usual_day, usual_day)["days"][1]["reason"]


def test_pages_from_next_year_set_their_day_aside(usual_shop):
    days.write(usual_shop.folder, 5, log := usual_day(5))
    ahead = log.drop("click", "order", "luck").with_columns(pl.col("time") + timedelta(365))
    ahead.write_parquet(usual_shop.folder / "served" / name(5) / "pages.parquet")
    usual_shop.next_day = 6
    assert outcomes(usual_shop.nights()) == {name(5): "set aside"}


@pytest.mark.slow
def test_quiet_weekends_are_a_pattern_once_they_have_come_twice(usual_shop):
    def by_weekday(day):
        return usual_day(day, 350, order_rate=0.1 if day % 7 in (2, 3) else 0.31)

    usual_shop.nights(*[by_weekday] * 11)
    assert "set aside" not in outcomes(usual_shop.nights(by_weekday, by_weekday)).values()
    assert usual_shop.status()["healthy"]


def test_an_arm_that_alone_is_far_off_is_a_result_and_no_fault(usual_shop):
    night = usual_shop.nights(usual_day, lambda day: without_orders(usual_day(day, 1_500), days.IS_MAIN, 0.6))
    assert set(outcomes(night).values()) == {"waiting"}


def test_no_visitor_weighs_much_in_a_day(usual_shop):
    is_hers = pl.col("page").str.ends_with("00") | pl.col("page").str.ends_with("50")
    is_pushed = is_hers & (pl.col("position") == 8)
    pushed = {
        "user": pl.when(is_hers).then(pl.lit("her")).otherwise("user"),
        "item": pl.when(is_pushed).then(99).otherwise("item"),
    }
    usual_shop.nights(
        changed(**pushed, click=pl.col("click") | is_pushed.cast(int), order=pl.col("order") | is_pushed.cast(int))
    )
    deployment = Deployment.open(usual_shop.folder)
    config = config_in_force(deployment, deployment.state()).config
    left_out = excess_pages(deployment.log_file(name(5)), config)
    assert usual_day(5).filter(is_hers, ~pl.col("page").is_in(left_out.implode()))["page"].n_unique() == 1


@pytest.mark.slow
def test_a_window_that_makes_learned_days_look_bad_is_refused_and_the_days_stay(deployment):
    before = sr.status(deployment)
    edit(deployment / "config.yaml", "window: 24h", "window: 24s")
    with pytest.raises(sr.SlaterankError, match="would be set aside"):
        sr.apply(deployment / "config.yaml", deployment, dry_run=True)
    night = sr.daily(deployment)
    assert (night["exit_code"], night["live"]) == (5, before["live"]["version"]) and "Undo the edit" in night[
        "refused"
    ][0]
    assert [day["outcome"] for day in sr.status(deployment)["days"][:2]] == ["learned", "learned"]


@pytest.mark.slow
def test_a_new_label_waits_for_its_days(trained_shop):
    def with_carts(day):
        return usual_day(day).with_columns(cart=pl.col("click") * (pl.col("luck") < 0.5))

    trained_shop.nights(usual_day, usual_day)
    edit(trained_shop.folder / "config.yaml", "[click, order]", "[click, cart, order]")
    assert trained_shop.nights()["exit_code"] == 0 and "cart" not in sr.load(trained_shop.folder).config.labels
    for _ in range(2):
        assert set(outcomes(trained_shop.nights(with_carts, labels=("click", "cart", "order"))).values()) == {"learned"}
    log = with_carts(20)
    assert sr.predict(trained_shop.folder, log)["p_cart"].mean() == pytest.approx(log["cart"].mean(), rel=0.3)


@pytest.mark.slow
def test_a_sales_ranking_is_learned_and_its_level_is_not(trained_shop, charts):
    trained_shop.nights(usual_day)
    (day,) = trained_shop.nights(partial(usual_day, pages=3_000, order_rate=0.7))["days"]
    assert (day["outcome"], day["unusual"]) == ("learned", True)
    assert "its level is not" in (trained_shop.folder / f"reports/{name(6)}.html").read_text()
    log = usual_day(20, 3_000)
    assert sr.predict(trained_shop.folder, log)["p_order"].mean() == pytest.approx(log["order"].mean(), rel=0.3)


@pytest.mark.slow
def test_a_day_that_training_refuses_stops_only_itself(trained_shop):
    def with_yen(day):
        is_yen = pl.col("page").str.contains(r"-\d?\d?0$") & (pl.col("page").str.len_chars() < 6)
        currency = pl.when(is_yen).then(pl.lit("JPY")).otherwise(pl.lit("EUR"))
        return usual_day(day).with_columns(currency=currency, price=pl.col("price") * (1 + 159 * is_yen))

    edit(trained_shop.folder / "config.yaml", "{device: category}", "{device: category, currency: category}")
    in_euros = changed(currency=pl.lit("EUR"))
    assert list(outcomes(trained_shop.nights(in_euros, with_yen, in_euros)).values()) == [
        "learned",
        "set aside",
        "learned",
    ]


@pytest.mark.slow
def test_a_feature_that_requests_never_bring_is_named(trained_shop):
    trained_shop.nights(usual_day)
    log = pl.concat(usual_day(day) for day in range(4)).with_columns(affinity=pl.col("match") ** 2)
    second = sr.train(days.config("groups.cross={match: number, affinity: number}"), log, items=days.ITEMS)
    sr.deploy(second, trained_shop.folder)
    trained_shop.nights(usual_day)
    status = trained_shop.status()
    assert any("'affinity'" in problem for problem in status["problems"]) and status["days"][0]["outcome"] == "learned"
