"""Where a correction has nothing to correct, it must do next to nothing, after many nights too."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import slaterank as sr
from slaterank.corrections import Corrections
from slaterank.corrections.competition import Competition
from slaterank.corrections.context_sums import Predicted
from slaterank.corrections.fading import POSITION_HALF_LIFE_DAYS, EarlierSums, weight_after
from slaterank.corrections.position_bias import PositionBias, plan_position_bias
from slaterank.features.statistics import Statistics
from slaterank.io.cast import number_column, time_column
from slaterank.logs.labels import Targets
from slaterank.logs.pages import Log, shown_order
from slaterank.logs.positions import ShuffleCounts, shuffled_rows
from slaterank.logs.roles import outcome_columns
from tests.corrections import shop

CURVE = np.arange(1, 7) ** -0.6


@pytest.fixture(scope="module")
def after_many_nights():
    model = sr.train(shop.config(), shop.day(0, 1_500, shuffled=0.2))
    for night in range(1, 16):
        model = sr.train(shop.config(), shop.day(night, 150, shuffled=0.2), start=model)
    return model.internal


@pytest.mark.parametrize("name", [name for name, _ in Corrections()])
def test_a_correction_changes_true_gmv_by_next_to_nothing(after_many_nights, name):
    ranker = after_many_nights
    without = replace(ranker, corrections=replace(ranker.corrections, **{name: getattr(Corrections(), name)}))
    if name == "position_bias":
        without.corrections.position_bias.logits = np.zeros((1, 2))
    if name == "tail_slope":
        without.training = replace(
            ranker.training, weights=ranker.training.weights | {"extrapolation.slope": np.zeros(2, "f4")}
        )
    candidates = shop.day(20, 400, seed=1, size=8)
    gmv, uncorrected = (shop.true_gmv(sr.Model(each), candidates, 4) for each in (ranker, without))
    assert gmv == pytest.approx(uncorrected, rel=0.01)


def nightly_charges(seed, nights, pages, **options):
    """The sums come from a fixed model, which knows each row's relevance but for some noise."""
    config = shop.config()
    columns = [*outcome_columns(config), number_column("relevance"), time_column("time")]
    rng = np.random.default_rng(seed)
    shuffles = ShuffleCounts.of_lists([], [])
    sums = {}

    def in_context(_, chosen):
        predicted = (chosen.numbers("relevance") * rng.lognormal(0, 0.3, len(chosen.slots)))[:, None] * [1, 0.4]
        return Predicted(predicted, predicted, predicted)

    log = Mock(in_context=in_context, is_position_bias_assumed=False, probabilities=np.zeros((1, 2)))
    log.rows = Mock(places=np.zeros(1), positives=np.zeros((1, 2)))
    log.encoder = Mock(config=config, layout=Mock(config=config, targets=Targets(config), surfaces=lambda _: None))
    for night in range(nights):
        chunks = list(Log(shop.day(night, pages, seed, curve=CURVE, **options), config, columns, shown_order(config)))
        shuffles *= weight_after(1, POSITION_HALF_LIFE_DAYS)
        for chunk in chunks:
            shuffles += ShuffleCounts.count(
                chunk.slots, chunk.lengths, shuffled_rows(chunk, config), Targets(config).logged(chunk)[:, 0]
            )
        log.encoder.statistics = Statistics(
            shuffle_clicks=shuffles.clicks.tolist(), shuffle_pages=shuffles.pages.tolist()
        )
        log.position_bias = PositionBias(examination=plan_position_bias(config, log.encoder.statistics).examination)
        gathered = None
        for chunk in chunks:
            examples = Mock(
                slots=chunk.slots, positives=Targets(config).positives(chunk), weights=np.ones(len(chunk.slots))
            )
            gathered = Competition.gather(gathered, chunk, examples, log)
        fitted, sums = Competition.fit(log, [gathered], EarlierSums(sums, weight_after(1)))
        yield fitted.charge.competition


@pytest.mark.parametrize(("shops", "most"), [(2, 0), pytest.param(20, 1, marks=pytest.mark.slow)])
def test_shops_with_independent_items_are_hardly_ever_charged(shops, most):
    highest = [max(nightly_charges(seed, nights=60 if most else 20, pages=1_500)) for seed in range(shops)]
    assert sum(charge > 0.15 for charge in highest) <= most, highest


def test_a_shop_whose_items_compete_is_charged_once_its_log_is_large_enough_and_by_less_than_the_truth():
    first, *_, last = nightly_charges(0, nights=8, pages=12_000, shuffled=0.3, competition=0.7)
    assert first < last and 0.15 < last < 0.7
