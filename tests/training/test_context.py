"""What training makes of a log in the live ranker's order."""

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.corrections.position_bias import plan_position_bias
from slaterank.features.statistics import Statistics
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("preset", "least_gain"), [("hidden", 1.0), ("complements", 1.15)])
def test_the_pages_earn_more_than_the_live_order(tmp_path, preset, least_gain):
    simulate(tmp_path, 8_000, 8, preset)
    model = sr.train(sr.Config.load(tmp_path / "config.yaml", ["model.width=16", "model.layers=1", "train.epochs=2"]))
    candidates = pl.read_parquet(tmp_path / "candidates.parquet")
    truth = Truth(tmp_path, candidates)
    live = truth.expected(candidates.filter(pl.col("upstream_rank") <= truth.page_size), "upstream_rank")["gmv"]
    assert truth.expected(model.rank(candidates, truth.page_size))["gmv"].mean() > least_gain * live.mean()
    assert bool(model.internal.corrections.pair_effects.tables) == (preset == "complements")


def test_with_the_role_and_only_then_a_request_without_ranks_takes_its_items_order(tmp_path):
    log = tiny.log(400).with_columns(rank=(-pl.col("quality")).rank("ordinal").over("page"))
    items = [{"item": name} for name in "cab"]
    for role, expected in (("rank", list("cab")), ("null", list("abc"))):
        config = tiny.config(
            f"columns.upstream_rank={role}", "groups={up: {rank: number}}", "model.layers=0", "columns.price=null"
        )
        sr.train(config, log).save(tmp_path / "model")
        answer = TestClient(create_app(Settings(tmp_path / "model"))).post("/rank", json={"items": items}).json()
        assert [entry["item"] for entry in answer["items"]] == expected


def test_a_position_cannot_be_the_upstream_rank_of_a_shuffled_log():
    with pytest.raises(sr.SlaterankError, match="cannot be both"):
        tiny.config("columns.upstream_rank=position", "columns.shuffled=mixed")


def test_page_two_keeps_its_true_slots_and_an_unclear_log_is_warned_of(caplog):
    first = tiny.log(300, size=(4, 5))
    second = tiny.log(300, seed=1, size=(4, 5)).with_columns(pl.col("position") + 4)
    second = second.with_columns(pl.col("click", "order") * (np.random.default_rng(0).random(len(second)) < 0.3))
    model = sr.train(tiny.config("train.epochs=4"), pl.concat([first, second]), items=tiny.catalogue())
    assert model.predict(second)["p_click"].mean() < 0.8 * model.predict(first)["p_click"].mean()
    assert "not clear" not in caplog.text
    sr.train(tiny.config("train.epochs=1"), second, items=tiny.catalogue())
    assert "not clear about their true slots" in caplog.text


def assumed_examination(exponent, *overrides):
    """For a log in its upstream order, whose clicks fall as slot ** -exponent."""
    config = tiny.config("columns.upstream_rank=rank", "groups={up: {rank: number}}", *overrides)
    rates = [[0.3 * slot**-exponent, 0.01] for slot in range(1, 21)]
    return plan_position_bias(config, Statistics(slot_rates=rates, in_upstream_order=True)).examination


def test_without_shuffling_only_a_steep_fall_is_taken_as_bias_and_at_most_half_of_it():
    slots = np.arange(1, 21)
    assert assumed_examination(0.4) == pytest.approx([1])
    assert assumed_examination(0.7) == pytest.approx(slots**-0.2)
    assert assumed_examination(1.6) == pytest.approx(slots**-0.8)


@pytest.mark.parametrize("override", ["rank.value={order: 1}", "model.residual=false", "groups={a: {age: number}}"])
def test_no_bias_is_assumed_where_it_would_not_pay_or_not_be_safe(override):
    assert assumed_examination(1.6, override) == pytest.approx([1])
