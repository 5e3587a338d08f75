"""The catalogue, the live version, damaged files, forgetting and tidying."""

import json
import shutil
import time
from unittest.mock import patch

import numpy as np
import obstore
import polars as pl
import pytest

import slaterank as sr
from slaterank import clock
from slaterank.deployment import gate, tidy
from slaterank.deployment.layout import Deployment
from slaterank.io.atomic import update_file, write_bytes
from slaterank.io.storage import locate
from slaterank.model.storing import with_config
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from slaterank.workers import Workers
from tests.deployment import days
from tests.deployment.days import usual_day
from tests.deployment.shop import catalogue_of, edit, joined, log_of, name, outcomes, write_day


def page(service, arm="main", **context):
    request = {"arm": arm, "context": context, "items": [{"item": at, "price": 9} for at in range(8)]}
    return json.loads(service.reply(json.dumps(request).encode()).body)


def items_of(answer):
    return {entry["item"] for entry in answer["items"]}


def follow(service):
    for _ in range(2):  # a change is taken up once it has stood still
        service._keeper.follow_models()
        service._keeper.follow_policy()


def test_a_recall_outlasts_a_rollback_and_reaches_every_arm_with_no_new_version(trained_shop):
    folder = trained_shop.folder
    first = sr.status(folder)["live"]["version"]
    second = trained_shop.nights(usual_day)["live"]
    policy = {"rules": [{"column": "recalled", "exclude": [True]}], "arms": {"first": {"model": first, "share": 0.1}}}
    (folder / "policy.yaml").write_text(json.dumps(policy))
    service = Service(Settings(str(folder)))
    assert (page(service, "first")["model"], 7 in items_of(page(service))) == (first, True)

    days.ITEMS.with_columns(recalled=pl.col("item") == 7).write_parquet(folder.with_name("items.parquet"))
    night = sr.daily(folder)
    assert (night["new_catalogue"], night["live"]) == (True, second)
    for _ in range(2):
        follow(service)
        assert [7 in items_of(page(service, arm)) for arm in ("main", "first")] == [False, False]
        assert 7 not in sr.rank(folder, usual_day(9, 50))["item"]
        sr.rollback(folder, to=first)


@pytest.mark.parametrize("brand", [pl.lit(None, str), "new " + pl.col("brand")])
def test_a_catalogue_that_is_far_off_is_set_aside_until_it_is_accepted(usual_shop, brand):
    days.ITEMS.with_columns(brand=brand).write_parquet(usual_shop.folder.with_name("items.parquet"))
    night = sr.daily(usual_shop.folder)
    assert (
        night["exit_code"] == 5
        and "'brand'" in night["refused"][0]
        and catalogue_of(usual_shop.folder, "brand")["1"] == "b1"
    )
    assert "catalogue is set aside" in sr.status(usual_shop.folder)["problems"][0]
    assert sr.daily(usual_shop.folder, accept="catalogue")["new_catalogue"]
    assert catalogue_of(usual_shop.folder, "brand")["1"] != "b1"


def test_servers_start_and_keep_a_recall_whatever_else_is_mistyped(trained_shop):
    folder = trained_shop.folder
    running = Service(Settings(str(folder)))
    edit(folder / "config.yaml", "epochs:", "epoch:")
    (folder / "policy.yaml").write_text("{rules: [{column: item, exclude: [7]}], arms: {b: {model: abc, share: 0.1}}}")
    follow(running)
    for service in (running, Service(Settings(str(folder)))):
        assert 7 not in items_of(page(service)) and list(service.arms.shares) == ["main", "old"]
        assert len(service.refusals) == 2
    (folder / "policy.yaml").write_text("rules: [")
    assert 7 not in items_of(page(Service(Settings(str(folder)))))
    with pytest.raises(sr.SlaterankError, match="takes no --arm"):
        Settings(str(folder), explore=0.1)


def test_an_arm_has_its_own_value_and_rules_and_a_challenger_leaves_the_live_version(trained_shop, cli):
    folder = trained_shop.folder
    live = sr.status(folder)["live"]["version"]
    other = sr.train(days.config("train.seed=1"), usual_day(0), items=days.ITEMS.with_columns(brand=pl.lit("b0")))
    added = sr.deploy(other, folder, challenger=True)
    assert added["live"] == live != added["version"] and catalogue_of(folder, "brand")["1"] == "b1"
    assert f"{added['version']} was added as a challenger" in [each["text"] for each in sr.status(folder)["timeline"]]
    arms = {"b": {"model": added["version"], "share": 0.1}}
    arms["c"] = {"share": 0.1, "value": {"click": 1}, "rules": [{"column": "item", "exclude": [7]}]}
    (file := folder.with_name("policy.yaml")).write_text(json.dumps({"arms": arms}))
    assert cli("apply", file, folder)[0] == 0
    service = Service(Settings(str(folder)))
    assert [page(service, arm)["model"] for arm in ("main", "b", "c")] == [live, added["version"], live]
    assert all(entry["value"] == entry["p_click"] and entry["item"] != 7 for entry in page(service, "c")["items"])
    newer = trained_shop.nights(usual_day)["live"]
    follow(service)
    assert [page(service, arm)["model"] for arm in ("main", "b", "c")] == [newer, added["version"], newer]


def test_apply_refuses_a_fault_and_a_dry_run_counts_the_pages_that_change(usual_shop, cli):
    folder = usual_shop.folder
    (requests := folder / "requests" / name(5)).mkdir(parents=True)
    (log := usual_day(5, 40)).write_parquet(requests / "sample.parquet")
    before = [(folder / file).read_text() for file in ("policy.yaml", "config.yaml")]
    file = folder.with_name("edit.yaml")
    for text in (before[0].replace("upstream", "upstrem"), before[1].replace("epochs:", "epoch:")):
        file.write_text(text)
        code, _, err = cli("apply", file, folder)
        assert code == 2 and str(file) in err

    file.write_text(before[0].replace("rules: []", "rules: [{column: item, exclude: [7]}]"))
    assert sr.apply(file, folder, dry_run=True)["changed_pages"] == {"main": log.filter(item=7)["page"].n_unique()}
    file.write_text(before[1].replace("{gmv: 1.0}", "{click: 1.0}"))
    assert sr.apply(file, folder, dry_run=True)["changed_pages"]["main"] > 30
    file.write_text(before[1].replace("width: 8", "width: 16"))
    assert "trained anew" in cli("apply", file, folder, "--dry-run")[1]
    assert [(folder / file).read_text() for file in ("policy.yaml", "config.yaml")] == before
    assert sr.apply(file, folder)["applied"] and "width: 16" in (folder / "config.yaml").read_text()


@pytest.mark.slow
def test_a_rollback_restores_the_versions_config_and_saves_the_edit(deployment):
    edit(deployment / "config.yaml", "gmv: 1.0", "gmv: 1.0, click: 2.0")
    assert sr.daily(deployment)["outcome"] == "promoted"
    saved = sr.rollback(deployment)["saved_config"]
    assert ["click: 2.0" in file.read_text() for file in (deployment / "config.yaml", deployment / saved)] == [
        False,
        True,
    ]
    assert sr.daily(deployment)["outcome"] == "up to date"


@pytest.mark.slow
def test_a_new_network_waits_for_held_out_pages(deployment):
    for day in (5, 6):
        shutil.rmtree(deployment / "served" / name(day))
        shutil.rmtree(deployment / "logs" / name(day))
    before = sr.status(deployment)["live"]["version"]
    edit(deployment / "config.yaml", "width: 16", "width: 8")
    assert sr.daily(deployment)["live"] == before
    write_day(deployment, 7)
    assert sr.daily(deployment)["gate"]


def test_damaged_and_strange_files_stop_nothing_else(usual_shop, caplog):
    folder = usual_shop.folder
    (folder / "served/2026-02-30").mkdir(parents=True)
    (folder / "forgotten" / name(5)).mkdir(parents=True)
    (folder / "forgotten" / name(5) / "cut.parquet").write_bytes(b"PAR1 cut")
    days.write(folder, 5, usual_day(5))
    file = folder / "served" / name(5) / "pages.parquet"
    file.write_bytes(file.read_bytes()[:2_000] + bytes(1_000) + file.read_bytes()[3_000:])
    usual_shop.next_day = 6
    night = usual_shop.nights(usual_day)
    assert list(outcomes(night).values()) == ["set aside", "waiting"] and str(file) in night["days"][0]["reason"]
    assert "2026-02-30" in caplog.text and "cut.parquet" in caplog.text


def test_deleting_the_catalogues_unlearns_nothing_and_the_item_column_keeps_its_name(deployment):
    before = sr.status(deployment)["live"]
    shutil.rmtree(deployment / "catalogues")
    edit(deployment / "config.yaml", "item: item,", "item: sku,")
    assert "columns.item must stay" in sr.daily(deployment)["refused"][0] and sr.status(deployment)["live"] == before


def test_forgetting_erases_that_user_and_their_visitor_id_and_nobody_else(usual_shop):
    edit(usual_shop.folder / "config.yaml", "columns: {", "columns: {visitor: cookie, ")
    number = pl.col("page").str.split("-").list.last().cast(int)
    user = pl.when(number != 3).then(number + 1)
    log = usual_day(5, 50).with_columns(
        user=user, client_id=2, cookie=pl.when(number == 3).then(101).otherwise(number + 100)
    )
    service = Service(Settings(str(usual_shop.folder)))
    service.forget("2")
    service.stop()
    usual_shop.nights(lambda _: log)
    assert set(log["page"]) - set(joined(usual_shop.folder, 5)["page"]) == {"5-1", "5-3"}


def test_tidy_merges_parts_prunes_versions_and_removes_stale_heartbeats(deployment, set_clock, monkeypatch):
    set_clock(7.5)
    for _ in range(2):
        page(service := Service(Settings(str(deployment))))
        service.add_events(b'{"events": [{"label": "click", "user": "u", "item": 1}]}')
        service.beat()
        for journal in service.logs.journals.values():
            journal.flush()
    clicks = deployment / "events/click" / name(7)
    assert len(list(clicks.iterdir())) == 2 and len(list(deployment.glob("servers/*"))) == 1
    (stray := deployment / "models" / ("a" * 12)).mkdir()
    (old_catalogue := deployment / "catalogues/old.parquet").touch()
    monkeypatch.setattr(tidy, "ROLLBACKS", 0)
    monkeypatch.setattr("slaterank.deployment.state.OPEN_DAYS", 1)
    set_clock(9.1)
    sr.daily(deployment)
    assert len(list(clicks.iterdir())) == 1 and not list(deployment.glob("servers/*"))
    assert not stray.exists() and not old_catalogue.exists() and len(list((deployment / "models").iterdir())) == 2


def test_nothing_is_deleted_without_the_lease(deployment):
    (stray := deployment / "models" / ("a" * 12)).mkdir()
    tidy.remove_unneeded(Deployment(deployment), lambda: False)
    assert stray.exists()


def test_the_gate_stops_pages_unlike_the_live_ones_and_rates_that_are_off(deployment, tmp_path):
    opened = Deployment(deployment)
    live = opened.open_version(opened.state().live, trained=True)
    log_of(9, 400).with_columns(paid=pl.col("order") * pl.col("price")).write_parquet(tmp_path / "held-out.parquet")

    def failures(change):
        new = with_config(live, live.config)
        new.training = type(live.training)({key: change(key, weight) for key, weight in live.training.weights.items()})
        findings = gate.judge(opened, new, live, tmp_path / "held-out.parquet", Workers())
        return {finding.sentence.split(":")[0] for finding in findings if finding.outcome == "fails"}

    last_bias = [key for key in live.training.weights if key.startswith("pointwise") and key.endswith("bias")][-1]
    last_weight = last_bias.replace("bias", "weight")
    assert failures(lambda _, weight: weight) == set()
    assert "calibration of order" in failures(
        lambda key, weight: weight - np.array([0, 2], "f4") if key == last_bias else weight
    )
    assert "pages" in failures(lambda key, weight: -5 * weight if key == last_weight else weight)


def test_an_event_from_a_fast_clock_is_in_the_next_pages_history(deployment, set_clock):
    service = Service(Settings(str(deployment)))
    event = {"label": "click", "user": "new", "item": 3, "time": clock.now() + 90}
    service.add_events(json.dumps({"events": [event]}).encode())
    assert service.reply(b'{"context": {"user": "new"}, "items": [{"item": 1}]}').page.context["before"] == ["3"]


def test_a_write_that_landed_though_it_was_refused_is_not_made_twice(bucket, monkeypatch):
    """As when the client has tried again after a 500, and the service then answers 412."""
    write_bytes(file := locate(f"{bucket}/counter"), b"0")
    put = obstore.put

    def lands_and_fails(*arguments, **options):
        monkeypatch.setattr(obstore, "put", put)
        put(*arguments, **options)
        raise obstore.exceptions.PreconditionError("412")

    monkeypatch.setattr(obstore, "put", lands_and_fails)
    update_file(file, lambda data: b"%d" % (int(data) + 1))
    assert file.read_bytes() == b"1"


def test_a_service_that_refuses_every_conditional_write_is_refused_by_deploy(bucket, saved_shop, monkeypatch):
    def refusing(*arguments, put=obstore.put, **options):
        if isinstance(options.get("mode"), dict):
            raise obstore.exceptions.PreconditionError("412")
        return put(*arguments, **options)

    monkeypatch.setattr(obstore, "put", refusing)
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(sr.SlaterankError, match="conditional write"):
        sr.deploy(saved_shop / "model", f"{bucket}/shop")


def test_an_idle_worker_seldom_asks_object_storage(bucket, requests, saved_shop):
    assert "set data.items" in " ".join(sr.deploy(saved_shop / "model", f"{bucket}/shop")["notes"])
    service = Service(Settings(f"{bucket}/shop"))
    follow(service)
    requests.clear()
    with patch("time.monotonic") as monotonic:
        for tick in range(40):
            monotonic.return_value = time.perf_counter() + 1e7 + tick / 4
            follow(service)
    assert len(requests) <= 17  # in ten seconds
