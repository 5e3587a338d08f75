"""Make the RankLens tables from the published event file. Needs `pip install sentence-transformers`.

RankLens is by the Metarank project (github.com/metarank/ranklens), under CC BY-SA 4.0, which covers these tables too.
The event file is src/test/resources/ranklens/events/events.jsonl.gz in github.com/metarank/metarank.
"""

import argparse
import gzip
import hashlib
import json
from collections import defaultdict
from pathlib import Path

import polars as pl

_NUMBERS = ("popularity", "vote_avg", "vote_cnt", "budget", "runtime")
_TEXTS = ("genres", "tags", "actors", "director", "writer")


def pages(events: list[dict]) -> dict[str, pl.DataFrame]:
    """Split by user. A page's history is its user's clicks on earlier pages."""
    clicks = defaultdict(list)
    history = defaultdict(list)
    rows = defaultdict(list)
    for event in events:
        if event["event"] == "interaction":
            clicks[event["ranking"]].append(event["item"])
    for page in sorted((event for event in events if event["event"] == "ranking"), key=lambda e: int(e["timestamp"])):
        user = page["user"]
        clicked = clicks[page["id"]]
        split = {0: "test", 1: "test", 2: "valid"}.get(int(hashlib.sha256(user.encode()).hexdigest(), 16) % 10, "train")
        for position, item in enumerate(page["items"], 1):
            rows[split].append((page["id"], user, position, item["id"], history[user], int(item["id"] in clicked)))
        history[user] = history[user] + [item["id"] for item in page["items"] if item["id"] in clicked]
    text = pl.String
    schema = {
        "page_id": text,
        "user_id": text,
        "position": pl.Int16,
        "item_id": text,
        "clicked_before": pl.List(text),
        "click": pl.Int8,
    }
    return {split: pl.DataFrame(found, schema, orient="row") for split, found in rows.items()}


def catalogue(events: list[dict]) -> pl.DataFrame:
    from sentence_transformers import SentenceTransformer

    films = {
        e["item"]: {field["name"]: field["value"] for field in e["fields"]} for e in events if e["event"] == "item"
    }
    frame = pl.DataFrame([{"item_id": item, **fields} for item, fields in films.items()], infer_schema_length=None)
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    encoder.max_seq_length = 128
    vectors = encoder.encode(
        [f"{film['title']}. {film['description']}" for film in films.values()], normalize_embeddings=True
    )
    released = pl.from_epoch(pl.col("release_date").cast(pl.Int64)).dt.date()
    return frame.select("item_id", "title", *_NUMBERS, released, *_TEXTS, text_vec=pl.Series(vectors.round(4)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    with gzip.open(arguments.events, "rt", encoding="utf-8") as file:
        published = [json.loads(line) for line in file]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, made in {**pages(published), "items": catalogue(published)}.items():
        made.write_parquet(arguments.out / f"{name}.parquet")
