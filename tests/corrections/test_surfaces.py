import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.evaluation.sums import interval
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny
from tests.corrections import shop

CURVES = {"grid": np.arange(1, 7) ** -0.15, "list": np.arange(1, 7) ** -0.9}
CONFIG = shop.config("columns.surface=surface", "train.epochs=1")


def days(numbers, pages, curves=CURVES, shuffled=1):
    return pl.concat(
        shop.day(number, pages, seed, curve=curve, shuffled=shuffled, surface=name)
        for number in numbers
        for seed, (name, curve) in enumerate(curves.items())
    )


def curve_of(model, surface):
    feature = model.internal.encoder.features.declared["surface"].vocabulary.table.to_pydict()
    return model.internal.corrections.position_bias.by_surface[feature["row"][feature["id"].index(surface)]]


@pytest.fixture(scope="module")
def model():
    return sr.train(CONFIG, days([0], 3_000))


def test_each_surface_gets_its_own_curve(model):
    for name, curve in CURVES.items():
        assert curve_of(model, name) == pytest.approx(curve, rel=0.15)
    log = days([1], 1_000).join(model.predict(days([1], 1_000)), ["page", "item"])
    rates = log.group_by("surface", pl.col("position") > 3).agg(pl.mean("click", "p_click"))
    assert rates["p_click"].to_list() == pytest.approx(rates["click"].to_list(), rel=0.15)


def test_files_and_requests_are_ranked_with_their_surfaces_curve_and_an_unknown_one_with_the_common(model, tmp_path):
    tiny.exported(model, int8=True).save(tmp_path)
    client = TestClient(create_app(Settings(tmp_path)))
    pages = pl.concat(shop.day(1, 1, surface=name).with_columns(page=pl.lit(name)) for name in (*CURVES, "new"))
    ranked = model.rank(pages, explain=True)
    last = dict(ranked.filter(rank=6).select("page", pl.col("why_@slot") / pl.col("value")).rows())
    assert last["list"] < last["new"] < last["grid"] < 0
    for (name,), page in pages.group_by("page"):
        body = {
            "context": {"surface": name},
            "items": page.select("item", "brand", "price", "match", "upstream_rank").to_dicts(),
        }
        served = [entry["p_click"] for entry in client.post("/rank", json=body).json()["items"]]
        assert served == pytest.approx(ranked.filter(page=name)["p_click"].to_list(), rel=0.05)


def test_the_lift_of_each_surface_goes_by_its_own_curve(model, cli, tmp_path):
    log = days([1], 3_000, shuffled=0.5)
    evaluation = evaluate_log(model.internal, log)
    live = log.filter(~pl.col("shuffled"))
    rows = live.join(model.rank(live), ["page", "item"])
    totals = np.zeros(2)
    for name, curve in CURVES.items():
        assert evaluation.examination.curves()[name][1][0] == pytest.approx(curve, rel=0.25)
        own = rows.filter(surface=name)
        totals += [
            (curve[own[slot] - 1] * (own["relevance"] * own["price"]).to_numpy()).sum() for slot in ("position", "rank")
        ]
    _, low, high = interval(evaluation.model["gmv", "lift", "all"])
    assert 0 < low < totals[1] / totals[0] - 1 < high
    model.save(tmp_path / "model")
    days([1], 200).write_parquet(tmp_path / "log.parquet")
    assert cli("evaluate", tmp_path / "model", tmp_path / "log.parquet", "--report", tmp_path / "report.html")[0] == 0


@pytest.mark.slow
def test_a_new_layout_is_followed_within_45_days(model):
    swapped = {"grid": CURVES["list"], "list": CURVES["grid"]}
    for first in range(1, 46, 5):
        model = sr.train(CONFIG, days(range(first, first + 5), 200, swapped), start=model)
    for name, curve in swapped.items():
        assert curve_of(model, name) == pytest.approx(curve, rel=0.15)


def test_init_finds_the_surface():
    config = sr.init(days([0], 50).drop("relevance"))
    assert config.columns.surface == "surface" and config.features["surface"].kind == "category"
