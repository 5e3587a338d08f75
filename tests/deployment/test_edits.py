"""Edits of the config and of the policy that meet a deploy, a server, or a deployment with no record of either."""

from datetime import timedelta

import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.deployment.layout import Deployment
from slaterank.deployment.policies import read_record
from slaterank.errors import ConfigError
from slaterank.serving.app import create_app
from slaterank.serving.arms import ArmsKeeper
from slaterank.serving.settings import Settings
from tests.deployment import days
from tests.deployment.shop import edit

TWO_ARMS = ["old: {model: upstream, share: 0.3}", "other: {share: 0.2}"]


def arms_keeper(folder):
    return ArmsKeeper(Settings(folder), lambda _: None)


def after_polls(keeper):
    for _ in range(4):
        keeper.follow_policy()
    return keeper.arms


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """In its catalogue, the first item has another brand."""
    folder = tmp_path_factory.mktemp("other")
    items = days.ITEMS.with_columns(brand=pl.when(item=0).then(pl.lit("b5")).otherwise("brand"))
    items.write_parquet(folder / "items.parquet")
    sr.train(days.config(f"data.items={folder / 'items.parquet'}"), days.usual_day(0)).save(folder / "model")
    return folder / "model"


def test_a_deploy_does_not_accept_an_edit_that_daily_would_refuse(usual_shop, other_model, set_clock):
    for day in (5, 6):
        days.write(usual_shop.folder, day, days.usual_day(day))
    for file in usual_shop.folder.glob("events/order/*/*.parquet"):
        pl.read_parquet(file).with_columns(pl.col("time") + timedelta(minutes=10)).write_parquet(file)
    set_clock(8.04)
    sr.daily(usual_shop.folder)
    edit(usual_shop.folder / "config.yaml", "24h", "24s")
    with pytest.raises(ConfigError, match="would be set aside"):
        sr.deploy(other_model, usual_shop.folder)
    assert "24h" in Deployment(usual_shop.folder).state().config


def test_a_challenger_brings_its_catalogue_when_it_goes_live(usual_shop, other_model, tmp_path):
    edit(usual_shop.folder / "config.yaml", f"data: {{items: {tmp_path / 'items.parquet'}}}\n", "")
    deployment = Deployment(usual_shop.folder)
    first = deployment.state().catalogues.current
    sr.deploy(other_model, usual_shop.folder, challenger=True)
    assert deployment.state().catalogues.current == first
    sr.deploy(other_model, usual_shop.folder)
    assert deployment.state().catalogues.current != first


def test_a_feature_that_is_made_a_history_stops_neither_a_server_nor_a_recall(usual_shop):
    running = arms_keeper(usual_shop.folder)
    edit(usual_shop.folder / "config.yaml", "device: category", "device: history")
    edit(usual_shop.folder / "config.yaml", "click: {window: 30m}", "click: {window: 30m, history: device}")
    (usual_shop.folder / "policy.yaml").write_text("rules: [{column: brand, exclude: [b1]}]\n")
    for arms in (after_polls(running), arms_keeper(usual_shop.folder).arms):
        assert len(arms.main.policy.rules) == 1 and not arms.histories


def test_arms_in_another_order_are_another_policy_for_every_server(usual_shop, tmp_path):
    def apply(arms):
        (tmp_path / "policy.yaml").write_text(f"arms: {{{', '.join(arms)}}}")
        return sr.apply(tmp_path / "policy.yaml", usual_shop.folder)

    apply(TWO_ARMS)
    running = arms_keeper(usual_shop.folder)
    assert "order of the arms" in apply(TWO_ARMS[::-1])["changes"][0]
    assert list(after_polls(running).definitions) == ["other", "old"]
    assert list(read_record(Deployment(usual_shop.folder)).accepted.arms) == ["other", "old"]


def test_a_holdback_outlasts_a_mistake_in_another_arm_where_no_policy_is_on_record(usual_shop):
    (usual_shop.folder / "policies.json").unlink()
    (usual_shop.folder / "policy.yaml").write_text(f"arms: {{{TWO_ARMS[0]}, new: {{model: abc, share: 0.1}}}}")
    keeper = arms_keeper(usual_shop.folder)
    assert keeper.arms.shares == pytest.approx({"main": 0.7, "old": 0.3}) and keeper.refusals


def test_events_of_a_label_that_the_config_no_longer_has_are_still_taken(usual_shop):
    days.write(usual_shop.folder, 5, days.usual_day(5, 10).with_columns(cart="click"), labels=("cart",))
    with TestClient(create_app(Settings(usual_shop.folder)), client=("127.0.0.1", 1)) as client:
        codes = [
            client.post("/events", json={"events": [{"label": label, "user": "u1", "item": 1}]}).status_code
            for label in ("cart", "crat")
        ]
    assert codes == [200, 422]
