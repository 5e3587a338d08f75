"""A deployment with its server."""

import json
import sqlite3
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import slaterank as sr
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny
from tests.deployment.shop import edit, joined, log_of, name, orders_of, outcomes
from tests.serving.test_routes import until

pytestmark = pytest.mark.slow


def server(deployment):
    return TestClient(create_app(Settings(str(deployment))))


def visit(client, log, **context):
    """The shoppers act as they did on that log's pages."""
    for page in log.partition_by("page"):
        body = tiny.request(page, page_id=page["page"][0])
        body["context"] |= {"user": page["user"][0], "time": str(page["time"][0]), **context}
        assert client.post("/rank", json=body).is_success
    clicks = log.filter(click=1).select("page", "item", "user", "time", label=pl.lit("click"))
    for events in (clicks, orders_of(log).with_columns(label=pl.lit("order"))):
        assert client.post("/events", json={"events": events.cast({"time": str}).to_dicts()}).is_success


def arms(client, field="user"):
    body = {"items": [{"item": 1}]}
    return [client.post("/rank", json=body | {"context": {field: at}}).json()["arm"] for at in range(1, 150)]


def test_three_commands_without_a_flag_make_the_loop(cli, first_model, tmp_path, set_clock, monkeypatch):
    monkeypatch.setattr("slaterank.model.export_check._KEPT_VALUE", 0.9)  # so tiny a model has poor first estimates
    set_clock(5)
    code, out, _ = cli("deploy", first_model, shop := tmp_path / "shop")
    assert code == 0 and "half of the visitors" in out and "The store has the history 'before' of" in out
    log = log_of(5)
    with server(shop) as client:
        described = client.get("/model").json()
        assert ("int8" in described["backend"], described["shortlist"] > 0, described["explore"]) == (True, True, 0.05)
        client.post("/rank", json={"page_id": "seeded", "context": {"user": "u7"}, "items": [{"item": 1}]})
        set_clock(5.99)
        visit(client, log.with_columns(pl.col("time").dt.truncate("1d") + timedelta(hours=1)))
        for journal in client.app.state.service.logs.journals.values():
            journal.flush()
        set_clock(7.1)
        assert cli("daily", shop)[0] == 0
        new = sr.status(shop)["live"]["version"]
        until(lambda: client.get("/health").json()["model"] == new != described["model"])
        assert cli("rollback", shop)[0] == 0
        until(lambda: client.get("/health").json()["model"] == described["model"])
    day = joined(shop, 5)
    assert (day["click"].sum(), day["order"].sum()) == (log["click"].sum(), log["order"].sum())
    last_page = tiny.log(300).filter(user="u7").filter(pl.col("time") == pl.col("time").max())
    history = [*last_page["before"][0], *last_page.filter(click=1)["item"]][-6:]
    assert day.filter(page="seeded")["before"][0].to_list() == list(map(str, history))

    requests = pl.read_parquet(shop / "requests/*/*.parquet")
    assert 30 <= requests["page"].n_unique() <= 32
    assert cli("rank", shop / "models" / new, shop / "requests", "--explain", "--out", tmp_path / "why.csv")[0] == 0
    assert len(pl.read_csv(tmp_path / "why.csv").select("why_base")) == len(requests)


def test_arms_follow_the_policy_and_raising_a_share_keeps_treated_visitors_treated(deployment):
    policy = deployment / "policy.yaml"
    edit(deployment / "config.yaml", "columns: {", "columns: {visitor: cookie, ")
    first = sr.status(deployment)["versions"][0]["version"]
    with server(deployment) as client:

        def arms_under(**shares):
            models = {"old": "upstream", "first": first}
            policy.write_text(
                json.dumps({"arms": {arm: {"model": models[arm], "share": own} for arm, own in shares.items()}})
            )
            until(
                lambda: all(
                    client.get("/model").json()["arms"].get(arm, {}).get("share") == own for arm, own in shares.items()
                )
            )
            return np.array(arms(client, "cookie"))

        before, ramped, raised = (
            arms_under(old=0.5, first=0.2),
            arms_under(old=0.2, first=0.2),
            arms_under(old=0.2, first=0.4),
        )
        assert client.get("/model").json()["arms"]["first"]["model"] == first
    assert (ramped[before == "main"] == "main").all() and ((ramped == "first") == (before == "first")).all()
    assert (raised[ramped == "first"] == "first").all() and ((raised == "old") == (ramped == "old")).all()
    assert [(own == "main").mean() for own in (before, ramped, raised)] == pytest.approx([0.3, 0.6, 0.4], abs=0.12)


def test_a_model_that_took_the_position_for_the_upstream_rank_learns_from_the_logged_rank(tmp_path, set_clock):
    groups = tiny.config().model_dump(exclude_defaults=True)["groups"] | {"upstream": {"position": "number"}}
    roles = {role: role for role in ("page", "item", "position", "price")} | {"upstream_rank": "position"}
    model = sr.train(tiny.project(tmp_path, columns=roles, groups=groups))
    sr.deploy(model, shop := tmp_path / "shop")
    renamed = sr.load(f"{shop}/models/{sr.status(shop)['live']['version']}/trained")
    np.testing.assert_array_equal(tiny.scores(renamed.predict(tiny.log())), tiny.scores(model.predict(tiny.log())))
    with server(shop) as client:
        set_clock(1)
        for of_user in log_of(0).partition_by("user"):
            visit(client, of_user, user_id=of_user["user"][0])
    set_clock(3.1)
    night = sr.daily(shop, accept=name(1))
    assert night["outcome"] == "promoted", night["gate"]
    assert sr.load(shop).config.columns.upstream_rank == "upstream_rank"


def decoded_text(folder):
    """Of every file, as its own library reads it."""
    for file in (file for file in folder.rglob("*") if file.is_file()):
        yield file, file.read_bytes().decode("latin-1")
        if file.suffix == ".parquet":
            yield file, str(pl.read_parquet(file).to_dicts())


def test_a_forgotten_user_is_in_no_file_and_no_model_and_unused_fields_never_were(deployment, set_clock):
    edit(deployment / "config.yaml", "country: category", "country: category\n    user: category")
    is_hers = pl.col("page").str.ends_with("0")
    log = log_of(7).with_columns(
        user=pl.when(is_hers).then(pl.lit("anna-k")).otherwise("user"),
        country=pl.when(is_hers).then(pl.lit("Atlantis")).otherwise("country"),
    )
    set_clock(7.999)
    with server(deployment) as client:
        assert client.post("/users", json={"users": [{"user": "anna-k", "nickname": "annie99"}]}).is_success
        visit(client, log.with_columns(pl.col("time").dt.truncate("1d")), email="someone@example.org")
    set_clock(9.1)
    assert sr.daily(deployment)["outcome"] == "promoted"
    assert any("anna-k" in text and "models" in file.parts for file, text in decoded_text(deployment))
    with server(deployment) as client:
        assert client.delete("/users/anna-k").is_success
        for journal in client.app.state.service.logs.journals.values():
            journal.flush()
        assert sr.daily(deployment)["erased_rows"] > 0
        for _ in range(2):
            words = ("anna-k", "Atlantis", "annie99", "example.org")
            assert [(file, word) for file, text in decoded_text(deployment) for word in words if word in text] == []
            (deployment / "logs" / name(7) / "log.parquet").unlink()
            sr.daily(deployment)
    assert joined(deployment, 7)["page"].n_unique() == log.filter(~is_hers)["page"].n_unique()
    with sqlite3.connect(deployment / "store.db") as store:
        assert store.execute("SELECT count(*) FROM users").fetchone()[0] > 100


VALUES = st.sampled_from(
    [
        None,
        7,
        7.5,
        -3,
        1e20,
        True,
        "",
        "abc",
        "12,5",
        "2026-01-08T10:00:00Z",
        1767866400,
        [1, 2],
        '["1", "2"]',
        "[1",
        {"a": 1},
        "paid",
        "refund",
        "void",
    ]
)
NAMES = ["item", "sku", "user", "userId", "page", "session_id", "time", "timestamp", "amount", "Amount", "order_id"]
NAMES += ["event_id", "quantity", "status", "price", "size", "posted", "posted_as", "Item", "total", "*", "line_id"]
EVENTS = st.builds(
    lambda label, fields: {"label": label, "user": "u1-1", "item": 3} | fields,
    st.sampled_from(["click", "order"]),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4),
)


def test_what_the_server_acknowledges_daily_can_read(deployment, set_clock):
    statuses = []
    set_clock(7.9)
    with server(deployment) as client:
        visit(client, log_of(7).with_columns(pl.col("time").dt.truncate("1d")))

        @settings(max_examples=250, suppress_health_check=list(HealthCheck))
        @given(st.lists(EVENTS, min_size=1, max_size=3))
        def post(events):
            statuses.append(client.post("/events", json={"events": events}).status_code)
            if len(statuses) % 25 == 0:
                client.app.state.service.logs.journals["events"].flush()

        post()
    assert set(statuses) == {200, 422} and statuses.count(200) > 50 and not list(deployment.rglob("*.bad"))
    set_clock(9.1)
    assert outcomes(sr.daily(deployment)) == {name(7): "learned"}
    assert len(list((deployment / "events/order" / name(7)).glob("??????-*"))) == 1


def test_a_forgotten_user_is_erased_from_a_journal_that_could_not_be_made_a_table(deployment, set_clock, monkeypatch):
    set_clock(7.5)
    with monkeypatch.context() as broken:
        for of_log in ("_page_parts", "_event_parts"):
            broken.setattr(f"slaterank.serving.logs.Logs.{of_log}", None)
        with server(deployment) as client:
            for user in ("anna-k", "ben-l"):
                assert client.post("/rank", json={"context": {"user": user}, "items": [{"item": 1}]}).is_success
                assert client.post("/events", json={"events": [{"label": "click", "user": user, "item": 1}]}).is_success
            assert client.delete("/users/anna-k").is_success
    sr.daily(deployment)
    segments = [file.read_text() for file in deployment.rglob("*.bad")]
    assert sum("ben-l" in text for text in segments) == 3 and not any("anna-k" in text for text in segments)
