"""What each format version stored must open whole, for good."""

import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from fastapi.testclient import TestClient
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.config import resolve
from slaterank.preparation.prepare import prepare
from slaterank.preparation.sources import Sources
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.workers import Workers
from tests import tiny

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]"))
DOUBTED_PAGES = {"v4": ["p0-25", "p0-48", "p0-59"]}


def assert_stored_pages(model, folder):
    """Format 4 doubted some ordinary amounts. Those pages alone have other values now."""
    stored = pl.read_parquet(folder / "ranked.parquet")
    ranked = model.rank(folder / "log.parquet")[stored.columns]
    assert_frame_equal(ranked.drop("value"), stored.drop("value"), abs_tol=1e-5)
    was_doubted = pl.col("page").is_in(DOUBTED_PAGES.get(folder.name, []))
    assert_frame_equal(ranked.filter(~was_doubted), stored.filter(~was_doubted), abs_tol=1e-5)


@pytest.mark.parametrize("kind", ["trained", "exported"])
@pytest.mark.parametrize("folder", VERSIONS)
def test_a_stored_model_gives_its_scores(folder, kind):
    model = sr.load(folder / kind)
    log = folder / "log.parquet"
    assert_frame_equal(model.predict(log), pl.read_parquet(folder / "predicted.parquet"), abs_tol=1e-5)
    assert_stored_pages(model, folder)


@pytest.mark.parametrize("folder", VERSIONS)
def test_a_stored_config_checkpoint_and_model_can_be_continued(cli, tmp_path, folder):
    shutil.copy(folder / "unfinished.checkpoint", tmp_path)
    code, _, err = cli("train", folder / "config.yaml", "--out", tmp_path / "unfinished", "--resume")
    assert code == 0 and "Resuming from step" in err
    tiny.log(40, seed=1, first_day=5).with_columns(query=pl.lit("shoes")).write_parquet(new := tmp_path / "new.parquet")
    code, _, err = cli(
        "train",
        folder / "config.yaml",
        "--out",
        tmp_path / "next",
        "--from",
        folder / "trained",
        "--set",
        f"data.train={new}",
        f"--set=model.residual={folder.name != 'v1'}",
    )
    assert code == 0 and "All the earlier model's weights are kept" in err


def test_a_format_1_model_can_be_exported_again_and_keeps_its_form(cli, tmp_path):
    folder = VERSIONS[0]
    assert cli("export", folder / "trained", "--out", tmp_path / "float")[0] == 0
    model = sr.load(tmp_path / "float")
    predicted = pl.read_parquet(folder / "predicted.parquet")
    assert_stored_pages(model, folder)
    assert not model.config.model.residual
    later_pages = pl.read_parquet(folder / "log.parquet").with_columns(pl.col("position") + 8)
    assert_frame_equal(model.predict(later_pages), predicted, abs_tol=1e-5)
    assert cli("export", tmp_path / "float", "--out", tmp_path / "int8", "--int8")[0] == 0
    assert_frame_equal(sr.load(tmp_path / "int8").predict(folder / "log.parquet"), predicted, abs_tol=0.02)
    assert (
        "export the trained folder again" in cli("export", folder / "exported", "--out", tmp_path / "int8", "--int8")[2]
    )


@pytest.mark.parametrize("folder", VERSIONS[1:])
def test_a_stored_int8_model_prepared_folder_and_served_log_open_whole(tmp_path, folder):
    log = folder / "log.parquet"
    predicted = pl.read_parquet(folder / "predicted.parquet")
    assert_frame_equal(sr.load(folder / "int8").predict(log), predicted, abs_tol=0.02)

    config = sr.Config.load(folder / "config.yaml", ["data.train=absent", "data.items=absent"])
    without_crosses = ["model.derived=[matches, rates, relative, above]", "model.factors=0"]  # as it was prepared
    whole = resolve(sr.Config.load(folder / "config.yaml", without_crosses if folder.name <= "v4" else []))
    folding = sr.load(folder / "trained").internal.encoder.features.folding  # a folder keeps its way to split texts
    prepare(whole, Sources.of(whole), tmp_path / "anew", Workers(), folding=folding)
    from_the_log = sr.train(whole, prepared=tmp_path / "anew").predict(log)
    assert_frame_equal(sr.train(config, prepared=folder / "prepared").predict(log), from_the_log, abs_tol=0.02)

    events = {label: pl.read_parquet(log).filter(pl.col(label) > 0).select("page", "item") for label in config.labels}
    counts = sr.join(folder / "served", events, tmp_path, config=config)
    assert counts["written_rows"] == len(pl.read_parquet(folder / "served/*/*.parquet")) and counts["click_joined"]
    assert len(sr.evaluate(folder / "exported", tmp_path / "log.parquet"))


@pytest.mark.parametrize("folder", VERSIONS)
def test_a_stored_model_is_exported_again_and_served(tmp_path, folder):
    sr.export(folder / "trained", tmp_path / "again")
    page = pl.read_parquet(folder / "log.parquet").partition_by("page")[0]
    expected = pl.read_parquet(folder / "ranked.parquet").filter(page=page["page"][0])
    for model in (folder / "exported", tmp_path / "again"):
        client = TestClient(create_app(Settings(model)))
        items = client.post("/rank", json={"items": page.drop("time").to_dicts()}).json()["items"]
        assert [item["value"] for item in items] == pytest.approx(expected["value"].to_list(), abs=1e-3)


@pytest.mark.parametrize("folder", VERSIONS[2:])
def test_a_stored_policy_store_and_event_log_open_whole(tmp_path, folder, monkeypatch):
    clicks = pl.read_parquet(folder / "events/click/*/*")
    context = {"user": clicks["user"][0], "country": "TH"}
    monkeypatch.setattr("time.time", lambda: clicks["time"].max().timestamp() + 60)  # before its users expire
    store = shutil.copy(folder / "store.db", tmp_path)
    options = {"policy": folder / "policy.yaml", "store": str(store), "histories": {"before": "click"}}
    with TestClient(create_app(Settings(folder / "exported", log=tmp_path / "served", **options))) as client:
        client.post("/rank", json={"context": context, "items": [{"item": 1}, {"item": 2}]})
    (served,) = pl.read_parquet(tmp_path / "served/*/*").rows(named=True)
    assert (served["item"], served["price"]) == ("2", 9.5)
    assert set(served["before"]) == set(clicks.filter(user=context["user"])["item"])

    counts = sr.join(folder / "served", {"click": folder / "events/click"}, tmp_path, config=folder / "config.yaml")
    assert counts["click_joined"] > 0


@pytest.mark.parametrize("kind", ["trained", "exported", "int8"])
@pytest.mark.parametrize("folder", VERSIONS[1:])
def test_a_role_that_changes_the_inputs_is_refused_in_every_format(tmp_path, folder, kind):
    config = shutil.copytree(folder / kind, tmp_path / kind) / "config.yaml"
    config.write_text(re.sub(r"upstream_rank: (null|upstream_rank)", "upstream_rank: quality", config.read_text()))
    with pytest.raises(sr.SlaterankError, match=r"do not fit its config|has been changed in its columns"):
        sr.load(config.parent)


@pytest.mark.parametrize("kind", ["trained", "exported"])
@pytest.mark.parametrize("folder", VERSIONS)
def test_a_stored_model_holds_a_wrong_price_also_once_it_is_saved_again(tmp_path, folder, kind):
    sr.load(folder / kind).save(tmp_path / "again")
    assert_stored_pages(sr.load(tmp_path / "again"), folder)
    page = pl.read_parquet(folder / "log.parquet").partition_by("page")[0]
    wrong = page.with_columns(price=pl.when(pl.col("position") == 1).then(9_999).otherwise("price"))
    for model in (folder / kind, tmp_path / "again"):
        assert sr.predict(model, wrong)["p_order"][0] < 1e-6


@pytest.mark.parametrize("folder", VERSIONS[3:])
def test_a_stored_deployment_is_served_goes_on_and_rolls_back(tmp_path, folder, set_clock):
    shop = shutil.copytree(folder / "deployment", tmp_path / "shop")
    assert_frame_equal(
        sr.predict(shop, tiny.log(20)), pl.read_parquet(folder / "deployment-predicted.parquet"), abs_tol=1e-5
    )
    set_clock(8.1)
    live = sr.status(shop)["live"]["version"]
    assert TestClient(create_app(Settings(str(shop)))).get("/health").json()["model"] == live
    night = sr.daily(shop)
    assert [(own["day"], own["outcome"]) for own in night["days"]] == [("2026-01-07", "learned")]
    assert sr.rollback(shop)["live"] == live


@pytest.mark.parametrize("folder", VERSIONS[1:4])
def test_a_warm_start_adds_the_crosses_to_an_earlier_model_and_keeps_its_sizes(folder):
    old = sr.load(folder / "trained")
    assert "@crosses" not in old.internal.encoder.layout.groups and "crosses" in old.config.model.derived
    log = tiny.log(40, seed=1, first_day=5).with_columns(query=pl.lit("shoes"), upstream_rank="position", paid=1)
    new = sr.train(sr.Config.load(folder / "config.yaml", ["train.learning_rate=1e-9"]), log, start=old)
    assert "@crosses" in new.internal.encoder.layout.groups and new.internal.encoder.layout.page_factors
    assert (new.config.model.layers, new.config.model.ffn) == (2, 4 * old.config.model.width)
    for name, weight in old.internal.training.weights.items():
        if name.startswith(("decoder.", "pointwise.")):
            assert new.internal.training.weights[name] == pytest.approx(weight, abs=1e-6)
