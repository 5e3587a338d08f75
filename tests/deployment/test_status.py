import json

import pytest

import slaterank as sr
from slaterank import clock
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from tests import tiny
from tests.deployment.days import usual_day
from tests.deployment.shop import edit, log_of, name, write_day


def test_status_says_what_became_of_each_day_and_splits_gmv_by_arm(cli, deployment, set_clock):
    set_clock(7.9)
    code, out, _ = cli("status", deployment)
    assert code == 0 and out.startswith("Healthy.") and len(out.splitlines()) < 20 and "main against old" in out
    status = json.loads(cli("status", deployment, "--json")[1])
    assert status == sr.status(deployment) and [own["outcome"] for own in status["days"]] == ["learned"] * 2
    log = log_of(6).filter(arm="main")
    main = status["arms"][0]
    assert main["gmv_per_page"] == pytest.approx((log["order"] * log["price"]).sum() / log["page"].n_unique())
    assert main["gmv_per_page"] == pytest.approx(main["clicks_per_page"] * main["conversion"] * main["order_value"])


def test_status_notices_a_job_that_has_stopped_and_a_rule_that_matches_nothing(deployment, set_clock):
    edit(
        deployment / "policy.yaml",
        "rules: []",
        "rules: [{column: brand, exclude: [B1, bb2], when: {country: [th, XX]}}]",
    )
    write_day(deployment, 7)
    set_clock(20)
    problems = " ".join(sr.status(deployment)["problems"])
    assert "`daily` has not run" in problems and f"No page has been logged since {name(7)}" in problems
    assert "Nothing has 'bb2' in 'brand'" in problems and "Nothing has 'xx' in 'country'" in problems


def problems(shop):
    status = shop.status()
    assert status["exit_code"] == (6 if status["problems"] else 0)
    return " ".join(status["problems"])


def test_status_notices_that_no_event_comes(usual_shop, set_clock):
    usual_shop.nights(usual_day)
    assert problems(usual_shop) == ""
    set_clock(7.96)
    assert "No event has come for 47 hours" in problems(usual_shop)


def test_daily_goes_on_after_a_clock_jump_and_status_tells_of_one(usual_shop, set_clock):
    usual_shop.nights(usual_day)
    set_clock(400)
    sr.daily(usual_shop.folder)
    set_clock(7.1)
    assert "Check that clock" in problems(usual_shop)
    assert [day["day"] for day in usual_shop.nights(usual_day)["days"]] == [name(6)] and problems(usual_shop) == ""


def test_status_reads_the_servers_heartbeats(usual_shop, set_clock, redis_server):
    service = Service(Settings(str(usual_shop.folder), store=redis_server.url))

    def after_a_minute(brand):
        body = {"arm": "main", "items": [{"item": at, "price": 9, "brand": brand} for at in range(60)]}
        service.record(service.reply(json.dumps(body).encode()), 0.01)
        service.stored.follow(0.1)
        set_clock((clock.now() - tiny.START + 61) / 86_400)
        service.beat()
        return problems(usual_shop)

    assert after_a_minute("b1") == "" and usual_shop.status()["servers"][0]["pages"] == 1
    set_clock(5.1)
    service.beat()
    assert "100% of the last hour's values of 'brand' are unknown" in after_a_minute("Brand 1")
    redis_server.kill()
    assert "The store does not answer" in after_a_minute("b1")
    service.stop()
    assert problems(usual_shop) == ""
    edit(usual_shop.folder / "policy.yaml", "upstream", "upstrem")
    assert "has no version 'upstrem'" in problems(usual_shop)


def test_the_timeline_has_versions_and_edits_and_the_decision_comes_first(cli, deployment):
    edit(deployment / "policy.yaml", "share: 0.5", "share: 0.2")
    edit(deployment / "config.yaml", "gmv: 1.0", "gmv: 2.0")
    _, out, err = cli("daily", deployment)
    assert out.startswith("The new version") and len((out + err).splitlines()) <= 4
    sr.rollback(deployment)
    kinds = [change["kind"] for change in sr.status(deployment)["timeline"]]
    assert kinds[0] == "deploy" and {"policy", "config", "rollback", "nightly version"} <= set(kinds)
