"""docs/guides/rules.md shows real output."""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl
import yaml
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.corrections.prices import Prices
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/guides/rules.md").read_text()
EXAMPLE = re.compile(r"```yaml\n([^`]*)```\n```text\n([^`]*)```")


def output(client, example):
    items = pl.read_csv(re.search(r"```csv\n([^`]*)```", PAGE)[1].encode()).to_dicts()
    placed = client.post("/rank", json={"items": items, "page_size": 5, **yaml.safe_load(example)}).json()["items"]
    rows = [(own["rank"], own["item"], str(own["breaks_rule"]).lower(), own["rule"] or "") for own in placed]
    return "".join(
        "{:<6}{:<6}{:<13}{}".format(*row).rstrip() + "\n" for row in [("rank", "item", "breaks_rule", "rule"), *rows]
    )


def serving_a_tiny_model(folder):
    """Without its evidence on prices, since the examples' span more than it has seen sell."""
    ranker = sr.load(ROOT / "tests/formats/v2/exported").internal
    sr.Model(replace(ranker, corrections=replace(ranker.corrections, prices=Prices()))).save(folder)
    return TestClient(create_app(Settings(tiny.with_rank(folder, rules=[]))))


def test_each_example_gives_its_output(tmp_path):
    client = serving_a_tiny_model(tmp_path / "model")
    examples = EXAMPLE.findall(PAGE)
    assert len(examples) == 8 and [output(client, example) for example, _ in examples] == [
        shown for _, shown in examples
    ]
