"""A shop's own policy, further pages, and the caller's own experiments."""

import gzip
import json
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import slaterank as sr
from slaterank import limits
from slaterank.features.columns import RuleColumn
from slaterank.logs.roles import rule_values
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings, parse_arms
from tests import tiny
from tests.decoding.rules.test_rules import CONTEXT, check, draw_items, draw_rules
from tests.serving.test_routes import BODY, until

UPSTREAM = parse_arms(["old=upstream:0.5"])


def write_policy(folder, **policy):
    (folder / "new.yaml").write_text(yaml.safe_dump(policy))
    return (folder / "new.yaml").replace(folder / "policy.yaml")


def ids(answer):
    assert answer.is_success, answer.text
    return [entry["item"] for entry in answer.json()["items"]]


@pytest.mark.parametrize("seed", range(9))
def test_every_backend_and_arm_keeps_a_drawn_policy_while_it_explores(folder, exported, int8, tmp_path, seed):
    rng = np.random.default_rng(seed)
    model = (folder, exported, int8)[seed % 3]
    rules = {country: draw_rules(rng) for country in ("TH", "VN")}
    written = [rule | {"when": {"country": [country]}} for country, own in rules.items() for rule in own]
    written = [rule | {"exclude": {"below": 1}} if "exclude" in rule else rule for rule in written]
    policy = write_policy(tmp_path, rules=[*written, {"column": "colour", "values": ["red"], "boost": 3}])
    search = ({}, {"beam": 3}, {"shortlist": 2})[seed // 3]
    client = TestClient(create_app(Settings(model, arms=UPSTREAM, explore=1, policy=policy, **search)))
    rows = []
    unexplored = []
    for page in range(25):
        context = CONTEXT | {"country": rng.choice(["TH", "VN", "NA"]).item()}
        items = draw_items(rng)
        body = {"context": context, "items": items, "page_size": 5}
        for arm in ("main", "old"):
            placed = client.post("/rank", json=body | {"arm": arm}).json()["items"]
            check(items, rules.get(context["country"], []), 5, [{"breaks_rule": False} | own for own in placed])
        unexplored += ids(client.post("/rank", json=body | {"arm": "main", "explore": False}))
        rows += [{"page": page, **context, **item} for item in items]
    from_a_file = sr.rank(model, pl.DataFrame(rows, infer_schema_length=None), 5, policy=policy, **search)
    assert from_a_file["item"].to_list() == unexplored


def test_a_recall_outlives_a_swap_and_a_broken_policy(served, folder, tmp_path):
    first, second = (item["item"] for item in BODY["items"][:2])
    policy = write_policy(tmp_path, rules=[{"column": "item", "exclude": [first, *range(100, 10_100)]}])
    body = BODY | {"page_size": 12}
    with TestClient(create_app(Settings(served, arms=UPSTREAM, policy=policy))) as client:
        before = client.get("/model").json()
        write_policy(tmp_path, rules=[{"column": "item", "exclude": [first, second]}], values=[{"value": {"cart": 1}}])
        until(lambda: client.get("/model").json()["policy"] != before["policy"])
        assert "'cart' is not available" in client.get("/model").text
        policy.write_text("rules: [")
        sr.load(folder).save(served)
        until(lambda: 'slaterank_policy_reloads_total{result="failed"} 1' in client.get("/metrics").text)
        until(lambda: client.get("/health").json()["model"] == sr.load(served).internal.version)
        for arm in ("main", "old"):
            assert len(placed := ids(client.post("/rank", json=body | {"arm": arm}))) == 10
            assert not {first, second} & set(placed)


def test_values_and_boosts_follow_the_context(exported, tmp_path):
    rules = [{"column": "price", "values": {"above": 5, "below": 20}, "boost": 2}]
    policy = write_policy(tmp_path, rules=rules, values=[{"when": {"surface": ["cart"]}, "value": {"click": -1}}])
    client = TestClient(create_app(Settings(exported, policy=policy)))

    def entry(price, **more):
        return client.post("/rank", json={"items": [{"item": 1, "price": price}], **more}).json()["items"][0]

    for price, factor in ((10, 2), (20, 1)):
        assert (own := entry(price))["value"] == pytest.approx(factor * price * own["p_order"])
        assert (own := entry(price, context={"surface": "cart"}))["value"] == pytest.approx(-own["p_click"] / factor)
    assert (own := entry(20, context={"surface": "cart"}, value={"order": 1}))["value"] == pytest.approx(own["p_order"])
    refusal = client.post("/rank", json=BODY | {"rules": [{"column": "price", "exclude": ["<0.5"]}]})
    assert refusal.status_code == 422 and "below" in refusal.text


CANDIDATES = [{"item": at, "price": 5.0 + at % 17, "quality": np.sin(at), "colour": at % 4} for at in range(70)]


@pytest.mark.parametrize("backend", ["exported", "int8"])
def test_two_pages_are_the_one_long_page(request, backend):
    client = TestClient(create_app(Settings(request.getfixturevalue(backend))))
    body = {"context": CONTEXT, "items": CANDIDATES}
    first = ids(client.post("/rank", json=body | {"page_size": 24}))
    second = client.post("/rank", json=body | {"page_size": 24, "shown": first})
    assert first + ids(second) == ids(client.post("/rank", json=body | {"page_size": 48}))
    assert [entry["rank"] for entry in second.json()["items"]] == list(range(25, 49))


def test_three_pages_keep_the_rules_and_join_to_each_impression_once(exported, tmp_path):
    rule = {"column": "colour", "at_most": 1, "within": 3}
    shown = []
    with TestClient(create_app(Settings(exported, explore=1, log=tmp_path / "served"))) as client:
        for _ in range(3):
            left = [item for item in CANDIDATES if item not in shown]
            body = {
                "page_id": "p",
                "context": CONTEXT | {"policy": "mine", "odd\0name": 1},
                "items": left,
                "shown": shown,
            }
            shown = shown + [
                CANDIDATES[at] for at in ids(client.post("/rank", json=body | {"page_size": 5, "rules": [rule]}))
            ]
    assert all(len({item["colour"] for item in shown[at : at + 3]}) == 3 for at in range(13))
    sr.join(tmp_path / "served", {"click": pl.DataFrame({"page": ["p"], "item": [shown[7]["item"]]})}, tmp_path / "log")
    log = pl.read_parquet(tmp_path / "log/log.parquet").sort("position")
    assert log["item"].cast(int).to_list() == [item["item"] for item in shown] and log["click"].cast(
        bool
    ).arg_true().to_list() == [7]
    assert log["shuffle_set"].to_list() == [1] * 5 + [6] * 5 + [11] * 5 and set(log["shuffle_chance"]) == {1}
    assert "mine" not in log["policy"] and log["p_click"].is_between(0, 1).all()


def test_served_logs_of_both_formats_join_and_init_offers_no_monitoring_column(exported, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats/v2/served", served := tmp_path / "served")
    earlier = len(pl.read_parquet(served / "*/*.parquet"))
    log = tiny.log(40, seed=3)
    with TestClient(create_app(Settings(exported, log=served, explore=0.3))) as client:
        for page in log.partition_by("page"):
            client.post("/rank", json=tiny.request(page, page_id=page["page"][0]))
    counts = sr.join(served, {"click": log.filter(click=1).select("page", "item")}, tmp_path / "log")
    assert counts["written_rows"] == earlier + len(log)
    features = sr.init(tmp_path / "log").features
    assert "quality" in features and not {"p_click", "p_order", "served_value", "candidates", "shuffle_set"} & {
        *features
    }


def test_a_shuffle_leaves_an_ad_in_its_slot_in_the_upstream_arm(exported):
    client = TestClient(create_app(Settings(exported, arms=UPSTREAM, explore=1)))
    items = [{"item": at, "ad": at == 0} for at in range(5)]
    body = {"items": items, "arm": "old", "rules": [{"column": "ad", "values": [True], "slots": [1]}]}
    pages = {tuple(ids(client.post("/rank", json=body))) for _ in range(20)}
    assert len(pages) > 5 and {page[0] for page in pages} == {0}
    assert client.post("/rank", json=body | {"arm": "other"}).json()["ignored"] == ["arm"]


def test_metrics_show_the_model_its_predictions_and_numbers_out_of_range(exported):
    client = TestClient(create_app(Settings(exported)))
    version = client.post("/rank", json={"items": [{"item": 1, "price": 3_950}, {"item": 2, "price": 10}]}).json()[
        "model"
    ]
    text = client.get("/metrics").text
    assert version in text and "slaterank_model_age_seconds" in text and "slaterank_prediction" in text
    assert re.search(r'outside\w*\{feature="price"\} 1\.0', text)


def test_a_gzip_body_is_read_within_the_same_limit(exported):
    client = TestClient(create_app(Settings(exported)))

    def post(body):
        return client.post("/rank", content=gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})

    assert ids(post(json.dumps(BODY).encode())) == ids(client.post("/rank", json=BODY))
    assert post(b" " * (limits.BODY_BYTES + 1)).status_code == 413


def test_one_item_with_very_many_tags_costs_little(exported):
    client = TestClient(create_app(Settings(exported)))
    items = [{"item": at, "labels": [f"t{at % 9}"]} for at in range(1_000)]
    items[0]["labels"] = [f"t{at}" for at in range(20_000)]
    tracemalloc.start()
    answer = client.post(
        "/rank", json={"items": items, "page_size": 9, "rules": [{"column": "labels", "at_most": 1, "within": 3}]}
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(ids(answer)) == 9 and peak < 30 << 20


def test_a_range_reads_numbers_as_the_features_do(exported):
    prices = ["$250.50", "1,250.50", "250,50", 9, 9, 9]
    ratings = [5, 5, 5, 4.0, float(np.float32(4.1)), 4.1]
    items = [{"item": at, "price": prices[at], "rating": ratings[at]} for at in range(6)]
    rules = [{"column": "price", "exclude": {"above": 200}}, {"column": "rating", "exclude": {"below": 4.1}}]
    client = TestClient(create_app(Settings(exported)))
    for item in items:  # one by one, since a request has one decimal mark
        placed = ids(client.post("/rank", json={"items": [item], "rules": rules}))
        assert bool(placed) == (item["item"] > 3)


def test_a_condition_on_an_absent_column_is_named_and_a_shown_that_is_no_list_is_refused(exported):
    rules = [{"column": "item", "exclude": [1], "when": {"contry": ["DE"]}}]
    body = {"items": [{"item": 1}], "rules": rules}
    client = TestClient(create_app(Settings(exported)))
    assert client.post("/rank", json=body).json()["missing_rule_columns"] == ["contry"]
    assert client.post("/rank", json=body | {"shown": True}).status_code == 422


def test_the_first_rule_wins_whatever_other_pages_a_file_has(exported, tmp_path):
    first = {"column": "item", "values": [0], "slots": [1], "when": {"country": ["DE"]}}
    policy = write_policy(tmp_path, rules=[first, {"column": "item", "values": [1], "slots": [1]}])
    pages = tiny.log(2).group_by("page", maintain_order=True).head(3)
    pages = pages.with_columns(item=pl.Series([0, 1, 2] * 2), country=pl.Series(["FR"] * 3 + ["DE"] * 3))
    assert sr.rank(exported, pages, policy=policy).filter(rank=1).sort("page")["item"].to_list() == [1, 0]


@given(st.integers() | st.floats() | st.floats(width=32))
def test_a_number_in_a_request_is_spelled_as_a_rules_own_value_is(number):
    parser = RuleColumn(tiny.config(), "stock")
    assert parser.parse(number) == rule_values(number, is_single=False)
