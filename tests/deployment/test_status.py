import json

import pytest

import slaterank as sr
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
