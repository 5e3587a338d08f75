"""Items that compete: the measure, the lift and the charge."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.config import changed
from slaterank.corrections.competition import Competition
from slaterank.corrections.order_pairs import OrderPairs
from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.protocol import ChargeRule
from slaterank.corrections.shuffle_sums import Measured, draws_for_lift
from slaterank.model.storing import with_config
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from slaterank.simulation.truth import Truth
from tests import tiny


@pytest.mark.slow
def test_a_forced_choice_is_measured_and_no_order_gains_orders(tmp_path):
    sr.simulate(tmp_path, pages=4_000, days=2, preset="forced-choice")
    config = sr.Config.load(
        tmp_path / "config.yaml", ["model={width: 16, layers: 0}", "train.epochs=2", "rank.competition=0"]
    )
    first = sr.train(config, tmp_path / "train/day-000.parquet")
    model = sr.train(config, tmp_path / "train/day-001.parquet", start=first)
    (_, first_error), (estimate, error) = (own.internal.record.competition["order"] for own in (first, model))
    assert estimate == pytest.approx(1, abs=0.1) and error < first_error + 1e-3

    log = pl.read_parquet(tmp_path / "train/day-001.parquet")
    lifts = sr.evaluate(first, log).filter(metric="lift")
    truth = Truth(tmp_path, log)
    true = truth.expected(first.rank(log))["gmv"].sum() / truth.expected(log, "position")["gmv"].sum() - 1
    assert abs(lifts.filter(label="order")["value"].item()) < 0.005
    assert lifts.filter(label="gmv")["low"].item() < true < lifts.filter(label="gmv")["high"].item()


@pytest.mark.parametrize("search", [{}, {"beam": 2}, {"shortlist": 3}])
@pytest.mark.parametrize("backend", ["folder", "exported", "int8"])
def test_the_charge_is_the_same_everywhere_and_explanations_add_up(request, tmp_path, backend, search):
    plain = sr.load(request.getfixturevalue(backend))
    plain.save(tmp_path / "model")
    charged = tiny.with_rank(
        tmp_path / "model", competition=0.6, rules=[{"column": "brand", "at_most": 1, "within": 2}]
    )
    page = tiny.log(1, seed=1, size=(12, 13))
    ranked = sr.rank(charged, page, 6, explain=True, **search).join(page, "item", maintain_order="left")
    cuts = (ranked["price"] - ranked["value"] / ranked["p_order"]).to_numpy()
    assert cuts.max() > 5 and cuts == pytest.approx(np.minimum(cuts.max(), 0.9 * ranked["price"]), abs=1e-3)
    assert ranked.select(pl.sum_horizontal("^why_.*$")).to_series().to_list() == pytest.approx(
        ranked["value"].to_list(), abs=1e-4
    )
    assert "why_@competition" in ranked and "why_@competition" not in plain.rank(page, explain=True)
    answer = TestClient(create_app(Settings(charged, **search))).post("/rank", json=tiny.request(page, page_size=6))
    assert [entry["value"] for entry in answer.json()["items"]] == pytest.approx(ranked["value"].to_list(), abs=1e-4)


def test_pages_with_one_order_at_most_are_charged_by_default_and_independent_ones_are_not(model):
    log = tiny.log(400)
    one_order = log.with_columns(order=pl.col("order") * (pl.col("order").cum_sum().over("page") == 1))
    charged = sr.train(tiny.config(), one_order, items=tiny.catalogue())
    assert (model.internal.charge_rule.exclusivity, charged.internal.charge_rule.exclusivity) == (0, 1)
    pages = charged.rank(log, explain=True)
    assert (pages["why_@competition"] < 0).all()
    off = sr.Model(with_config(charged.internal, changed(charged.config, rank={"competition": 0.0})))
    assert "why_@competition" not in off.rank(log, explain=True)


def test_where_pages_hold_one_order_an_item_is_charged_the_pages_expected_gmv():
    """In a multinomial logit, the best page goes by P(order) × (price − the page's expected GMV)."""
    model = sr.train(tiny.config("model.layers=0", "model.position_bias=[1, 0.5]"), tiny.log(), items=tiny.catalogue())
    exclusive = replace(
        model.internal.corrections, competition=Competition(ChargeRule(exclusivity=1)), pair_effects=PairEffects()
    )
    page = tiny.log(1, seed=1, size=(12, 13)).with_columns(price=20 + pl.col("price") / 10, quality=-1.0)
    ranked = sr.Model(replace(model.internal, corrections=exclusive)).rank(page, 3).join(page, "item")
    cuts = ranked["price"] - ranked["value"] / ranked["p_order"]
    assert cuts.to_list() == pytest.approx([(ranked["p_order"] * ranked["price"]).sum()] * 3, rel=0.001)


@pytest.mark.parametrize(("pairs", "expected"), [(100, 0.1), (0, 0.8), (50, 0.45)])
def test_the_lift_shrinks_the_orders_competition_towards_the_clicks_as_far_as_pairs_are_common(pairs, expected):
    measured = {label: Measured(np.array([own]), 0.05, 0.9) for label, own in (("click", 0.1), ("order", 0.8))}
    independence = OrderPairs(np.array([[1_000, pairs], [500, 25]])).independence
    assert draws_for_lift(measured, independence)["order"] == pytest.approx([expected])
