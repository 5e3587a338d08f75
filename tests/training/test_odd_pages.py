"""One odd page, or one small day, must change next to nothing."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.corrections.position_bias import plan_position_bias
from tests import tiny

ROLES = ("columns.time=time", "columns.upstream_rank=upstream_rank", "groups.upstream={upstream_rank: number}")


def in_live_order(pages, seed=0, size=(8, 9), **more):
    log = tiny.log(pages, seed, size, **more).with_columns(upstream_rank="position")
    click = pl.Series(np.random.default_rng(seed).random(len(log))) < 0.8 / pl.col("position")
    return log.with_columns(click=click.cast(int), order=click.cast(int) * pl.col("order"))


LOG = in_live_order(600)
ONE = in_live_order(1, seed=1)
ODD_PAGES = {
    "a deep rank": ONE.with_columns(pl.col("upstream_rank").replace(3, 100)),
    "a long page": in_live_order(1, seed=1, size=(39, 40)),
    "a wrong year": ONE.with_columns(pl.col("time") + timedelta(365)),
    "a time of 0": ONE.with_columns(time=pl.datetime(1970, 1, 1)),
}


def statistics(folder, log):
    encoder = tiny.prepared(folder, log, *ROLES).encoder
    theta = plan_position_bias(encoder.config, encoder.statistics).examination
    ranks = encoder.features.declared["upstream_rank"].code(np.array([8.0, 20, 50]))
    return [*ranks, theta[:8][-1], encoder.statistics.half_life, encoder.statistics.last_day - 20_000]


@pytest.mark.parametrize("odd", ODD_PAGES)
def test_an_odd_page_sets_no_statistic(tmp_path, odd):
    clean = statistics(tmp_path / "clean", LOG)
    assert statistics(tmp_path / "odd", pl.concat([LOG, ODD_PAGES[odd]])) == pytest.approx(clean, abs=0.02)
    assert clean[0] == 1 and clean[2] > 2 and clean[3] < 0.5


@pytest.fixture(scope="module")
def first():
    return sr.train(tiny.config(*ROLES), LOG, items=tiny.catalogue())


def test_a_small_day_with_a_wrong_year_moves_the_model_a_little(first, caplog):
    day = pl.concat([in_live_order(30, seed=2, first_day=5, days=1), ODD_PAGES["a wrong year"]])
    model = sr.train(tiny.config(*ROLES), day, start=first)
    assert "dated far from all the others" in caplog.text
    assert model.internal.encoder.layout.groups == first.internal.encoder.layout.groups
    assert np.abs(tiny.scores(model.predict(LOG)) - tiny.scores(first.predict(LOG))).mean() < 0.015


def test_candidates_that_the_log_never_showed_are_held_back(first):
    candidates = pl.concat([ONE.head(1)] * 60).with_columns(
        item=pl.int_range(100, 160), upstream_rank=pl.int_range(1, 61)
    )
    alone = first.internal.scorer.backend.encode(
        tiny.encode(first, candidates.drop("time").to_dicts()).inputs
    ).pointwise
    assert (np.diff(alone[[7, 15, 30, 59], 0]) < -0.05).all()
