"""What is fitted once the weights are final, on scores whose truth is known."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import slaterank as sr
from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.pair_fitting import _fit_repeats
from slaterank.corrections.rank_prior import fit_tail_slope
from slaterank.corrections.scored_log import ScoredRows
from slaterank.training import finishing
from slaterank.training.validation import Quality
from tests import tiny

ROWS = 60_000
PLACES = np.arange(ROWS) % 6


def scored_rows(true_logits, keys=None, tail_depths=None):
    """The network said −1 for every row, and the clicks follow `true_logits`."""
    clicks = np.random.default_rng(0).random(ROWS) < 1 / (1 + np.exp(-true_logits))
    positives = np.column_stack([clicks, clicks & (np.arange(ROWS) % 37 < 10)])
    without_bias = np.ones(ROWS), np.zeros((ROWS, 2))
    return ScoredRows(
        np.full((ROWS, 2), -1.0), PLACES, positives, np.ones(ROWS), None, keys, tail_depths, *without_bias
    )


@pytest.mark.parametrize("effect", [0, -0.6])
def test_a_repeats_effect_is_found_and_none_is_made_up(model, effect):
    layout = model.internal.encoder.layout
    keys = np.random.default_rng(1).integers(1, 5, (ROWS, len(layout.above_keys))).astype(np.float32)
    is_repeat = (keys[:, 0] == np.roll(keys[:, 0], 1)) & (PLACES > 0)
    tables, _, logits = _fit_repeats(layout, scored_rows(effect * is_repeat - 1, keys), EarlierSums())
    assert list(tables) == [layout.above_keys[0].name] * bool(effect)
    assert logits[is_repeat, 0].mean() - logits[~is_repeat, 0].mean() == pytest.approx(effect, abs=0.1)


def test_the_tails_slope_follows_the_top_ranks_until_deep_rows_correct_it():
    config = tiny.config("columns.upstream_rank=position", "groups={upstream: {position: number}}", "train.epochs=1")
    encoder = sr.train(config, tiny.log(60)).internal.encoder

    def slope(depths):
        rows = scored_rows(-1 - 0.2 * depths, tail_depths=depths)
        return fit_tail_slope(encoder, rows, np.zeros(2), np.full(2, -0.5), EarlierSums())[0][0]

    assert slope(np.zeros(ROWS)) == pytest.approx(-0.75)
    assert slope(PLACES / 3) == pytest.approx(-0.2, abs=0.04)


@pytest.mark.parametrize(("gain_without_rates", "keeps_rates"), [(0.1, False), (0, True), (-0.1, True)])
def test_a_search_model_drops_its_rates_only_on_clear_evidence(gain_without_rates, keeps_rates):
    noise = np.resize([0.01, -0.01], 1_024)
    qualities = [Quality(None, 0, np.stack([own, np.ones(1_024)])) for own in (0 * noise, gain_without_rates + noise)]
    log = tiny.log(60).with_columns(query=pl.format("t{} shoes", pl.col("age") % 3))
    config = tiny.config("groups.query={query: text}", "train.epochs=1")
    with patch.object(finishing, "measure", side_effect=qualities):
        ranker = sr.train(config, log, items=tiny.catalogue()).internal
    assert ranker.training.weights["embedder.gain"][ranker.encoder.layout.optional_rates].any() == keeps_rates


def test_a_small_day_gets_one_epoch_and_a_large_one_gets_all(model):
    def epochs(pages):
        return len(sr.train(tiny.config(), tiny.log(pages, seed=1), start=model).internal.record.rounds)

    assert (epochs(30), epochs(200)) == (1, 2)
