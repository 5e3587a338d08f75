import gzip
import json
from pathlib import Path

import polars as pl
import pytest

import slaterank as sr

RANKLENS = Path(__file__).parents[3] / "shared/data/ranklens"


def lines(*documents):
    return "".join(json.dumps(document) + "\n" for document in documents)


def ubi_event(action, page, item, position):
    attributes = {"object": {"object_id": item}, "position": {"ordinal": position}}
    return {
        "action_name": action,
        "query_id": page,
        "page_id": "/search",
        "timestamp": "2026-01-01T00:00:00Z",
        "event_attributes": attributes,
    }


# Each holds the page p with a and b, where b was clicked, and the page q with c.
SAMPLES = {
    "svmlight letor.txt": "0 qid:p 1:0.5 2:3 # a\n1 qid:p 1:0.25 # b\n0 qid:q 2:1 # c\n",
    "nested structs.jsonl": lines(
        {"page_id": "p", "items": [{"id": "a", "click": 0}, {"id": "b", "click": 1}]},
        {"page_id": "q", "items": [{"id": "c", "click": 0}]},
    ),
    "nested parallel.jsonl": lines(
        {"page_id": "p", "item_ids": ["a", "b"], "clicks": [0, 1]}, {"page_id": "q", "item_ids": ["c"], "clicks": [0]}
    ),
    "nested cells.csv": "page_id,items,clicked\np,a|b,b\nq,c,\n",
    "nested mind.tsv": "page_id\timpressions\np\ta-0 b-1\nq\tc-0\n",
    "metarank events.jsonl": lines(
        {"event": "item", "item": "a", "timestamp": "1767225600000", "fields": [{"name": "price", "value": 5}]},
        {"event": "ranking", "id": "p", "timestamp": "1767225600000", "user": "u", "items": [{"id": "a"}, {"id": "b"}]},
        {"event": "ranking", "id": "q", "timestamp": "1767225600000", "user": "u", "items": [{"id": "c"}]},
        {"event": "interaction", "ranking": "p", "timestamp": "1767225601000", "type": "click", "item": "b"},
    ),
    "ubi events.jsonl": lines(
        {"query_id": "p", "user_query": "red shoes", "query_response_hit_ids": ["a", "b"]},
        ubi_event("impression", "q", "c", 1),
        ubi_event("click", "p", "b", 2),
    ),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_init_names_the_layout_and_convert_reads_it(cli, tmp_path, sample):
    layout, name = sample.split()
    (tmp_path / name).write_text(SAMPLES[sample])
    code, _, err = cli("init", tmp_path / name, "--out", tmp_path / "c.yaml")
    assert code == 2 and f"convert --format {layout}" in err
    assert cli("convert", tmp_path / name, "--format", layout, "--out", tmp_path / "out")[0] == 0
    log = pl.read_parquet(tmp_path / "out/log.parquet").sort("page_id", "item_id")
    label = next(name for name in ("grade", "click", "clicked") if name in log)
    assert log.select("page_id", "item_id", label).rows() == [("p", "a", 0), ("p", "b", 1), ("q", "c", 0)]
    assert (tmp_path / "out/items.parquet").exists() == (layout == "metarank")
    if layout == "svmlight":
        assert log.select("f1", "f2").rows() == [(0.5, 3), (0.25, 0), (0, 1)]


@pytest.mark.skipif(not RANKLENS.exists(), reason="RankLens is not beside the checkout")
@pytest.mark.slow
def test_ranklens_events_give_the_pages_and_clicks_of_its_tables(tmp_path):
    sr.convert(RANKLENS / "events.jsonl.gz", "metarank", tmp_path)
    columns = ["page_id", "position", "item_id", "click"]
    tables = pl.read_parquet([RANKLENS / f"{split}.parquet" for split in ("train", "valid", "test")], columns=columns)
    assert sorted(pl.read_parquet(tmp_path / "log.parquet", columns=columns).rows()) == sorted(tables.rows())


def converted(folder, layout, files):
    for name, text in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    sr.convert(folder / "in", layout, folder / "out")
    return pl.read_parquet(folder / "out/log.parquet")


@pytest.mark.parametrize("form", ["lines", "array", "gzip"])
def test_metarank_fields_are_as_they_stood(tmp_path, form):
    def about(event, second, name, value):
        fields = [{"name": name, "value": value}]
        return {"event": event, "item": "a", "user": "u", "timestamp": 1767225600 + second, "fields": fields}

    def ranking(second):
        return {"event": "ranking", "id": second, "timestamp": 1767225600 + second, "user": "u", "items": [{"id": "a"}]}

    events = [about("metadata", 0, "price", 20), about("item", 0, "brand", "birch"), ranking(1)]
    events += [about("item", 2, "price", 10), about("user", 2, "has_bought", True), ranking(3)]
    files = {
        "lines": {"e.jsonl": lines(*events)},
        "array": {"e.json": json.dumps(events, indent=1)},
        "gzip": {"e.jsonl.gzip": gzip.compress(lines(*events).encode())},
    }
    log = converted(tmp_path, "metarank", files[form])
    assert log.select("price", "has_bought").rows() == [(20, None), (10, True)] and "brand" not in log
    assert pl.read_parquet(tmp_path / "out/items.parquet").select("price", "brand").rows() == [(10, "birch")]


def test_a_metarank_field_that_is_first_set_after_a_page_is_empty_on_that_page(tmp_path):
    def ranking(second):
        return {"event": "ranking", "id": second, "timestamp": 1767225600 + second, "user": "u", "items": [{"id": "a"}]}

    awarded = {"event": "item", "item": "a", "timestamp": 1767225602, "fields": [{"name": "award", "value": 1}]}
    listed = awarded | {"timestamp": 1767225600, "fields": [{"name": "brand", "value": "birch"}]}
    log = converted(tmp_path, "metarank", {"e.jsonl": lines(listed, ranking(1), awarded, ranking(3))})
    assert log["award"].to_list() == [None, 1]


def test_svmlight_keeps_queries_positions_and_each_days_pages(tmp_path):
    text = "1 1:0.5 # d1 red kettle\n0 1:0.2 # d2 red kettle\n"
    day = {"rank.train": text, "rank.train.query": "2\n", "rank.train.position": "4\n3\n"}
    log = converted(tmp_path, "svmlight", {f"day{at}/{name}": own for at in (1, 2) for name, own in day.items()})
    assert log["page_id"].n_unique() == 2
    assert log.select("item_id", "query", "position").rows() == [("d1", "red kettle", 4), ("d2", "red kettle", 3)] * 2
    with pytest.raises(sr.SlaterankError, match="counts more rows"):
        converted(tmp_path, "svmlight", {"day1/rank.train.query": "3\n"})


def test_ubi_users_further_pages_and_surfaces(tmp_path, caplog):
    query = {"query_id": "p", "client_id": "search-api", "user_id": "u", "application": "app"}
    query |= {"query": '{"from": 10}', "query_response_hit_ids": ["a", "b"], "query_attributes": {"sort": "new"}}
    log = converted(tmp_path, "ubi", {"e.jsonl": lines(query, ubi_event("click", "p", "SKU-1", 1))})
    assert log.select("user_id", "position", "application").rows() == [("u", 11, "app"), ("u", 12, "app")]
    assert "object_id_field" in caplog.text and set(log["sort"]) == {"new"}
