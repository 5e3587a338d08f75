"""The server while its store, its disk or its neighbours fail."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import polars as pl
import pytest
import redis
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank import limits
from slaterank.serving import journal
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.store import open_store
from slaterank.store.protocol import BATCH_BYTES
from tests import tiny
from tests.services import PASSWORD, RedisServer
from tests.serving.test_routes import BODY, until
from tests.serving.test_store import click, page, post, server

RULES = {"rules": [{"column": "recalled", "exclude": [True]}], "page_size": 3}
NEVER_ASKED_FOR = {"items": [{"item": at} for at in range(1, 7)], **RULES}


def fill(url):
    sr.push(url, items=pl.DataFrame({"item": range(20), "recalled": False}))


def shown(client):
    answer = client.post("/rank", json=NEVER_ASKED_FOR).json()
    return sorted(own["item"] for own in answer["items"]), "store" not in answer


def empty(url):
    with redis.Redis.from_url(url) as client:
        client.flushall()


FAILURES = {
    "paused": lambda own: own.process.send_signal(signal.SIGSTOP),
    "killed": lambda own: own.kill(),
    "emptied": lambda own: empty(own.url),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_recall_by_push_or_another_server_holds_when_redis_fails(exported, redis_server, monkeypatch, failure):
    monkeypatch.setattr("slaterank.store.redis._WRITE_SECONDS", 0.5)
    fill(redis_server.url)
    with server(exported, redis_server.url) as client:
        sr.push(redis_server.url, items=pl.DataFrame({"item": [1, 2], "recalled": True}))
        post(server(exported, redis_server.url), "items", {"item": 3, "recalled": True})
        view = client.app.state.service.stored._view
        until(lambda: view.read(["3"], None)[0] == [{"recalled": True}])
        FAILURES[failure](redis_server)
        for _ in range(3):
            items, has_store = shown(client)
            assert items == [4, 5, 6] and (failure == "emptied" or not has_store)
            time.sleep(0.1)
        if failure == "emptied":
            sr.push(redis_server.url, items=pl.DataFrame({"item": range(20), "price": 3}))
            until(lambda: "price" in view.read(["1"], None)[0][0] and not view.follow())
            assert shown(client) == shown(server(exported, redis_server.url)) == ([4, 5, 6], True)


def test_a_recall_that_a_restart_from_a_snapshot_has_lost_is_written_back(exported, redis_server, caplog):
    fill(redis_server.url)
    with server(exported, redis_server.url) as client, redis.Redis.from_url(redis_server.url) as raw:
        snapshot = {key: raw.dump(key) for key in raw.scan_iter()}
        post(client, "items", *({"item": at, "recalled": True} for at in (1, 2, 3)))
        with raw.pipeline() as restart:
            restart.flushall()
            for key, value in snapshot.items():
                restart.restore(key, 0, value)
            restart.execute()
        sr.push(redis_server.url, items=pl.DataFrame({"item": range(20), "price": 3}))
        until(lambda: shown(server(exported, redis_server.url)) == ([4, 5, 6], True))
        assert shown(client)[0] == [4, 5, 6] and "written back" in caplog.text


def test_a_redis_that_could_evict_an_item_is_refused(exported, redis_server):
    with redis.Redis.from_url(redis_server.url) as raw:
        raw.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(sr.SlaterankError, match="could evict"):
        server(exported, redis_server.url)


def test_a_damaged_copy_of_the_items_is_made_anew(exported, redis_server, tmp_path):
    sr.push(redis_server.url, items=pl.DataFrame({"item": [1, 2, 3], "recalled": True}))
    server(exported, redis_server.url, journal=tmp_path / "first")
    (copy,) = (tmp_path / "first").glob("items-*.db")
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / copy.name).write_bytes(copy.read_bytes()[:100])
    assert shown(server(exported, redis_server.url, journal=tmp_path / "second")) == ([4, 5, 6], True)


def test_after_a_failover_writes_reach_the_new_primary_and_a_recall_that_it_missed_holds(
    exported, redis_server, tmp_path
):
    """The address leads to the replica from then on. The old primary keeps its connections, and turns read-only."""
    (tmp_path / "replica").mkdir()
    replica = RedisServer(tmp_path / "replica")
    first, second = (redis.Redis.from_url(own.url) for own in (redis_server, replica))
    try:
        fill(redis_server.url)
        second.config_set("masterauth", PASSWORD)
        first.config_set("repl-diskless-sync-delay", 0)
        second.replicaof("127.0.0.1", redis_server.port)
        until(lambda: second.exists("slaterank:items:19"))
        with server(exported, redis_server.url) as client:
            second.replicaof("NO", "ONE")
            post(client, "items", {"item": 1, "recalled": True})
            first.replicaof("127.0.0.1", replica.port)
            first.config_set("port", 0)
            second.config_set("port", redis_server.port)
            post(client, "items", {"item": 2, "recalled": True}, {"item": 3, "recalled": True})
            assert second.get("slaterank:items:2") and shown(client)[0] == [4, 5, 6]
    finally:
        replica.kill()


def test_a_wrong_password_stops_a_start_and_a_store_that_is_down_does_not(exported, redis_server):
    with pytest.raises(sr.SlaterankError, match="refuses the password"):
        server(exported, redis_server.url.replace(PASSWORD, "wrong"))
    redis_server.kill()
    assert len(page(server(exported, redis_server.url))) == 4


def test_a_push_of_long_vectors_goes_in_batches_of_bounded_size(redis_server, monkeypatch):
    sizes = []
    run = redis.Redis.eval
    monkeypatch.setattr(redis.Redis, "eval", lambda *given: sizes.append(len(str(given[3:]))) or run(*given))
    sr.push(redis_server.url, items=pl.DataFrame({"item": range(300), "vec": [[at / 7 for at in range(1_536)]] * 300}))
    assert len(sizes) > 30 and max(sizes) < 1.5 * BATCH_BYTES


def test_the_first_layout_of_a_redis_store_opens_whole(exported, redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        client.set("slaterank:layout", 1)
        for item in (1, 2, 3):
            client.set(f"slaterank:items:{item}", '{\n"recalled"\t:true\n}')
        client.sadd("slaterank:labels", "click")
        client.zadd("slaterank:events:5:click:u1", {"1000:7": 1_000})
    client = server(exported, redis_server.url)
    assert shown(client) == ([4, 5, 6], True)
    assert open_store(redis_server.url).read("u1", {"click": 5}, 2_000).histories == {"click": ["7"]}
    redis_server.kill()
    assert shown(client) == ([4, 5, 6], False)


def test_a_rebuilt_sqlite_file_that_is_renamed_into_place_is_taken_up(exported, tmp_path):
    store, rebuilt = (str(tmp_path / name) for name in ("store.db", "rebuilt.db"))
    sr.push(store, items=pl.DataFrame({"item": [1, 2, 3], "recalled": True}))
    with server(exported, store) as client:
        post(client, "items", {"item": 1, "price": 3})
        assert shown(client) == ([4, 5, 6], True)
        sr.push(rebuilt, items=pl.DataFrame({"item": [4, 5, 6], "recalled": True}))
        os.replace(rebuilt, store)
        until(lambda: shown(client) == ([1, 2, 3], True))
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("SELECT count(*) FROM items").fetchone() == (3,)


def test_a_recall_outlasts_a_deleted_sqlite_file_and_a_write_to_its_successor(exported, tmp_path):
    sr.push(store := str(tmp_path / "store.db"), items=pl.DataFrame({"item": [1, 2, 3], "recalled": True}))
    client = server(exported, store)
    for file in tmp_path.glob("store.db*"):
        file.unlink()
    sr.push(store, users=pl.DataFrame({"user": ["u1"], "age": [3]}))
    assert shown(client) == ([4, 5, 6], False)
    post(client, "items", {"item": 9, "price": 3})
    assert shown(client)[0] == shown(server(exported, store))[0] == [4, 5, 6]


def test_a_posted_item_counts_in_a_history_as_a_catalogue_item_does(exported, tmp_path):
    def page_after(clicked):
        return page(client, {"context": {"before": [clicked]}, "items": [{"item": at} for at in range(1, 9)]})

    listed = tiny.catalogue().row(30, named=True)
    newer = pl.concat([tiny.catalogue(), tiny.catalogue()[30].with_columns(item=pl.lit(901, pl.Int64))])
    newer.write_parquet(tmp_path / "items.parquet")
    client = server(exported, str(tmp_path / "store.db"), items=tmp_path / "items.parquet")
    unknown = page_after(900)
    post(client, "items", listed | {"item": 900})
    assert page_after(900) == page_after(901) != unknown


def test_a_stored_value_that_cannot_be_read_counts_as_missing(exported, tmp_path):
    open_store(store := str(tmp_path / "store.db")).check()
    open_store(store).write("items", [("1", {"price": "on request", "recalled": {"why": "?"}})])
    assert len(page(server(exported, store), NEVER_ASKED_FOR | {"page_size": 6})) == 6


def test_errors_of_the_logs_destination_lose_no_page_and_no_event(exported, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("503 Slow Down")

    monkeypatch.setattr(journal, "write_bytes", refuse)
    with server(exported, str(tmp_path / "store.db"), log=tmp_path / "served", event_log=tmp_path / "events") as client:
        for at in range(5):
            page(client, BODY)
            post(client, "events", click(at, at))
            for own in client.app.state.service.logs.journals.values():
                own.flush()
        assert 'slaterank_log_backlog_bytes{log="pages"} 0' not in client.get("/metrics").text
        monkeypatch.undo()
    assert pl.read_parquet(tmp_path / "served/*/*.parquet")["page"].n_unique() == 5
    assert len(pl.read_parquet(tmp_path / "events/click/*/*.parquet")) == 5


def test_a_full_journal_drops_pages_and_refuses_events_and_serving_goes_on(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "JOURNAL_BYTES", -1)
    with server(exported, str(tmp_path / "store.db"), log=tmp_path / "served", event_log=tmp_path / "events") as client:
        rows = len(page(client, BODY))
        assert client.post("/events", json={"events": [click(1, 0)]}).status_code == 503
        until(lambda: f'slaterank_log_rows_total{{result="dropped"}} {rows}' in client.get("/metrics").text)


def test_many_unused_fields_push_out_none_that_is_used(exported, tmp_path):
    extras = {f"field_{at}": at for at in range(300)}
    with server(exported, str(tmp_path / "store.db"), event_log=tmp_path / "events") as client:
        post(client, "events", click(1, 0, email="a@example.org", **extras), click(2, 0, event_id="e2"))
    logged = pl.read_parquet(tmp_path / "events/click/*/*")
    assert logged["event_id"].to_list() == [None, "e2"] and not {"email", "field_1"} & set(logged.columns)


@pytest.mark.parametrize(
    ("address", "headers"),
    [
        ("127.0.0.6", {}),
        ("127.0.0.1", {"X-Real-IP": "192.0.2.1"}),
        ("127.0.0.1", {"Forwarded": "for=192.0.2.1"}),
        ("127.0.0.1", {"Origin": "https://example.org"}),
        ("127.0.0.1", {"Host": "example.org"}),
    ],
)
def test_a_server_without_a_key_refuses_what_others_may_have_sent(exported, tmp_path, address, headers):
    app = create_app(Settings(exported, store=str(tmp_path / "store.db")))
    client = TestClient(app, client=(address, 1), headers=headers)
    assert [client.post(path, json=BODY).status_code for path in ("/rank", "/items")] == [403, 403]
    assert client.get("/health").is_success


def test_a_host_other_than_loopback_needs_a_key(cli, exported, monkeypatch):
    monkeypatch.setattr("socket.create_server", None)  # nothing may listen
    code, _, err = cli("serve", exported, "--host", "0.0.0.0")
    assert code == 2 and "SLATERANK_API_KEY" in err


def test_a_rules_value_that_nothing_has_is_reported_until_something_has_it(exported, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(
        "rules: [{column: brand, exclude: [B1, bb2, only-stored], when: {country: [th]}},"
        " {column: weight, exclude: [4.1]}]"
    )
    store = str(tmp_path / "store.db")
    sr.push(
        store, items=pl.DataFrame({"item": [2], "brand": ["only-stored"], "weight": pl.Series([4.1], dtype=pl.Float32)})
    )
    with server(exported, store, policy=policy) as client:
        described = client.get("/model").text
        assert "Nothing has 'bb2'" in described and "slaterank_unmatched_rule_values 1" in client.get("/metrics").text
        assert [
            own["item"]
            for own in page(client, {"context": {"country": "TH"}, "items": [{"item": at} for at in (1, 2, 3)]})
        ] == [3]
        page(client, {"items": [{"item": 5, "brand": "bb2"}]})
        until(lambda: "slaterank_unmatched_rule_values 0" in client.get("/metrics").text)
