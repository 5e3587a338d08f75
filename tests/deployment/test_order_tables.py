"""Order tables as shops export them, through `join`, `daily`, `POST /events` and `push`."""

from datetime import timedelta

import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.deployment.configs import config_in_force
from slaterank.deployment.days import join_days
from slaterank.deployment.layout import Deployment
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.simulation import days
from slaterank.simulation.world import World
from slaterank.store import open_store
from tests import tiny
from tests.deployment.shop import joined, log_of, name, write_day

LOG = log_of(7).with_columns(pl.col("time").dt.truncate("1d"))
ORDERS = LOG.filter(order=1).select(
    "user", "item", pl.col("time") + timedelta(hours=1), order_id=pl.format("o-{}", "page"), amount="price"
)
AMOUNT = pl.col("amount")
TOTAL = AMOUNT.sum().over("order_id")
IS_FIRST_LINE = pl.col("order_id").is_first_distinct()
IS_ODD = pl.col("order_id").str.ends_with("3")
ODD = ORDERS.filter(IS_ODD)
LATER = pl.col("time") + timedelta(minutes=3)
ALL, KEPT = ORDERS["amount"].sum(), ORDERS.filter(~IS_ODD)["amount"].sum()


def with_status(column, usual, odd):
    return ORDERS.with_columns(pl.when(IS_ODD).then(pl.lit(odd)).otherwise(pl.lit(usual)).alias(column))


def with_refunds(time):
    return pl.concat(
        [ORDERS.with_columns(event_name=pl.lit("purchase")), ODD.with_columns(time, event_name=pl.lit("refund"))]
    )


# Each with its GMV, and whether the odd orders still count as orders.
TABLES = {
    "plain": (ORDERS, ALL, True),
    "sent again": (pl.concat([ORDERS, ODD.with_columns(LATER)]).rename({"order_id": "transaction_id"}), ALL, True),
    "two sizes at once": (pl.concat([ORDERS, ODD]), 2 * ALL - KEPT, True),
    "the total on each line": (ORDERS.with_columns(TOTAL), ALL, True),
    "the total on the first line": (ORDERS.with_columns(amount=pl.when(IS_FIRST_LINE).then(TOTAL)), ALL, True),
    "empty child lines": (pl.concat([ORDERS, ODD.with_columns(amount=pl.lit(None, float))]), ALL, True),
    "the price of one unit": (ORDERS.with_columns(quantity=1 + IS_ODD), 2 * ALL - KEPT, True),
    "refunds by name": (with_refunds(pl.col("time") + timedelta(hours=2)), KEPT, True),
    "refunded at once": (with_refunds(LATER), KEPT, False),
    "a row for each status": (
        pl.concat([ORDERS.with_columns(status=pl.lit("paid")), ODD.with_columns(status=pl.lit("shipped"))]).rename(
            {"order_id": "order_ref"}
        ),
        ALL,
        True,
    ),
    "cancelled": (with_status("status", "completed", "cancelled"), KEPT, False),
    "failed": (with_status("financial_status", "Paid", "FAILED"), KEPT, False),
    "test orders": (ORDERS.with_columns(is_test=IS_ODD), KEPT, False),
}


def by_join(deployment, orders):
    events = {"click": LOG.filter(click=1).select("page", "item"), "order": orders}
    sr.join(LOG.drop("click", "order"), events, deployment / "joined", amount="amount", config=tiny.config())
    return pl.read_parquet(deployment / "joined/log.parquet")


def by_daily(deployment, orders, until=7):
    write_day(deployment, 7, LOG, orders)
    opened = Deployment.find(deployment)
    state = opened.state()
    join_days(opened, config_in_force(opened, state).config, state, opened.open_version(state.live), name(until))
    return joined(deployment, 7)


def by_posting(deployment, orders):
    """A batch for each time, and the first one twice, as after a timeout."""
    batches = orders.with_columns(label=pl.lit("order")).cast({"time": str}).partition_by("time")
    with TestClient(create_app(Settings(str(deployment)))) as client:
        for batch in (batches[0], *batches):
            assert client.post("/events", json={"events": batch.to_dicts()}).is_success
    return by_daily(deployment, ORDERS.clear())


@pytest.mark.parametrize("door", [by_join, by_daily, pytest.param(by_posting, marks=pytest.mark.slow)])
@pytest.mark.parametrize("table", TABLES)
def test_the_money_is_right(deployment, set_clock, table, door):
    set_clock(7.9)
    orders, gmv, counts_odd_orders = TABLES[table]
    log = door(deployment, orders)
    assert log["gmv"].sum() == pytest.approx(gmv)
    assert log["order"].sum() == len(ORDERS) - len(ODD) * (not counts_odd_orders)


@pytest.mark.parametrize("table", TABLES)
def test_push_puts_only_sales_into_a_history(tmp_path, table):
    """An order that is refunded at once is no positive. Yet the server has put it into the history, as `join` does."""
    orders, _, counts_odd_orders = TABLES[table]
    counts_odd_orders |= table == "refunded at once"
    sr.push(tmp_path / "store.db", events={"order": orders}, config=tiny.config())
    user = ODD["user"][0]
    found = open_store(str(tmp_path / "store.db")).read(user, {"order": 50}, 2**50).histories.get("order", [])
    assert sorted(map(int, found)) == sorted(ODD.filter(user=user)["item"] if counts_odd_orders else [])


def test_totals_that_no_price_proves_are_refused_until_a_setting_settles_them(tmp_path):
    pages = LOG.drop("click", "order", "price")
    events = {"order": ORDERS.with_columns(TOTAL)}
    with pytest.raises(sr.SlaterankError, match=r"column 'amount'.*whole orders' totals.*--amount-per"):
        sr.join(pages, events, tmp_path, amount="amount")
    sr.join(pages, events, tmp_path, amount="amount", amount_per="order")
    assert pl.read_parquet(tmp_path / "log.parquet")["gmv"].sum() == pytest.approx(ALL)


def test_an_unknown_status_is_refused_until_the_config_lists_what_counts(tmp_path):
    events = {"order": with_status("status", "bezahlt", "storniert")}
    pages = LOG.drop("click", "order")
    with pytest.raises(sr.SlaterankError, match=rf"column 'status'.*storniert {len(ODD)}.*events\.order\.where"):
        sr.join(pages, events, tmp_path, amount="amount")
    config = tiny.config("events={order: {amount: amount, where: {status: [bezahlt]}}}")
    sr.join(pages, events, tmp_path, config=config)
    assert pl.read_parquet(tmp_path / "log.parquet")["gmv"].sum() == pytest.approx(KEPT)


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """Ten days of a few shoppers, who thus see an item again and again. A quarter of the buyers switch variants."""
    folder = tmp_path_factory.mktemp("market")
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("slaterank.simulation.tables.USERS", 900)
        traffic = [days.visit(World("marketplace", 0), None, day, 1_500, switching=0.25) for day in range(10)]
    for day in traffic:
        day.write(folder)
    config = sr.simulate(folder / "shop", pages=10, days=1, preset="marketplace")
    return folder, config, pl.concat(day.rows for day in traffic)


def join_market(market, pages, out):
    folder, config, _ = market
    events = {label: folder / "events" / label for label in ("click", "order")}
    windows = {"click": "30m", "order": "24h"}
    sr.join(pages, events, out, windows=windows, amount="amount", items=config.data.items, config=config)
    return pl.read_parquet(out / "log.parquet").select("page_id", "item_id", "click", "order", "gmv")


@pytest.mark.slow
def test_days_that_are_joined_one_by_one_equal_one_join_of_them_all(market, tmp_path):
    served = market[0] / "served"
    at_once = join_market(market, served, tmp_path / "all")
    one_by_one = pl.concat(join_market(market, day, tmp_path / day.name) for day in sorted(served.iterdir()))
    assert one_by_one.sort("page_id", "item_id").equals(at_once.sort("page_id", "item_id"))
    assert at_once["order"].sum() > 300


def test_an_order_of_another_variant_lands_on_the_row_that_was_clicked(market, tmp_path):
    log = join_market(market, market[0] / "served", tmp_path)
    truly_ordered = log.join(
        market[2].filter("order").cast({"item_id": log["item_id"].dtype}), ["page_id", "item_id"], "semi"
    )
    assert truly_ordered["order"].mean() >= 0.98


@pytest.mark.parametrize(("status", "gmv"), [("delivered", ALL), ("returned", 0)])
def test_an_order_whose_row_comes_again_days_later_counts_on_its_first_day_alone(deployment, status, gmv):
    days_later = pl.col("time") + timedelta(days=3)
    same_views = LOG.with_columns(days_later, page=pl.format("{}-again", "page"))
    write_day(deployment, 10, same_views, ORDERS.with_columns(days_later, status=pl.lit(status)))
    assert by_daily(deployment, ORDERS, until=10)["gmv"].sum() == pytest.approx(gmv)
    assert joined(deployment, 10)["order"].sum() == 0


def test_a_discount_on_two_units_does_not_pass_for_the_price_of_one(deployment):
    orders = ORDERS.with_columns(quantity=1 + (pl.int_range(pl.len()) == 0))
    orders = orders.with_columns(AMOUNT * pl.when(quantity=2).then(1.3).otherwise(1))
    assert by_join(deployment, orders)["gmv"].sum() == pytest.approx(orders["amount"].sum())


def test_a_basket_that_is_bought_again_counts_again_and_a_placeholder_amount_is_refused(deployment, set_clock):
    first = LOG.partition_by("page")[0]
    event = {"label": "order", "user": first["user"][0], "item": first["item"][:2].to_list(), "amount": 100}
    with TestClient(create_app(Settings(str(deployment)))) as client:
        for time in (7.1, 7.101, 7.5):  # the second is a retry
            set_clock(time)
            assert client.post("/events", json={"events": [event]}).is_success
        assert client.post("/events", json={"events": [event | {"amount": 1.79e308}]}).status_code == 422
    assert by_daily(deployment, ORDERS.clear())["gmv"].sum() == pytest.approx(200)


def test_cancellations_without_an_order_id_void_the_sales_that_they_repeat(deployment):
    changes = ODD.with_columns(LATER, status=pl.lit("cancelled"))
    orders = pl.concat([ORDERS.with_columns(status=pl.lit("paid")), changes]).drop("order_id")
    assert by_join(deployment, orders)["gmv"].sum() == pytest.approx(KEPT)


def test_the_config_names_an_exports_own_columns_and_an_unnamed_amount_is_not_passed_over(tmp_path):
    orders = pl.concat([ORDERS, ODD.with_columns(LATER)]).with_columns(AMOUNT / 2)
    events = {"order": orders.rename({"order_id": "beleg", "amount": "line_total", "time": "zeit"})}
    pages = LOG.drop("click", "order")

    def gmv(amount):
        config = tiny.config(f"events={{order: {{amount: {amount}, columns: {{order_id: beleg, time: zeit}}}}}}")
        sr.join(pages, events, tmp_path, config=config)
        return pl.read_parquet(tmp_path / "log.parquet")["gmv"].sum()

    assert (gmv("line_total"), gmv("none")) == pytest.approx((ALL / 2, ALL))
    with pytest.raises(sr.SlaterankError, match=r"'line_total' may be what was paid.*events\.order\.amount"):
        gmv("amount")
