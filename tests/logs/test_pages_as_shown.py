"""Scrolling, grids, several lists, viewability, and the times and dates that exports bring."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from tests import tiny

LOG = tiny.log(200, size=(8, 9)).drop("before")
SHOWN = LOG.drop("click", "order")
CLICKS = LOG.filter(click=1).select("page", "item")
IS_LOWER = pl.col("position") > 4
FROM_ONE_AGAIN = (pl.col("position") - 1) % 4 + 1
LATER = pl.col("time") + pl.duration(seconds=20 * IS_LOWER)


def joined(pages, folder, **events):
    counts = sr.join(pages, events or {"click": CLICKS}, folder, windows=dict.fromkeys(events, "1h"))
    return counts, pl.read_parquet(folder / "log.parquet")


def test_a_further_batch_that_starts_at_one_again_runs_on(tmp_path):
    counts, log = joined(SHOWN.with_columns(time=LATER, position=FROM_ONE_AGAIN), tmp_path)
    assert counts["retried_pages"] == 0
    assert log.select("position", "click").rows() == LOG.select("position", "click").rows()


def test_a_further_batch_may_repeat_an_item_and_have_a_row_twice(tmp_path):
    item = pl.when(position=8).then(pl.col("item").first().over("page")).otherwise("item")
    pages = SHOWN.with_columns(time=LATER, position=FROM_ONE_AGAIN, item=item)
    _, log = joined(pl.concat([pages, pages[5::8]]), tmp_path)
    assert log["position"].to_list() == LOG["position"].to_list()


def test_a_second_answer_with_the_same_items_is_still_a_retry(tmp_path):
    again = SHOWN.with_columns(time=pl.col("time") + timedelta(seconds=1), position=9 - pl.col("position"))
    placement = pl.when(pl.col("item") % 3 == 0).then(pl.lit("ad")).otherwise(pl.lit("organic"))
    counts, log = joined(pl.concat([SHOWN, again]).with_columns(placement=placement), tmp_path)
    assert (counts["retried_pages"], len(log)) == (200, len(LOG))


@pytest.mark.parametrize("time", [pl.col("time"), LATER])
def test_two_lists_on_one_page_are_two_pages_even_if_they_share_an_item(tmp_path, time):
    first_item = pl.col("item").first().over("page")
    lists = SHOWN.with_columns(
        time=time,
        position=FROM_ONE_AGAIN,
        item=pl.when(position=8).then(first_item).otherwise("item"),
        page_type=pl.lit("search"),
        placement=pl.when(IS_LOWER).then(pl.lit("similar")).otherwise(pl.lit("results")),
    )
    _, log = joined(lists, tmp_path)
    assert len(log) == len(LOG) and log["page"].n_unique() == 400 and log["position"].max() == 4


def test_join_finds_the_visitor_that_init_finds(tmp_path):
    pages = SHOWN.with_columns(visitor_id="page", user_id=pl.when(pl.col("age") % 2 == 0).then("user")).drop("user")
    orders = pages.filter(LOG["order"] == 1).select("visitor_id", "user_id", "item", "time")
    _, log = joined(pages, tmp_path, order=orders)
    assert len(log) > 1_500 and log["order"].to_list() == LOG["order"][: len(log)].to_list()
    assert sr.init(pages.with_columns(click=LOG["click"])).columns.visitor == "visitor_id"


DEPTH = pl.Series(np.random.default_rng(0).integers(2, 9, 200).repeat(8))
IS_SEEN = pl.col("position") <= DEPTH
SEEN_LOG = LOG.with_columns(pl.col("click", "order") * IS_SEEN)
COLUMNS = pl.when(pl.col("country") == "TH").then(2).otherwise(3)
OFFSET = pl.duration(hours=pl.col("age") % 9)


@pytest.mark.parametrize(
    "columns",
    [
        {"viewable": IS_SEEN},
        {"was_seen": IS_SEEN.cast(int)},
        {"visible_ms": IS_SEEN * (900 + 13 * pl.col("item"))},
        {"scroll_depth": DEPTH},
        {"grid_row": (pl.col("position") - 1) // COLUMNS, "grid_column": (pl.col("position") - 1) % COLUMNS},
        {"local_timestamp": pl.col("time") + OFFSET, "created_at": pl.col("time") - OFFSET},
        {"derived_tstamp": pl.col("time") + OFFSET + pl.duration(milliseconds=pl.col("item"))},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_init_leaves_out_what_is_known_only_once_the_page_is_built(columns):
    assert sr.init(SEEN_LOG.with_columns(**columns)).features.keys().isdisjoint(columns)


def test_init_keeps_an_items_date_and_a_flag_that_only_sounds_like_viewability():
    created = pl.lit(date(2025, 1, 1)) + pl.duration(days=pl.col("item") * 7)
    log = LOG.with_columns(created_at=created, seen_before=(pl.col("item") + pl.col("age")) % 2)
    assert sr.init(log).features.keys() >= {"created_at", "seen_before"}


def test_a_users_time_is_not_the_pages_and_a_zone_of_the_page_is_no_surface():
    signed_up = pl.lit(datetime(2025, 1, 1)) + pl.duration(hours=pl.col("age") * 99)
    log = LOG.with_columns(pl.col("time").dt.date(), created_at=signed_up, placement=IS_LOWER.cast(str))
    config = sr.init(log)
    assert (config.columns.time, config.columns.surface) == ("time", None) and "created_at" in config.features


def test_a_price_is_never_taken_for_a_serial():
    log = LOG.with_columns(updated_price=4_000 + 500 * pl.col("item"))
    model = sr.train(tiny.config("groups={item: {updated_price: number}}", "train.epochs=1"), log)
    assert tiny.encode(model, [{"item": 1, "updated_price": 35_000}]).inputs.numbers[0, 0] == 1


def test_a_trackers_time_is_the_time_where_there_is_no_other():
    assert sr.init(LOG.rename({"time": "derived_tstamp"})).columns.time == "derived_tstamp"


def test_a_date_may_come_as_a_spreadsheets_serial():
    listed = pl.lit(date(2025, 11, 1)) + pl.duration(days=(30 * pl.col("quality")).cast(int))
    model = sr.train(tiny.config("groups={item: {listed_on: number}}"), LOG.with_columns(listed_on=listed))
    dates = LOG[:16].with_columns(listed_on=listed)
    serials = dates.with_columns(pl.col("listed_on").cast(int) + 25_569)
    assert model.rank(serials).equals(model.rank(dates))
    by_request = [
        tiny.encode(model, each.select("item", pl.col("listed_on").cast(int)).to_dicts()) for each in (dates, serials)
    ]
    np.testing.assert_array_equal(*(encoded.inputs.numbers for encoded in by_request))
