"""Each test branches from one saved night."""

import json
import shutil
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.deployment import daily, gate, layout, tidy, versions
from slaterank.deployment.lease import only_run
from tests import tiny
from tests.deployment.shop import (
    PAGES,
    catalogue_of,
    edit,
    joined,
    learned_pages,
    log_of,
    name,
    orders_of,
    outcomes,
    write_day,
    write_events,
)

DAY = name(7)
LOG = log_of(7)
LUCK = pl.Series(np.random.default_rng(0).random(len(LOG)))


def live(deployment):
    return sr.status(deployment)["live"]["version"]


def scores(deployment):
    return tiny.scores(sr.predict(deployment, LOG))


@pytest.fixture(scope="module")
def healthy(saved_night, tmp_path_factory):
    """The scores after a night on which nothing went wrong."""
    folder = shutil.copytree(saved_night, tmp_path_factory.mktemp("healthy") / "shop")
    write_day(folder, 7)
    assert outcomes(sr.daily(folder, until=DAY)) == {DAY: "learned"}
    return scores(folder)


def test_a_day_is_taken_once_its_windows_have_closed_and_nothing_is_trained_twice(cli, deployment, set_clock):
    before = live(deployment)
    write_day(deployment, 7)
    set_clock(8.99)
    assert sr.daily(deployment)["days"] == [] and live(deployment) == before
    set_clock(9.0)
    code, out, _ = cli("daily", deployment)
    assert code == 0 and out.startswith(f"The new version {live(deployment)} is live.") and live(deployment) != before
    assert joined(deployment, 7).select("click", "order").equals(LOG.select("click", "order").cast(pl.Int8))
    again = json.loads(cli("daily", deployment, "--json")[1])
    assert (again["outcome"], again["days"], again["exit_code"]) == ("up to date", [], 0)


FAULTS = {
    "80% of the orders lost": (LOG.with_columns(order=pl.col("order") * (LUCK < 0.2)), "'order' is on"),
    "bots that double the clicks": (LOG.with_columns(click=pl.col("click") | (LUCK < 0.65).cast(int)), "'click' is on"),
    "prices in cents": (LOG.with_columns(pl.col("price") * 100), "quantile of 'price'"),
    "a feature that goes null": (LOG.with_columns(quality=pl.lit(None, float)), "'quality' is missing in 100%"),
    "a value that cannot be read": (LOG.with_columns(quality=pl.lit("n.a.")), "column 'quality': 'n.a.'"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_day_is_named_and_set_aside_and_after_a_repair_learned_as_if_sound(deployment, healthy, fault):
    broken, message = FAULTS[fault]
    before = live(deployment)
    write_day(deployment, 7, broken)
    result = sr.daily(deployment)
    assert (result["exit_code"], outcomes(result), live(deployment)) == (5, {DAY: "set aside"}, before)
    assert message in result["days"][0]["reason"] and DAY in sr.status(deployment)["problems"][0]
    assert "set aside" in (deployment / f"reports/{DAY}.html").read_text().partition("<h2>")[2][:200]
    assert sr.daily(deployment)["exit_code"] == 0

    write_day(deployment, 7)
    assert outcomes(sr.daily(deployment)) == {DAY: "learned"}
    np.testing.assert_array_equal(scores(deployment), healthy)


@pytest.mark.slow
def test_a_sale_passes_and_so_does_the_day_after_it(deployment, set_clock):
    bought = pl.col("order") | (LUCK < 0.45).cast(int)
    write_day(deployment, 7, LOG.with_columns(pl.col("price") * 0.6, order=bought, click=pl.col("click") | bought))
    write_day(deployment, 8)
    set_clock(10.1)
    assert set(outcomes(sr.daily(deployment)).values()) == {"learned"}


@pytest.mark.slow
def test_accept_starts_a_new_reference_and_skip_unlearns_a_day(deployment, set_clock):
    for day in (7, 8):
        write_day(deployment, day, log_of(day).with_columns(quality=pl.lit(None, float)))
    set_clock(10.1)
    assert set(outcomes(sr.daily(deployment)).values()) == {"set aside"}
    assert outcomes(sr.daily(deployment, accept=DAY)) == {DAY: "learned", name(8): "learned"}
    with_it = len(learned_pages(deployment))
    assert outcomes(sr.daily(deployment, skip=DAY)) == {DAY: "skipped"}
    assert len(learned_pages(deployment)) == with_it - PAGES


@pytest.mark.slow
@pytest.mark.parametrize("rate", [30, 1e12])
def test_a_training_that_diverges_is_held_back_and_not_tried_again(deployment, rate):
    before = live(deployment)
    write_day(deployment, 8)
    edit(deployment / "config.yaml", "epochs: 4", f"epochs: 4, learning_rate: {rate}")
    write_day(deployment, 7)
    result = sr.daily(deployment)
    assert (result["exit_code"], outcomes(result), live(deployment)) == (3, {DAY: "waiting"}, before)
    assert result["gate"][0].startswith("fails") and not sr.status(deployment)["healthy"]
    assert "held back" in (deployment / f"reports/{DAY}.html").read_text()
    assert sr.daily(deployment)["outcome"] == "up to date"
    edit(deployment / "config.yaml", f", learning_rate: {rate}", "")
    assert sr.daily(deployment)["outcome"] == "promoted" and sr.status(deployment)["healthy"]


@pytest.mark.slow
def test_a_missed_night_and_a_day_without_traffic_lose_nothing_and_count_nothing_twice(deployment, set_clock):
    logs = {day: write_day(deployment, day) for day in (7, 9, 10)}
    set_clock(12.1)
    result = sr.daily(deployment)
    assert list(outcomes(result).values()) == ["learned", "no traffic", "learned", "learned"]
    for day, log in logs.items():
        assert joined(deployment, day)["order"].to_list() == log["order"].to_list()
    pages = learned_pages(deployment)
    held_out = 300 + 5 * PAGES - 30 - len(pages)  # the first training held a tenth out
    assert len(set(pages)) == len(pages) and 0.1 * PAGES < held_out < 0.3 * PAGES


@pytest.mark.slow
def test_a_late_feed_is_learned_from_the_version_before_that_day(deployment, healthy):
    late = orders_of(LOG)[::4]
    write_day(deployment, 7, orders=orders_of(LOG).join(late, "order_id", how="anti"))
    assert outcomes(sr.daily(deployment)) == {DAY: "learned"}
    late.write_parquet(deployment / "events/order" / name(8) / "late.parquet")
    assert sr.daily(deployment)["outcome"] == "promoted"
    assert joined(deployment, 7)["order"].to_list() == LOG["order"].to_list()
    np.testing.assert_array_equal(scores(deployment), healthy)


@pytest.mark.slow
def test_a_late_refund_rejoins_only_its_day_and_reaches_the_model(deployment, set_clock, caplog):
    def revenue_factor():
        return sr.load(deployment).internal.corrections.revenue.tables["@mean"][0]

    before, pages, other = revenue_factor(), len(learned_pages(deployment)), joined(deployment, 6)
    refunds = orders_of(log_of(5))[:40].with_columns(-pl.col("amount"), pl.col("time") + timedelta(12))
    write_events(deployment, "order", refunds, "refunds")
    set_clock(19.1)
    with caplog.at_level("INFO", "slaterank"):
        assert sr.daily(deployment)["outcome"] == "promoted"
    assert [own.message for own in caplog.records if own.message.startswith("Joining")] == [
        f"Joining {name(5)} again, since its inputs have changed."
    ]
    assert joined(deployment, 5)["gmv"].sum() == pytest.approx(orders_of(log_of(5))["amount"][40:].sum())
    assert revenue_factor() < before - 0.03 and len(learned_pages(deployment)) == pages
    assert joined(deployment, 6).equals(other)


@pytest.mark.slow
def test_an_ambiguous_order_export_sets_only_its_own_day_aside(deployment, set_clock):
    for day in (7, 8, 9):
        orders = orders_of(log_of(day))
        status = pl.Series(["paid", "storniert" if day == 8 else "paid"]).gather(np.arange(len(orders)) % 2)
        write_day(deployment, day, orders=orders.with_columns(status=status))
    set_clock(11.1)
    result = sr.daily(deployment)
    assert list(outcomes(result).values()) == ["learned", "set aside", "learned"]
    assert "events.order.where" in result["days"][1]["reason"]


STEPS = [(daily, "join_days"), (gate, "judge"), (versions, "save_ranker"), (layout.Deployment, "update_state")]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "step"), [*STEPS, (daily, "write_reports"), (tidy, "remove_unneeded")])
def test_a_run_that_dies_after_any_step_is_finished_by_the_next(deployment, healthy, monkeypatch, owner, step):
    def then_die(*arguments, **options):
        if step != "write_reports":
            done(*arguments, **options)
        raise KeyboardInterrupt

    write_day(deployment, 7)
    done = getattr(owner, step)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(owner, step, then_die)
        sr.daily(deployment)
    assert sr.daily(deployment)["exit_code"] == 0 and (deployment / f"reports/{DAY}.html").exists()
    np.testing.assert_array_equal(scores(deployment), healthy)
    assert len(list((deployment / "models").iterdir())) == 4


def test_a_second_run_at_once_is_refused(deployment):
    with only_run(deployment):
        assert "Another `daily`" in tiny.python("-m", "slaterank", "daily", deployment).stderr


@pytest.mark.slow
def test_a_rollback_holds_through_the_next_night_until_its_day_is_accepted(cli, deployment):
    first, second, third = (own["version"] for own in sr.status(deployment)["versions"])
    code, out, _ = cli("rollback", deployment)
    assert code == 0 and f"{second} is live" in out and name(6) in out
    assert sr.daily(deployment)["outcome"] == "up to date" and live(deployment) == second
    write_day(deployment, 7)
    assert outcomes(sr.daily(deployment)) == {DAY: "learned"}
    without = len(learned_pages(deployment))
    assert outcomes(sr.daily(deployment, accept=name(6))) == {name(6): "learned"}
    assert len(learned_pages(deployment)) == without + PAGES
    assert sr.rollback(deployment, to=first)["set_aside"] == [name(5), name(6), DAY]
    assert "is the first version" in cli("rollback", deployment)[2] and third != live(deployment)


def test_a_rollback_holds_through_a_run_that_is_under_way(deployment, monkeypatch):
    judge = gate.judge
    rolled_back = {}
    write_day(deployment, 7)
    with monkeypatch.context() as patched:
        patched.setattr(gate, "judge", lambda *given: rolled_back.update(sr.rollback(deployment)) or judge(*given))
        assert sr.daily(deployment)["outcome"] == "held back"
    assert live(deployment) == rolled_back["live"]
    sr.daily(deployment)
    assert [own["outcome"] for own in sr.status(deployment)["days"]] == ["learned", "rolled back", "learned"]


@pytest.mark.slow
def test_a_new_feature_waits_for_its_first_day_and_is_missing_in_the_days_before(deployment, set_clock, caplog):
    edit(deployment / "config.yaml", "{quality: number}", "{quality: number, distance: number}")
    write_day(deployment, 7)
    assert sr.daily(deployment)["outcome"] == "promoted" and "distance" not in sr.load(deployment).config.features
    assert "No day has 'distance' yet" in caplog.text
    write_day(deployment, 8, log_of(8).with_columns(distance=pl.col("quality") ** 2))
    set_clock(10.1)
    with caplog.at_level("INFO", "slaterank"):
        assert sr.daily(deployment)["outcome"] == "promoted"
    assert "distance" in sr.load(deployment).config.features and f"'distance' counts as missing on {DAY}" in caplog.text


def test_a_day_is_joined_with_the_catalogue_that_served_it_and_no_logged_value_enters_the_next(deployment, tmp_path):
    tiny.catalogue()[:5].with_columns(brand=pl.lit("b3")).write_parquet(tmp_path / "items.parquet")
    config = deployment / "config.yaml"
    edit(config, str(sr.Config.load(config).data.items), str(tmp_path / "items.parquet"))
    is_new = pl.col("item") == 39
    brand = pl.when(is_new).then(pl.lit("b9")).when(item=6).then(pl.lit("of one request"))
    write_day(deployment, 7, LOG.with_columns(item=pl.when(is_new).then(900).otherwise("item"), brand=brand))
    assert sr.daily(deployment)["outcome"] == "promoted"
    assert set(joined(deployment, 7).filter(pl.col("item").cast(int).is_in([0, 900]))["brand"]) == {"b0", "b9"}
    brands = catalogue_of(deployment, "brand")
    assert (brands["0"], brands["5"], brands["6"], "900" in brands) == ("b3", "b1", "b2", False)


@pytest.mark.slow
def test_a_team_may_write_only_the_columns_that_it_has(deployment):
    write_day(deployment, 7)
    LOG.drop("click", "order", "position", "arm", "before").write_parquet(deployment / "served" / DAY / "pages.parquet")
    result = sr.daily(deployment, accept=DAY)
    log = joined(deployment, 7)
    assert result["outcome"] == "promoted" and log["order"].to_list() == LOG["order"].to_list()
    assert "before" in log.columns and list(result["days"][0]["arms"]) == ["main"]


def test_deleted_event_files_undo_no_learning(deployment):
    before, log = live(deployment), joined(deployment, 5)
    shutil.rmtree(deployment / "events/order")
    assert sr.daily(deployment)["exit_code"] == 0 and live(deployment) == before and joined(deployment, 5).equals(log)


@pytest.mark.slow
def test_another_store_is_seeded_and_the_live_version_stays(deployment, tmp_path):
    before = sr.status(deployment)
    result = sr.deploy(deployment, deployment, store=str(tmp_path / "other.db"))
    assert "The store has the history 'before'" in result["notes"][0] and sr.status(deployment) == before
