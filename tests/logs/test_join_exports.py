"""Event tables as shops export them. Each differs from the clean ones in one way, and joins to the same log."""

from datetime import timedelta

import polars as pl
import pytest

import slaterank as sr
from tests.logs.shop_events import event_tables

LOG, CLEAN = event_tables()
PAGES, CLICKS, ORDERS = CLEAN.values()
TIME = pl.col("time")
SERIAL = TIME.dt.epoch("ms") / 86_400_000 + 25_569


def join(folder, tables, **options):
    sources = CLEAN | tables
    pages = sources.pop("pages")
    counts = sr.join(pages, sources, folder / "joined", **{"histories": {"seen": "click"}} | options)
    return counts, pl.read_parquet(folder / "joined/log.parquet")


def as_files(folder, tables, ending="csv", **options):
    for name, table in tables.items():
        table.write_csv(folder / f"{name}.{ending}", **options)
    return {name: folder / f"{name}.{ending}" for name in tables}


def everywhere(change):
    return {name: change(table) for name, table in CLEAN.items()}


def outcome(log):
    return log.select("page_id", pl.col("position").cast(int), "click", "order", "gmv", "seen").sort(
        "page_id", "position"
    )


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    _, log = join(tmp_path_factory.mktemp("clean"), {})
    assert log.select(LOG.columns).equals(LOG) and log["seen"].list.len().sum() > 100
    return outcome(log)


EARLIER_ANSWERS = PAGES.filter(pl.col("page_id").is_in(["p0", "p9"])).with_columns(position=5 - pl.col("position"))
EXPORTS = {
    "a slow clock": {"click": CLICKS.with_columns(TIME - timedelta(seconds=30))},
    "a date before the timestamp": everywhere(
        lambda table: table.select(event_date=TIME.dt.date()).hstack(table.rename({"time": "event_timestamp"}))
    ),
    "a page that is not set": {"order": ORDERS.with_columns(page_id=pl.lit("(not set)"))},
    "the orders' session": {"order": ORDERS.with_columns(session_id=pl.format("s{}", "user_id"))},
    "order lines numbered as item_id": everywhere(lambda table: table.rename({"item_id": "product_id"}))
    | {"order": ORDERS.rename({"item_id": "product_id"}).with_columns(item_id=1)},
    "line numbers under the pages' own name": {"order": ORDERS.rename({"item_id": "sku"}).with_columns(item_id=1)},
    "a basket": {"order": ORDERS.with_columns(item_id=pl.format('["{}", "90"]', "item_id"))},
    "orders with only a date": {"order": ORDERS.with_columns(TIME.dt.date()).rename({"time": "order_date"})},
    "times cut to the minute": {name: CLEAN[name].with_columns(TIME.dt.truncate("1m")) for name in ("click", "order")},
    "a spreadsheet's serial dates": {"order": ORDERS.with_columns(SERIAL.round(4))},
    "the pages with serial dates": {"pages": PAGES.with_columns(SERIAL)},
    "a retry": {"pages": pl.concat([EARLIER_ANSWERS.with_columns(TIME - timedelta(seconds=1)), PAGES])},
    "a retry within the second": {"pages": pl.concat([EARLIER_ANSWERS, PAGES])},
    "clicks that call the page a request": {"click": CLICKS.rename({"page_id": "request_id"})},
    "ids as floats": {"order": ORDERS.cast({"item_id": float})},
    "Unix milliseconds": {"click": CLICKS.with_columns(TIME.dt.epoch("ms"))},
    "another time zone": {"order": ORDERS.with_columns((TIME + timedelta(hours=7)).dt.to_string("%F %T+07:00"))},
}


@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_joins_to_the_same_log(tmp_path, clean, export):
    assert outcome(join(tmp_path, as_files(tmp_path, EXPORTS[export]))[1]).equals(clean)


@pytest.mark.parametrize(
    "options",
    [
        {"ending": "tsv", "separator": "\t"},
        {"separator": ";", "decimal_comma": True, "datetime_format": "%d.%m.%Y %H:%M:%S", "include_bom": True},
        {"quote_style": "always", "line_terminator": "\r\n", "datetime_format": "%Y/%m/%d %I:%M:%S %p"},
    ],
)
def test_tables_saved_by_other_programs_with_the_sku_last(tmp_path, clean, options):
    tables = everywhere(lambda table: table.select(pl.exclude("item_id"), sku="item_id"))
    assert outcome(join(tmp_path, as_files(tmp_path, tables, **options))[1]).equals(clean)


@pytest.mark.parametrize("nobody", ["NULL", "undefined", "(not set)", "00000000-0000-0000-0000-000000000000"])
def test_guests_are_not_one_shopper(tmp_path, nobody):
    def with_guests(spelling):
        guests = pl.col("user_id").replace(["u1", "u2", "u3"], spelling)
        return outcome(join(tmp_path, everywhere(lambda table: table.with_columns(guests)))[1])

    assert with_guests(nobody).equals(with_guests(None))
    assert with_guests(nobody).filter(page_id="p33")["seen"].list.len().sum() == 0


def test_a_page_number_is_no_page_id_and_page_two_replaces_nothing(tmp_path, clean):
    pages = PAGES.rename({"page_id": "request_id"}).with_columns(
        page_no=1 + (pl.col("position") > 2), position=(pl.col("position") - 1) % 2 + 1
    )
    pages = pages.with_columns(TIME + pl.duration(seconds="page_no"))
    counts, log = join(tmp_path, {"pages": pages, "click": CLICKS.rename({"page_id": "request_id"})})
    assert counts["retried_pages"] == 0 and log["click"].equals(LOG["click"], check_dtypes=False)


def test_the_columns_are_printed_and_can_be_overruled(cli, tmp_path, clean):
    tables = everywhere(lambda table: table.rename({"user_id": "cust"}))
    tables["order"] = tables["order"].rename({"time": "when"}).with_columns(time=pl.lit("1999-01-01 10:00"))
    files = as_files(tmp_path, tables)
    command = ["join", files["pages"], "--out", tmp_path / "log", "--history", "seen=click", "--column", "user=cust"]
    command += [f"--event={label}={files[label]}" for label in ("click", "order")]
    assert "27 years before the pages" in cli(*command)[2]
    code, _, err = cli(*command, "--column", "order.time=when")
    assert code == 0 and "user = cust, time = when" in err
    assert outcome(pl.read_parquet(tmp_path / "log/log.parquet")).equals(clean)
    assert "Did you mean 'when'" in cli(*command, "--column", "time=whem")[2]
    assert "Did you mean 'order.item'" in cli(*command, "--column", "orders.item=x")[2]


def test_one_page_dated_a_year_ahead_closes_no_window(tmp_path, caplog):
    odd = PAGES.head(4).with_columns(TIME + timedelta(365), page_id=pl.lit("odd"))
    plain, _ = join(tmp_path, {}, windows={"order": "24h"})
    counts, _ = join(tmp_path, {"pages": pl.concat([PAGES, odd])}, windows={"order": "24h"})
    assert counts["written_rows"] == plain["written_rows"] < len(PAGES) and "wrong clock" in caplog.text


def test_rows_that_were_never_shown_are_counted_and_take_no_order(tmp_path, caplog):
    later_page = pl.format("p{}", pl.col("page_id").str.slice(1).cast(int))
    unshown = PAGES.with_columns(TIME + timedelta(seconds=60), page_id=later_page, position=None)
    counts, log = join(tmp_path, {"pages": pl.concat([PAGES, unshown], how="vertical_relaxed"), "click": CLICKS[:0]})
    assert counts["unshown_rows"] == len(PAGES) and "skip_unshown" in caplog.text
    assert log.drop_nulls("position")["order"].sum() == len(ORDERS)


@pytest.mark.parametrize("clicks_name_pages", [True, False])
def test_joining_day_by_day_counts_no_order_twice(tmp_path, clicks_name_pages):
    def next_day(table):
        return table.with_columns(TIME + timedelta(days=3), pl.col("^page_id$") + "'")

    clicks = pl.concat([CLICKS, next_day(CLICKS[::2])])
    events = {"click": clicks if clicks_name_pages else clicks.drop("page_id"), "order": next_day(ORDERS)}
    windows = {"click": "30m", "order": "4d"}
    late = PAGES[:1].with_columns(TIME + timedelta(days=10), page_id=pl.lit("late"))
    events["click"] = pl.concat([events["click"], late.select(events["click"].columns)])
    days = [join(tmp_path, events | {"pages": own}, windows=windows)[0] for own in (PAGES, next_day(PAGES))]
    assert sum(own["order_joined"] for own in days) == len(ORDERS) and all(own["order_joined"] for own in days)


def test_amounts_are_summed_and_a_refund_finds_its_order_however_late(tmp_path, caplog):
    orders = ORDERS.with_columns(paid=pl.int_range(pl.len()) + 10.0, event_id=pl.int_range(pl.len()))
    refunds = orders[:2].with_columns(TIME + timedelta(30), paid=-4.0, event_id=None)
    stray = refunds[:1].with_columns(user_id=pl.lit("stranger"))
    events = pl.concat([orders, orders[:3], refunds, stray], how="vertical_relaxed")
    config = sr.Config(
        columns={"page": "page_id", "item": "item_id", "price": "price"},
        labels=["click", "order"],
        amounts={"margin": "margin"},
        groups={"item": {"price": "number"}},
    )
    tables = {"pages": PAGES.with_columns(margin=pl.col("price") - 15), "order": events}
    counts, log = join(tmp_path, tables, amount="paid", config=config)
    assert log.filter(order=1)["gmv"].to_list() == [6, 7, *orders["paid"][2:]] and set(log.filter(order=0)["gmv"]) == {
        0
    }
    assert (counts["refunds"], counts["orphan_refunds"]) == (2, 1) and "1 refunds have no earlier order" in caplog.text
    assert log["earned_margin"].equals(log["margin"] * log["order"]) and log["earned_margin"].min() < 0
    with pytest.raises(sr.SlaterankError, match=r"row 1, column 'paid': 'free'"):
        join(tmp_path, {"order": ORDERS.with_columns(paid=pl.lit("free"))}, amount="paid")


@pytest.mark.parametrize("form", ["changes", "snapshots", "dated files"])
def test_items_have_the_values_of_their_pages_time(tmp_path, form):
    first = pl.DataFrame({"item_id": range(1, 21), "price": 20.0, "brand": "birch", "updated_at": "2026-03-01"})
    second = first.with_columns(price=10.0, updated_at=pl.lit("2026-03-03"))
    items = pl.concat([first, second.with_columns(brand=None) if form == "changes" else second], how="vertical_relaxed")
    if form == "changes":
        items = items.with_columns(pl.format("{} 00:00:{}", "updated_at", pl.col("item_id") + 10))
    elif form == "dated files":
        for (day,), own in items.partition_by("updated_at", as_dict=True, include_key=False).items():
            own.write_csv(tmp_path / f"items-{day}.csv")
        items = tmp_path / "items-*.csv"
    _, log = join(tmp_path, {"pages": PAGES.drop("price")}, items=items)
    first_day = 3 if form == "changes" else 4  # what has only a date holds from that day's end
    prices = 20 - 10 * (log["time"].dt.day() >= first_day).cast(int)
    assert log["price"].cast(float).to_list() == prices.to_list() and set(log["brand"]) == {"birch"}
    assert log["gmv"].to_list() == (prices * log["order"]).to_list()


def test_guests_orders_keep_their_page_column_when_most_are_of_other_days(tmp_path):
    of_guests = LOG.filter(order=1).head(3).select("page_id", "item_id", "time", user_id=pl.lit(None, pl.String))
    other_days = pl.concat(of_guests.with_columns(TIME - timedelta(day), page_id=pl.lit("x")) for day in range(9, 19))
    orders = pl.concat([of_guests, other_days, ORDERS.slice(3)], how="diagonal")
    tables = {"pages": PAGES.rename({"page_id": "search_id"}), "order": orders}
    assert join(tmp_path, tables)[1]["order"].equals(LOG["order"])


def test_events_with_neither_a_page_nor_a_user_are_counted(tmp_path, caplog):
    join(tmp_path, {"order": pl.concat([ORDERS, ORDERS.head(2).with_columns(user_id=pl.lit("NULL"))])})
    assert "order: 2 events have neither a page nor a user" in caplog.text


def test_an_amount_that_the_pages_lack_is_not_written_as_zeros(tmp_path, caplog):
    roles = {"page": "page_id", "item": "item_id", "price": "price"}
    sections = {"labels": ["click", "order"], "groups": {"item": {"price": "number"}}, "amounts": {"margin": "margin"}}
    _, log = join(tmp_path, {}, config=sr.Config(columns=roles, **sections))
    assert "earned_margin" not in log.columns and "No earned_margin is written" in caplog.text


def test_a_snapshot_with_only_a_date_holds_from_that_days_end(tmp_path):
    days = pl.DataFrame({"date": ["2026-03-01", "2026-03-02", "2026-03-03", "2026-03-04"], "units_sold": [1, 2, 3, 4]})
    _, log = join(tmp_path, {}, items=PAGES.select("item_id").unique().join(days, how="cross"))
    assert (log["units_sold"] == log["time"].dt.day() - 1).all()


def test_other_days_events_are_no_orphans(tmp_path):
    counts, _ = join(tmp_path, {"pages": PAGES.filter(TIME.dt.day() == 3)})
    assert counts["order_orphan"] == counts["click_orphan"] == 0 < counts["order_elsewhere"]
