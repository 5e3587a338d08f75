from datetime import datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slaterank as sr

START = datetime(2026, 1, 1)


def table(columns, *rows):
    frame = pl.DataFrame(rows, columns.split(), orient="row")
    return frame.with_columns(time=pl.lit(START) + pl.duration(hours="time"))


def joined(folder, pages, events, **options):
    counts = sr.join(pages, events, folder, **options)
    return counts, pl.read_parquet(folder / "log.parquet")


PAGES = table(
    "page_id item_id user_id time position price",
    *(
        (page, item, "u", hour, at, 10.0 * at)
        for page, hour in (("a", 0), ("b", 2), ("c", 4), ("open", 99))
        for at, item in enumerate("xy", 1)
    ),
)


def test_events_are_counted_by_their_fate_and_open_pages_are_held_back(tmp_path):
    clicks = table(
        "page_id item_id time", ("a", "x", 1), ("a", "x", 1), ("b", "y", 60), ("nowhere", "x", 1), ("open", "x", 100)
    )
    counts, log = joined(tmp_path, pl.concat([PAGES, PAGES[:1]]), {"click": clicks}, windows={"click": "24h"})
    assert [counts[f"click_{fate}"] for fate in ("joined", "repeated", "late", "orphan")] == [2, 1, 1, 1]
    assert (counts["open_pages"], counts["repeated_rows"]) == (1, 1)
    assert log.drop("click", "gmv").equals(PAGES[:6]) and log["click"].to_list() == [1, 0, 0, 0, 0, 0]


def test_an_order_goes_to_the_last_click_and_else_to_the_last_view(tmp_path):
    clicks = table("page_id item_id time", ("a", "x", 0), ("b", "x", 3))
    orders = table("user_id item_id time", ("u", "x", 5), ("u", "y", 5), ("u", "x", 50), ("stranger", "x", 5))
    counts, log = joined(tmp_path, PAGES, {"click": clicks, "order": orders}, windows={"order": "1d"})
    assert log.filter(order=1).select("page_id", "item_id", "gmv").rows() == [("b", "x", 10), ("c", "y", 20)]
    assert (counts["order_late"], counts["order_orphan"]) == (1, 1)


@given(
    st.lists(st.tuples(st.sampled_from("uv"), st.integers(0, 6), st.none() | st.integers(0, 3)), min_size=1, max_size=8)
)
def test_a_history_holds_just_the_strictly_earlier_events_of_its_user(tmp_path_factory, views):
    pages = table(
        "page_id item_id user_id time", *((at, f"i{at}", user, hour) for at, (user, hour, _) in enumerate(views))
    )
    clicked = [(at, f"i{at}", user, hour + delay) for at, (user, hour, delay) in enumerate(views) if delay is not None]
    clicks = table("page_id item_id user_id time", (99, "none", "w", 0), *clicked)
    _, log = joined(tmp_path_factory.mktemp("joined"), pages, {"click": clicks}, histories={"before": "click"})
    for user, time, history in log.select("user_id", "time", "before").rows():
        earlier = sorted(
            (hour, item) for _, item, own, hour in clicked if own == user and START + timedelta(hours=hour) < time
        )
        assert history == [item for _, item in earlier]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--event click", "LABEL=FILE"),
        ("--event click=pages.csv --window clik=1h", "Did you mean 'click'"),
        ("--event click=pages.csv --window click=soon", "a number and a unit"),
        ("--event click=items.csv", "an event needs the item"),
    ],
)
def test_a_mistake_is_named(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    PAGES.write_csv("pages.csv")
    PAGES.select("item_id").write_csv("items.csv")
    code, _, err = cli("join", "pages.csv", "--out", "log", *flags.split())
    assert code == 2 and message in err


HOURLY = table("page_id item_id user_id time", *((hour, "007", f"u{hour}", hour) for hour in range(72)))
CLICKS = HOURLY.select("page_id", "item_id", "time")
ORDERS = HOURLY.drop("page_id")


@pytest.mark.parametrize(
    ("orders", "warning"),
    [
        (ORDERS, None),
        (pl.concat([table("item_id user_id time", *(("007", "old", -hour - 1) for hour in range(200))), ORDERS]), None),
        (ORDERS[:24], "events end 42.0 hours before the pages do, so the last 42 pages"),
        (ORDERS.with_columns(item_id=7), "none of the events"),
        (ORDERS.with_columns(pl.col("time") - timedelta(hours=7)), "one time zone"),
        (pl.concat([ORDERS, table("item_id user_id time", ("007", "u1", 9_000))]), "is 372.0 days later"),
    ],
    ids=["sound", "with other days' events", "lagging", "other ids", "local time", "a wrong clock"],
)
def test_inputs_that_do_not_fit_together_get_a_warning_with_the_cause(tmp_path, caplog, orders, warning):
    joined(tmp_path, HOURLY, {"click": CLICKS, "order": orders}, windows={"order": "6h"})
    warnings = " ".join(record.message for record in caplog.records if record.levelname == "WARNING")
    assert warning in warnings if warning else not warnings


@pytest.mark.parametrize("name", ["ordered_at", "order_ts", "OrderDate"])
def test_an_events_time_may_be_named_after_its_label(tmp_path, name):
    orders = ORDERS.rename({"time": name}).with_columns(shipped_at=pl.lit(START))
    counts, _ = joined(tmp_path, HOURLY, {"order": orders}, windows={"order": "1h"})
    assert counts["order_joined"] == len(ORDERS)
