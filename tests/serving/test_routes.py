import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from fastapi.testclient import TestClient
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank import limits
from slaterank.model.answer import PageRequest
from slaterank.serving import app
from slaterank.serving.settings import Settings
from tests import tiny

PAGE = tiny.log(1, seed=1, size=(12, 13))
BODY = tiny.request(PAGE, page_size=5)


@pytest.fixture(scope="module")
def client(exported):
    with TestClient(app.create_app(Settings(exported))) as client:
        yield client


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("search", [{}, {"beam": 3}, {"shortlist": 3}])
def test_file_python_and_http_give_the_same_page(cli, exported, tmp_path, search):
    PAGE.write_parquet(tmp_path / "in.parquet")
    cli(
        "rank",
        exported,
        tmp_path / "in.parquet",
        "--out",
        tmp_path / "out.parquet",
        "--page-size",
        5,
        *(f"--{k}={v}" for k, v in search.items()),
    )
    answer = (
        TestClient(app.create_app(Settings(exported, **search)))
        .post("/rank", json=tiny.request(PAGE.reverse(), page_size=5))
        .json()
    )
    expected = sr.load(exported).rank(PAGE, 5, **search)
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), expected)
    assert_frame_equal(pl.DataFrame(answer["items"]), expected.drop("page").with_columns(shuffled=False))


def test_ids_alone_repeats_pins_and_unknown_fields(client):
    items = [{"item": 3}, {"item": "3"}, {"item": "007", "colour": 1}, {"item": 9007199254740993}]
    answer = client.post(
        "/rank", json={"items": items, "pins": {"007": 1, "9007199254740993": 2}, "context": {"mood": 1}, "trace": 1}
    ).json()
    assert [item["item"] for item in answer["items"]] == ["007", 9007199254740993, 3]
    assert answer["ignored"] == ["colour", "mood", "trace"]
    assert client.post("/rank", json={"items": []}).json()["items"] == []


def test_pinning_a_pages_own_first_items_changes_nothing(client):
    whole = client.post("/rank", json=BODY).json()["items"]
    again = client.post("/rank", json={**BODY, "pins": {item["item"]: item["rank"] for item in whole[:2]}}).json()[
        "items"
    ]
    assert_frame_equal(pl.DataFrame(again).drop("breaks_rule", "rule"), pl.DataFrame(whole))


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ([], "body"),
        ({}, "items"),
        ({"items": [3]}, "items[0]"),
        ({"items": [{"item": 1}, {}]}, "items[1].item"),
        ({"items": [{"item": [1]}]}, "items[0].item"),
        ({"items": [{"item": 1, "price": "abc"}]}, "items[0].price"),
        ({"items": [{"item": 1, "vec": [1.0]}]}, "items[0].vec"),
        ({"items": [{"item": 1}], "context": {"before": [{}]}}, "context.before"),
        ({"items": [{"item": 1}], "pins": {"2": 1}}, "pins"),
        ({"items": [{"item": 1}], "pins": {"2": 1}}, "pins"),
        ({"items": [{"item": 1}, {"item": 2}], "pins": {"1": 1, "2": 1}}, "pins"),
        ({"items": [], "value": {"ordr": 1}}, "value"),
        ({"items": [], "rules": [{"column": "brand", "at_most": 1}]}, "rules[0]"),
        ({"items": [], "rules": [{"column": "brand", "exclude": [1]}] * 17}, "rules"),
        ({"items": [{"item": 1}, {"item": 2}], "pins": {"1": 1, "2": 2}, "page_size": 1}, "pins"),
        ({"items": [{"item": 1}] * (limits.REQUEST_ITEMS + 1)}, "items"),
        *(({"items": [], "page_size": size}, "page_size") for size in (0, 1.5, "3", True, 10**9)),
    ],
)
def test_bad_input_names_its_field(client, body, field):
    answer = client.post("/rank", json=body)
    assert (answer.status_code, answer.json()["detail"].partition(": ")[0]) == (422, field)


def test_bodies_that_are_too_large_too_deep_or_not_json(client):
    large = b" " * (limits.BODY_BYTES + 1)
    bodies = (large, iter([large]), b"[" * 100_000, b'{"items": \xff')
    assert [client.post("/rank", content=body).status_code for body in bodies] == [413, 413, 422, 422]


def test_the_server_describes_its_model_and_counts_gaps(exported):
    client = TestClient(app.create_app(Settings(exported)))
    client.post("/rank", json={"items": [{"item": "new"}, {"item": 1, "age": 3}]})
    client.post("/rank", json={})
    metrics = client.get("/metrics").text
    for line in (
        'unknown_total{feature="item"} 1',
        'missing_total{feature="age"} 1',
        "candidates_total 2",
        'requests_total{status="422"} 1',
        "request_seconds_count 1",
    ):
        assert f"slaterank_{line}" in metrics
    assert client.get("/model").json()["features"]["brand"] == {
        "kind": "category",
        "group": "item",
        "in_catalogue": True,
    }
    assert '"vec":{"type":["array","null"],"items":{"type":"number"},"minItems":3' in client.get("/openapi.json").text
    assert "openapi.json" in client.get("/docs").text


def test_the_key_guards_all_that_tells_of_the_model_and_a_browser_can_give_it(exported, monkeypatch):
    monkeypatch.setenv("SLATERANK_API_KEY", "open sesame")
    client = TestClient(app.create_app(Settings(exported)))
    statuses = [
        client.get(path).status_code for path in ("/health", "/ready", "/docs", "/model", "/metrics", "/openapi.json")
    ]
    assert statuses == [200, 200, 401, 401, 401, 401]
    assert client.get("/openapi.json").headers["WWW-Authenticate"].startswith("Basic")
    assert [client.get("/openapi.json", auth=("", key)).status_code for key in ("wrong", "open sesame")] == [401, 200]
    given = (b"", b"Bearer wrong", b"Bearer \xe9", b"Bearer open sesame")
    assert [client.post("/rank", json=BODY, headers={"Authorization": key}).status_code for key in given] == [
        401,
        401,
        401,
        200,
    ]


def test_a_full_queue_refuses_at_once_and_loses_nothing(client, monkeypatch):
    go = threading.Event()
    rank = PageRequest.answer
    monkeypatch.setattr(limits, "QUEUE", 3)
    monkeypatch.setattr(PageRequest, "answer", lambda *arguments: go.wait(60) and rank(*arguments))
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(client.post, "/rank", json=BODY) for _ in range(8)]
        until(lambda: sum(answer.done() for answer in answers) == 5)
        go.set()
    assert sorted(answer.result().status_code for answer in answers) == [200] * 3 + [503] * 5


def test_a_new_model_is_taken_up_under_load_and_a_broken_one_is_not(exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "model")
    other = sr.train(tiny.config("groups={only: {quality: number}}", "train.epochs=1"), tiny.log(40))
    expected = {sr.load(path).internal.version: sr.load(path).rank(PAGE, 5)["value"].to_list()}
    stop = threading.Event()

    def ask(_):
        return [client.post("/rank", json=BODY).json() for _ in iter(stop.is_set, True)]

    with TestClient(app.create_app(Settings(path))) as client, ThreadPoolExecutor(3) as pool:
        try:
            answers = pool.map(ask, range(3))
            other.save(path)
            expected[version := sr.load(path).internal.version] = other.rank(PAGE, 5)["value"].to_list()
            until(lambda: client.get("/health").json()["model"] == version)
            (path / "weights.safetensors").write_bytes(b"broken")
            until(lambda: 'result="failed"} 1' in client.get("/metrics").text)
            assert client.post("/rank", json=BODY).json()["model"] == version
        finally:
            stop.set()
    answers = [answer for some in answers for answer in some]
    assert {answer["model"] for answer in answers} == expected.keys()
    for answer in answers:
        assert [item["value"] for item in answer["items"]] == pytest.approx(expected[answer["model"]])
