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
def test_ranklens_events_give_the_pages_and_clicks_of_its_tables(tmp_path):
    sr.convert(RANKLENS / "events.jsonl.gz", "metarank", tmp_path)
    columns = ["page_id", "position", "item_id", "click"]
    tables = pl.read_parquet([RANKLENS / f"{split}.parquet" for split in ("train", "valid", "test")], columns=columns)
    assert sorted(pl.read_parquet(tmp_path / "log.parquet", columns=columns).rows()) == sorted(tables.rows())
