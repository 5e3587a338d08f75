"""Events and items are read alike by `join`, `push`, the POST routes and the rules."""

from datetime import timedelta

import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.store import open_store
from tests import tiny
from tests.logs.shop_events import event_tables

LOG, TABLES = event_tables()
CLICKS = TABLES["click"].drop("page_id").with_columns(pl.col("time") + pl.duration(seconds=30 - pl.col("item_id")))
TIME = pl.col("time")
HISTORY = CLICKS.filter(user_id="u1").sort("time")["item_id"].cast(str).to_list()
CLICK_TABLES = {
    "a date before the timestamp": CLICKS.select(
        "user_id", "item_id", event_date=TIME.dt.date(), event_timestamp=TIME.dt.epoch("us")
    ),
    "the load's time first": CLICKS.select("user_id", "item_id", loaded_at=TIME.max() + timedelta(2), clicked_at=TIME),
    "a spreadsheet's serial dates": CLICKS.with_columns(TIME.dt.epoch("ms") / 86_400_000 + 25_569),
    "a month's name": CLICKS.with_columns(TIME.dt.strftime("%-d %b %Y %H:%M:%S")),
    "the only time, under any name": CLICKS.rename({"time": "tap_ts"}),
    "other usual names": CLICKS.rename({"user_id": "userId", "time": "timestamp", "item_id": "sku"}),
}


def by_push(model, store, file):
    sr.push(store, events={"click": file})


def by_posting(model, store, file):
    events = pl.read_csv(file).with_columns(label=pl.lit("click")).to_dicts()
    client = TestClient(create_app(Settings(model, store=store, histories={"before": "click"})))
    assert client.post("/events", json={"events": events}).json() == {"written": len(events)}


@pytest.mark.parametrize("door", [by_push, by_posting])
@pytest.mark.parametrize("table", CLICK_TABLES)
def test_a_history_is_the_same_through_every_door(exported, tmp_path, set_clock, table, door):
    set_clock(62.9)
    CLICK_TABLES[table].write_csv(file := tmp_path / "clicks.csv")
    door(exported, store := str(tmp_path / "store.db"), file)
    assert open_store(store).read("u1", {"click": 50}, 2**50).histories["click"] == HISTORY

    later_page = TABLES["pages"].filter(user_id="u1")[:1].with_columns(TIME + timedelta(9))
    sr.join(later_page, {"click": file}, tmp_path / "log", histories={"seen": "click"})
    assert pl.read_parquet(tmp_path / "log/log.parquet")["seen"][0].to_list() == HISTORY


def test_push_takes_an_export_without_rows_and_refuses_one_without_times(cli, tmp_path):
    CLICKS.clear().write_csv(tmp_path / "quiet.csv")
    code, _, err = cli("push", tmp_path / "store.db", "--event", f"click={tmp_path}/quiet.csv")
    assert code == 0 and "no rows" in err
    with pytest.raises(sr.SlaterankError, match="time"):
        sr.push(tmp_path / "store.db", events={"click": CLICKS.drop("time")})


def test_a_user_with_half_of_the_pages_is_a_guest(tmp_path, caplog):
    def histories(guest):
        is_guest = pl.col("user_id").is_in(["u0", "u1", "u2", "u3"])
        tables = {
            name: own.with_columns(user_id=pl.when(is_guest).then(pl.lit(guest)).otherwise("user_id"))
            for name, own in TABLES.items()
        }
        sr.join(tables.pop("pages"), tables, tmp_path, histories={"seen": "click"})
        return pl.read_parquet(tmp_path / "log.parquet").select("seen", "order")

    with caplog.at_level("INFO", "slaterank"):
        assert histories("0").equals(histories(None)) and "guest" in caplog.text


FEEDS = {
    "thousands with commas": 'item,stock,grams\n1,5,320\n2,17,"1,250"\n3,0,90\n4,2,999.5\n',
    "thousands with points": "item;stock;grams\n1;5;320\n2;17;1.250\n3;0;90\n4;2;999,5\n",
    "a header in capitals": "ITEM,Stock,GRAMS\n1,5,320\n2,17,1250\n3,0,90\n4,2,999.5\n",
    "an escaped minus": "item,stock,grams\n1,5,320\n2,17,1250\n3,'-3,90\n4,2,999.5\n",
    "the newest row first": (
        "item,updated_at,stock,grams\n3,2026-03-04 10:15,0,90\n1,2026-03-03 16:40,5,320\n2,2026-03-01 08:00,17,1250\n"
        "3,2026-03-01 08:00,7,90\n1,2026-03-01 08:00,0,320\n4,2026-03-01 08:00,2,999.5\n"
    ),
}
POLICY = """
rules:
  - {column: stock, exclude: {below: 1}}
  - {column: grams, exclude: {above: 1000}}
  - {column: item, exclude: [5], when: {country: [DE]}}
"""


@pytest.mark.parametrize("feed", FEEDS)
def test_a_rule_reads_a_feed_as_a_feature_does(exported, tmp_path, feed):
    (file := tmp_path / "feed.csv").write_text(FEEDS[feed])
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    sr.push(store := str(tmp_path / "store.db"), items=file, config=exported / "config.yaml")
    client = TestClient(create_app(Settings(exported, store=store, policy=policy)))
    body = {"context": {"country": "de"}, "items": [{"item": at} for at in range(1, 6)]}
    assert sorted(own["item"] for own in client.post("/rank", json=body).json()["items"]) == [1, 4]

    separator = ";" if ";" in FEEDS[feed] else ","
    rows = FEEDS[feed].splitlines()
    padding = separator.join(["", "b0", "t0", ""])
    file.write_text(
        "\n".join([separator.join([rows[0], "brand", "tags", "vec"]), *(row + padding for row in rows[1:])])
    )
    candidates = tiny.log(1, size=(5, 6)).with_columns(item=pl.int_range(1, 6), country=pl.lit("de"))
    assert sorted(sr.load(exported, file).rank(candidates, policy=policy)["item"]) == [1, 4]


def test_a_posted_batch_of_items_takes_each_ones_latest_row(exported, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(POLICY)
    client = TestClient(create_app(Settings(exported, store=str(tmp_path / "store.db"), policy=policy)))
    rows = pl.read_csv(FEEDS["the newest row first"].encode()).to_dicts()
    assert client.post("/items", json={"items": rows}).is_success
    page = client.post("/rank", json={"items": [{"item": at} for at in range(1, 5)]}).json()["items"]
    assert sorted(own["item"] for own in page) == [1, 4]


@pytest.mark.parametrize(("every", "is_guest"), [(2, True), (100, False)])
def test_the_server_takes_user_0_for_a_guest_only_if_it_has_the_traffic_of_many(exported, tmp_path, every, is_guest):
    client = TestClient(create_app(Settings(exported, store=str(tmp_path / "store.db"), histories={"before": "click"})))

    def page_of(user):
        return client.post("/rank", json={"context": {"user": user}, "items": [{"item": 1}, {"item": 2}]}).json()

    assert client.post("/events", json={"events": [{"label": "click", "user": 0, "item": 2}]}).is_success
    for at in range(200):
        page_of(at if at % every else 0)
    assert (page_of(0)["items"] == page_of(None)["items"]) == is_guest
