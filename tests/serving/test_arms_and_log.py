from collections import Counter

import polars as pl
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose

import slaterank as sr
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings, parse_arms
from tests import tiny
from tests.serving.test_routes import BODY, PAGE


def of_user(user, **more):
    return {**BODY, "context": BODY["context"] | {"user": user}, **more}


@pytest.mark.slow
def test_a_user_stays_in_one_arm_across_restarts_and_the_salt_draws_anew(exported, folder):
    def arms(salt):
        settings = Settings(exported, arms=parse_arms([f"new={folder}:0.2", "old=upstream:0.3"]), salt=salt)
        client = TestClient(create_app(settings))
        found = [client.post("/rank", json=of_user(user, page_size=1)).json()["arm"] for user in range(300)]
        assert f'slaterank_arm_requests_total{{arm="old"}} {found.count("old")}' in client.get("/metrics").text
        return found

    first = arms("")
    assert arms("") == first != arms("other")
    assert Counter(first) == pytest.approx({"main": 150, "new": 60, "old": 90}, abs=25)


def test_the_upstream_arm_keeps_the_requests_order_with_no_rules_and_null_scores(exported):
    client = TestClient(create_app(Settings(exported, arms=parse_arms(["old=upstream:1"]))))
    answer = client.post("/rank", json={**BODY, "rules": [{"column": "brand", "exclude": ["b0", "b1"]}]}).json()
    assert [item["item"] for item in answer["items"]] == PAGE["item"][:5].to_list()
    assert {item["value"] for item in answer["items"]} == {None} and answer["page_id"]


def test_the_upstream_arm_keeps_pins_while_it_explores(exported):
    client = TestClient(create_app(Settings(exported, arms=parse_arms(["old=upstream:1"]), explore=1)))
    body = {"items": [{"item": at} for at in range(9)], "pins": {"7": 1, "8": 2, "6": 4}, "page_size": 5}
    pages = {tuple(item["item"] for item in client.post("/rank", json=body).json()["items"]) for _ in range(40)}
    assert pages == {(7, 8, 0, 6, 1), (7, 8, 1, 6, 0)}


def test_a_requests_time_and_rank_are_logged_whatever_the_other_requests_send(exported, tmp_path):
    with TestClient(create_app(Settings(exported, log=tmp_path))) as client:
        for time, rank in ((20260102, 7), (1767312000000, None), ("2026-01-02", None), ("soon", None)):
            client.post("/rank", json={"items": [{"item": 1, "upstream_rank": rank}], "context": {"time": time}})
    log = pl.read_parquet(tmp_path / "*/*")
    assert sorted(log["upstream_rank"]) == [1, 1, 1, 7] and (log["time"].dt.ordinal_day() == 2).sum() >= 3


@pytest.mark.slow
def test_shuffles_are_uniform_and_probabilities_are_those_of_the_page_as_served(exported):
    client = TestClient(create_app(Settings(exported, explore=0.5, explore_top=3)))
    orders = Counter()
    for _ in range(300):
        items = client.post("/rank", json={**BODY, "page_size": 12}).json()["items"]
        if items[0]["shuffled"]:
            assert [item["shuffled"] for item in items] == [True] * 3 + [False] * 9
            orders[tuple(item["item"] for item in items[:3])] += 1
            served = pl.DataFrame(items)
    assert len(orders) == 6 and min(orders.values()) >= 6 and 105 < orders.total() < 195
    shown = served.select("item", position="rank").join(PAGE.drop("position"), "item", maintain_order="left")
    assert_allclose(tiny.scores(served), tiny.scores(sr.load(exported).predict(shown)), atol=1e-5)


def test_the_log_holds_what_was_served_and_the_model_scores_it_alike(exported, tmp_path):
    with TestClient(create_app(Settings(exported, log=tmp_path))) as client:
        answers = [client.post("/rank", json=of_user("u1", page_size=12, page_id=f"p{at}")).json() for at in range(3)]
        assert client.post("/rank", json={"items": [{}]}).status_code == 422
    log = pl.read_parquet(tmp_path / "*/*.parquet")
    served = pl.concat(pl.DataFrame(own["items"]) for own in answers)
    assert set(log.select("user", "arm", "model").rows()) == {("u1", "main", answers[0]["model"])}
    assert log["page"].unique(maintain_order=True).to_list() == ["p0", "p1", "p2"]
    assert [PAGE["item"][int(rank) - 1] for rank in log["upstream_rank"]] == served["item"].to_list()
    assert_allclose(tiny.scores(sr.load(exported).predict(tmp_path)), tiny.scores(served), atol=1e-5)
