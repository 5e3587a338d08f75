"""Each option, once against the default: it trains, ranks, saves and exports."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.model.export import export
from tests import tiny

LOG = tiny.log(8, seed=1, size=(1, 14))
OPTIONS = [
    "tokenizer=flat", "tokenizer=field", "tokens={item: 2, '@rates': 3}", "energy_norm=false", "funnel=false",
    "mixer=attention", "mixer=group_attention", "mixer=rankmixer", "layers=0", "layers=1",
    "gates=[]", "gates=[x]", "gates=[q]", "gates=[k]", "gates=[out]",
    "derived=[]", "derived=[matches]", "derived=[rates]", "derived=[relative]", "derived=[above]",
]  # fmt: skip
EXPORTS = [  # tracing is slow, so the options share a few models
    ["tokenizer=field", "mixer=attention", "layers=0", "derived=[]"],
    ["tokenizer=flat", "energy_norm=false", "layers=1", "gates=[]", "funnel=false", "derived=[matches]"],
    ["mixer=group_attention", "tokens={item: 2}", "layers=1", "gates=[q, out]", "derived=[rates]"],
    ["mixer=rankmixer", "layers=1", "gates=[x, k]", "derived=[relative]"],
]


def train(*options, more=()):
    return sr.train(
        tiny.config("train.epochs=1", *(f"model.{option}" for option in options), *more),
        tiny.log(40),
        items=tiny.catalogue(),
    )


@pytest.fixture(scope="module")
def default():
    return tiny.scores(train().predict(LOG))


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_changes_the_model_and_survives_saving(default, option, tmp_path):
    (model := train(option)).save(tmp_path / "model")
    ranked = sr.load(tmp_path / "model").rank(LOG)
    shown = ranked.select("page", "item", position="rank").join(
        LOG.drop("position"), ["page", "item"], maintain_order="left"
    )
    assert_allclose(tiny.scores(ranked), tiny.scores(model.predict(shown)), atol=1e-5)
    assert not np.allclose(tiny.scores(model.predict(LOG)), default, atol=1e-6)


@pytest.mark.parametrize("options", EXPORTS, ids=" ".join)
def test_an_export_gives_the_same_pages(options):
    model = train(*options)
    assert_frame_equal(export(model).rank(LOG), model.rank(LOG), abs_tol=1e-5)


def test_a_model_of_one_number_exports():
    model = train("layers=1", "derived=[above]", more=["groups={only: {quality: number}}"])
    assert_frame_equal(export(model).rank(LOG), model.rank(LOG), abs_tol=1e-5)


def test_the_pointwise_ranker_sees_nothing_of_the_items_above():
    model, page = train("layers=0", "derived=[]"), LOG.head(3).with_columns(page=0)
    other = pl.concat([page.head(2).with_columns(quality=5.0), page.tail(1)])
    assert tiny.scores(model.predict(other))[2] == pytest.approx(tiny.scores(model.predict(page))[2], abs=1e-7)
