import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.config import resolve
from slaterank.preparation.prepare import prepare
from slaterank.preparation.sources import Sources
from slaterank.simulation import tables
from slaterank.simulation.scenarios import SCENARIOS
from slaterank.simulation.simulate import simulate
from slaterank.simulation.truth import Truth
from slaterank.simulation.world import World
from slaterank.workers import Workers

FROZEN = {"shop": (23.8342, 25.5452), "reference": (38.6651, 42.3263)}


@pytest.mark.parametrize("preset", FROZEN)
def test_the_shop_is_frozen_and_context_is_worth_five_to_ten_percent(tmp_path, preset):
    simulate(tmp_path, 3_000, 3, preset)
    truth = Truth(tmp_path, pl.read_parquet(tmp_path / "candidates.parquet"))
    shoppers = truth.shoppers
    sort, search = (
        shoppers.expected(page(truth.page_size))["gmv"].mean() for page in (shoppers.sorted_page, shoppers.greedy_page)
    )
    assert (sort, search) == pytest.approx(FROZEN[preset], rel=1e-4)
    assert 1.05 < search / sort < 1.10
    log = pl.read_parquet(tmp_path / "train")
    expected = Truth(tmp_path, log).expected(log, "position")
    assert log["click"].sum() == pytest.approx(expected["clicks"].sum(), rel=0.04)
    assert log["order"].sum() == pytest.approx(expected["orders"].sum(), rel=0.08)
    assert log["country"].n_unique() == 6


@pytest.mark.parametrize("preset", [name for name in SCENARIOS if name not in ("forced-choice", "top-of-1000")])
def test_a_scenarios_log_follows_its_truth_and_shuffles_its_share(tmp_path, preset):
    simulate(tmp_path, 4_000, 2, preset, shuffled=0.25)
    log = pl.read_parquet(tmp_path / "train")
    expected = Truth(tmp_path, log).expected(log, "position")
    assert log["click"].sum() == pytest.approx(expected["clicks"].sum(), rel=0.05)
    assert log["order"].sum() == pytest.approx(expected["orders"].sum(), abs=4 * expected["orders"].sum() ** 0.5)
    assert preset != "rare-orders" or log["order"].mean() < 0.01
    assert log["shuffled"].mean() == pytest.approx(0.25, abs=0.02)
    in_place = dict(log.group_by("shuffled").agg((pl.col("position") == pl.col("upstream_rank")).mean()).rows())
    assert in_place[False] == 1 and in_place[True] < 0.1


def test_the_reference_preset_has_1187_inputs_in_ten_groups(tmp_path):
    simulate(tmp_path, 60, 3, "reference")
    config = sr.Config.load(tmp_path / "config.yaml")
    widths = prepare(resolve(config), Sources.of(config), tmp_path / "prepared", Workers()).encoder.layout.groups
    assert (len(config.groups), sum(widths[group] for group in config.groups), config.model.width) == (10, 1_187, 256)


def test_simulate_spares_a_folder_that_is_not_its_own(tmp_path):
    (tmp_path / "train").mkdir()
    with pytest.raises(sr.SlaterankError, match="not empty"):
        simulate(tmp_path, 60, 3)


def test_untidy_shops_have_ragged_pages_a_few_long_ones_and_unequal_lists():
    rng = np.random.default_rng(0)
    lengths = tables.traffic(World("ragged", 0), rng, 0, 6_000, "p", logged=True)["page_id"].value_counts()["count"]
    assert set(lengths) == {*range(8, 25), 80} and (lengths == 80).sum() < 10
    lists = tables.traffic(World("unequal-lists", 0), rng, 0, 200, "r", logged=False)["page_id"].value_counts()["count"]
    assert lists.min() < 16 and lists.max() > 120
    assert SCENARIOS["ragged"].drawn(0) != SCENARIOS["ragged"].drawn(1)


def test_in_a_forced_choice_every_page_has_one_order_in_any_arrangement():
    world = World("forced-choice", 0)
    log = tables.traffic(world, np.random.default_rng(0), 0, 4_000, "p", logged=True, shuffled=1)
    truth = Truth(world, log)
    assert set(log.group_by("page_id").agg(pl.sum("order"))["order"]) == {1}
    assert truth.expected(log, "upstream_rank")["orders"] == pytest.approx(1)
    assert (log["order"] * log["price"]).sum() == pytest.approx(truth.expected(log, "position")["gmv"].sum(), rel=0.03)
