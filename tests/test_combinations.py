"""Features that are tested alone elsewhere, drawn together."""

import random

import polars as pl
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny

FEATURES = {"country": "category", "age": "number", "brand": "category", "tags": "tags", "before": "history"}
FEATURES |= {"vec": "vector", "query": "text", "title": "text", "quality": "number", "item": "category"}
RULES = [
    {"column": "brand", "at_most": 1, "within": 2},
    {"column": "tags", "exclude": ["u0"]},
    {"column": "brand", "values": ["b1"], "slots": [2]},
    {"column": "tags", "values": ["t1"], "at_least": 1, "top": 2},
]
ITEMS = tiny.catalogue().with_columns(title=pl.format("{} shoes of size {}", "brand", "item"))


def log(pages, seed, has_catalogue):
    frame = tiny.log(pages, seed, first_day=5 * seed).with_columns(
        query=pl.format("b{} shoes", pl.col("age") % 4), grade=pl.col("click") + 2 * pl.col("order"), rank="position"
    )
    return frame if has_catalogue else frame.join(ITEMS, "item", maintain_order="left")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_prepare_train_continue_export_and_serve_agree(cli, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    has_catalogue = seed % 2 == 0
    monkeypatch.setattr("slaterank.model.export.SMALLEST_INT8", 256)
    names = rng.sample(list(FEATURES), 8)
    groups = {f"g{at}": {name: FEATURES[name] for name in names[at::3]} for at in range(3)} | {"up": {"rank": "number"}}
    network = {
        "width": 16,
        "layers": rng.randint(1, 2),
        "residual": seed < 3,
        "gates": rng.sample(["x", "q", "k", "out"], 2),
    }
    network["mixer"] = ["linear", "attention", "group_attention", "rankmixer"][seed]
    labels = (
        {"labels": ["grade"], "gains": {"grade": {1: 1, 3: 7}}} if seed in (0, 3) else {"labels": ["click", "order"]}
    )
    roles = {role: role for role in ("page", "item", "position", "price", "time")} | {"upstream_rank": "rank"}
    sections = {"columns": roles, "groups": groups, "model": network, "train": {"epochs": 1}, **labels}
    config = sr.Config.load(
        tiny.project(tmp_path, log(80, 0, has_catalogue), rank={"rules": rng.sample(RULES, 2)}, **sections)
    )
    ITEMS.write_parquet(tmp_path / "items.parquet")
    config.data.items = config.data.items if has_catalogue else None

    sr.prepare(config, tmp_path / "prepared")
    model = sr.train(config, log(40, 1, has_catalogue), start=sr.train(config, prepared=tmp_path / "prepared"))
    candidates = log(6, 2, has_catalogue)
    candidates.write_parquet(tmp_path / "in.parquet")
    exact = tiny.exported(model)
    assert_frame_equal(exact.rank(candidates, 4), model.rank(candidates, 4), abs_tol=1e-4)
    for exported in (exact, tiny.exported(exact, int8=True)):
        exported.save(folder := tmp_path / "exported")
        assert_allclose(tiny.scores(exported.predict(candidates)), tiny.scores(model.predict(candidates)), atol=0.03)
        assert cli("rank", folder, tmp_path / "in.parquet", "--out", tmp_path / "out.parquet", "--page-size", 4)[0] == 0
        assert_frame_equal(ranked := pl.read_parquet(tmp_path / "out.parquet"), exported.rank(candidates, 4))
        client = TestClient(create_app(Settings(folder)))
        bodies = ({"items": page.drop("time").to_dicts(), "page_size": 4} for page in candidates.partition_by("page"))
        answers = pl.DataFrame([item for body in bodies for item in client.post("/rank", json=body).json()["items"]])
        assert_frame_equal(answers.select(ranked.columns[1:]), ranked.drop("page"), abs_tol=1e-4, check_dtypes=False)
