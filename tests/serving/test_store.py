"""The same tests for both stores."""

import signal
import sqlite3
import time

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank import clock, limits
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.store import open_store
from tests import tiny
from tests.services import PASSWORD
from tests.serving.test_process import serving
from tests.serving.test_routes import until

BARE = {"context": {"user": "u1"}, "items": [{"item": at} for at in (1, 2, 3, 900)]}
NOW = 1_767_225_600


def server(model, store, **more):
    settings = Settings(model, store=store, histories={"before": "click"}, **more)
    return TestClient(create_app(settings), client=("127.0.0.1", 1))


def post(client, kind, *rows):
    answer = client.post(f"/{kind}", json={kind: rows})
    assert answer.json() == {"written": len(rows)}


def page(client, body=BARE):
    return client.post("/rank", json=body).json()["items"]


def click(item, second, user="u1", **more):
    return {"label": "click", "user": user, "item": item, "time": NOW + second, **more}


@pytest.mark.parametrize("backend", ["exported", "int8"])
def test_a_page_from_the_store_is_that_of_the_same_values_in_the_request(request, backend, store, tmp_path):
    model = request.getfixturevalue(backend)
    writer = server(model, store)
    plain = TestClient(create_app(Settings(model)))
    items = [{"item": 1, "price": 9.5, "brand": "b3"}, {"item": 2, "price": 4, "tags": ["t0"]}, {"item": 3}]
    items.append({"item": 900, "price": 30, "brand": "b1", "vec": [1, 0, 0.5]})
    context = {"user": "u1", "age": 31, "country": "TH", "before": [7, 8]}
    with server(model, store, log=tmp_path / "served") as reader:
        assert page(reader) == page(plain, BARE | {"context": {"before": []}})
        post(writer, "items", *(item | {"quality": 5} for item in items), {"item": 1, "price": 1})
        post(writer, "items", *({"item": item["item"], "quality": None} for item in items), {"item": 1, "price": 9.5})
        post(writer, "users", {"user": "u1", "age": 31, "country": "VN"})
        post(writer, "events", click(8, 5), click(7, 2), click(7, 2), click(9, 0, user="NULL"))
        body = BARE | {"page_id": "p", "context": {"user": "u1", "country": "TH"}}
        assert page(reader, body) == page(plain, {"context": context, "items": items})
        rules = [{"column": "price", "exclude": {"above": 9}}]
        assert sorted(entry["item"] for entry in page(reader, BARE | {"rules": rules})) == [2, 3]
        assert writer.delete("/users/u1").is_success
        assert page(reader) == page(plain, {"context": {"before": []}, "items": items})
    logged = pl.read_parquet(tmp_path / "served/*/*").filter(page="p", item="1")
    assert logged.select("price", "brand", "age", "before").rows() == [(9.5, "b3", 31, ["7", "8"])]


def test_histories_are_those_that_join_builds_from_the_event_log(exported, store, tmp_path):
    rng = np.random.default_rng(0)
    events = [click(int(rng.integers(12)), int(rng.integers(40)), f"u{rng.integers(3)}") for _ in range(60)]
    with server(exported, store, log=tmp_path / "served", event_log=tmp_path / "events") as client:
        for batch in np.array_split(rng.permutation(events + events[:20]), 7):  # late, repeated and out of order
            post(client, "events", *batch)
        for second in range(45):
            page(client, {"context": {"user": f"u{second % 4}", "time": NOW + second}, "items": [{"item": 99}]})
    served = pl.read_parquet(tmp_path / "served/*/*")
    events = {"click": tmp_path / "events/click"}
    sr.join(served.drop("before"), events, tmp_path / "log", histories={"before": "click"}, config=tiny.config())
    assert pl.read_parquet(tmp_path / "log/log.parquet")["before"].to_list() == served["before"].to_list()
    assert served["before"].list.len().max() == 6


def test_ids_may_have_their_usual_names(exported, store, tmp_path):
    with server(exported, store, event_log=tmp_path / "events") as client:
        assert client.post("/rank", json=BARE).json()["unpriced"] == 4
        post(client, "items", {"item_id": 1, "price": 3})
        assert client.post("/rank", json=BARE).json()["unpriced"] == 3
        post(client, "events", {"label": "click", "user_id": "u1", "item_id": 1, "page_id": "p"})
    logged = pl.read_parquet(tmp_path / "events/click/*/*").select("user", "item", "page")
    assert logged.to_dicts() == [{"user": "u1", "item": "1", "page": "p"}]


def test_a_retried_order_counts_once_and_a_refund_or_a_users_own_time_changes_no_page(exported, store, tmp_path):
    order = {"label": "click", "user": "u1", "item": 1, "amount": 30, "event_id": "e"}
    with server(exported, store, log=tmp_path / "served", event_log=tmp_path / "events") as client:
        post(client, "users", {"user": "u1", "time": "2021-03-04"})
        post(client, "events", click(2, 0, amount=-5))
        page(client)
        for _ in range(2):
            time.sleep(0.01)
            post(client, "events", order)
    events = {"click": tmp_path / "events/click"}
    sr.join(tmp_path / "served", events, tmp_path / "log", amount="amount", config=tiny.config())
    log = pl.read_parquet(tmp_path / "log/log.parquet")
    assert log["gmv"].sum() == 30 and log["time"].min().year > 2021 and not log["before"].list.len().sum()


def test_a_bad_row_is_named_and_nothing_of_its_batch_is_written(exported, store, monkeypatch):
    client = server(exported, store)
    before = page(client)
    for kind, rows, message in (
        ("items", [{"item": 1, "price": 3}, {"item": 2, "price": "abc"}], "items[1].price"),
        ("users", [{"user": "u1", "age": 3}, {"age": 4}], "users[1].user"),
        ("events", [click(1, 0, amount="abc")], "events[0].amount"),
        ("events", [click(1, 0), click(1, 0) | {"label": "clik"}], "Did you mean 'click'"),
    ):
        answer = client.post(f"/{kind}", json={kind: rows})
        assert answer.status_code == 422 and message in answer.text
    assert page(client) == before

    body = {"items": [{"item": 1}]}
    assert TestClient(client.app, client=("192.0.2.1", 1)).post("/items", json=body).status_code == 403
    monkeypatch.setenv("SLATERANK_API_KEY", "key")
    keyed = server(exported, store)
    statuses = [keyed.post("/items", json=body, headers={"Authorization": f"Bearer {key}"}) for key in ("no", "key")]
    assert [answer.status_code for answer in statuses] == [401, 200]


def test_push_loads_files_that_a_running_server_then_uses(cli, exported, store, tmp_path):
    client = server(exported, store)
    (tmp_path / "items.csv").write_text("Item;Price;Tags\n1;9,5;t0|u1\n900;3;\n")
    pl.DataFrame({"user": ["u1", "NULL"], "age": [31, 5]}).write_parquet(tmp_path / "users.parquet")
    pl.DataFrame([click(7, 2), click(1, 5)]).write_ndjson(tmp_path / "clicks.jsonl")
    flags = ["--items", tmp_path / "items.csv", "--users", tmp_path / "users.parquet"]
    flags += [f"--event=click={tmp_path / 'clicks.jsonl'}", "--config", exported / "config.yaml"]
    code, _, err = cli("push", store, *flags)
    assert code == 0 and "2 items, 1 users, 2 click events" in err
    items = [{"item": 1, "price": 9.5, "tags": ["t0", "u1"]}, {"item": 2}, {"item": 3}, {"item": 900, "price": 3}]
    assert page(client) == page(client, {"context": {"age": 31, "before": [7, 1]}, "items": items})


def test_histories_are_bounded(store, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_EVENTS", 3)
    sr.push(store, events={"click": pl.DataFrame([click(at, at) for at in range(9)])})
    assert open_store(store).read("u1", {"click": 50}, 1000 * NOW * 2).histories == {"click": ["6", "7", "8"]}


def test_an_idle_user_expires_and_a_newer_layout_is_refused(tmp_path, monkeypatch):
    sr.push(path := tmp_path / "store.db", users=pl.DataFrame({"user": ["u1"], "age": [3]}))
    later = clock.today() + limits.IDLE_DAYS + 1
    monkeypatch.setattr(clock, "today", lambda: later)
    open_store(str(path)).expire()
    with sqlite3.connect(path) as database:
        assert not database.execute("SELECT * FROM users").fetchall()
        database.execute("PRAGMA user_version=99")
    with pytest.raises(sr.SlaterankError, match="layout 99"):
        open_store(str(path)).check()


@pytest.mark.parametrize("failure", ["down", "slow"])
def test_an_outage_brings_no_excluded_item_back(exported, redis_server, caplog, monkeypatch, failure):
    monkeypatch.setattr("slaterank.store.redis._WRITE_SECONDS", 0.3)
    client = server(exported, redis_server.url)
    body = BARE | {"rules": [{"column": "recalled", "exclude": [True]}]}
    sr.push(redis_server.url, items=pl.DataFrame({"item": [1], "recalled": [True]}))
    assert len(page(client, body)) == 3
    redis_server.kill() if failure == "down" else redis_server.process.send_signal(signal.SIGSTOP)
    answer = client.post("/rank", json=body).json()
    assert answer["store"] == "unavailable" and sorted(entry["item"] for entry in answer["items"]) == [2, 3, 900]
    assert "missing_rule_columns" not in answer
    assert len(page(client, body | {"items": [{"item": 1}, {"item": 5}]})) == 1
    refusal = client.post("/items", json={"items": [{"item": 1, "price": 2}]})
    assert refusal.status_code == 503 and 'store_failures_total{of="read"} 2' in client.get("/metrics").text
    assert PASSWORD not in refusal.text + caplog.text + client.get("/model").text
    redis_server.start() if failure == "down" else redis_server.process.send_signal(signal.SIGCONT)
    until(lambda: "store" not in client.post("/rank", json=body).json())


def test_what_was_acknowledged_survives_a_kill(exported, tmp_path):
    store = str(tmp_path / "store.db")
    with serving(exported, "--store", store, "--event-log", tmp_path / "events") as (process, client):
        post(client, "events", click(7, 2))
        process.kill()
    with server(exported, store, event_log=tmp_path / "events") as client:
        assert client.app.state.service.stored.store.read("u1", {"click": 5}, 1000 * time.time()).histories["click"]
    assert pl.read_parquet(tmp_path / "events/click/*/*")["item"].to_list() == ["7"]
