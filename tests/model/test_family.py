"""Each option, once against the default: it trains, ranks, saves and exports."""

import re
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from tests import tiny

LOG = tiny.log(8, seed=1, size=(1, 14))
# Each option, with a pattern of the weights that it has more or fewer of than the default, or in another shape.
OPTIONS = {
    **dict.fromkeys(["tokenizer=flat", "tokenizer=field", "tokens={item: 2, '@rates': 3}"], "tokenizer|mixer"),
    **{f"mixer={name}": "mixer" for name in ("attention", "group_attention", "rankmixer")},
    **{f"gates=[{name}]": "gate" for name in ("", "x", "q", "k", "out")},
    **{
        f"derived=[{name}]": "relations|embedder|tokenizer|mixer"
        for name in ("", "matches", "rates", "relative", "above", "crosses")
    },
    "energy_norm=false": "tokenizer",
    "layers=0": "decoder|relations",
    "layers=2": r"decoder\.layers\.1",
    "residual=false": r"pointwise|product|tables\.[4-7]",
    "factors=0": r"product|tables\.[4-7]",
}
EXPORTS = [
    ["tokenizer=field", "mixer=attention", "layers=0", "derived=[]"],
    ["tokenizer=flat", "energy_norm=false", "layers=1", "gates=[]", "funnel=false", "derived=[matches]"],
    ["mixer=group_attention", "tokens={item: 2}", "layers=2", "gates=[q, out]", "derived=[rates]"],
    ["mixer=rankmixer", "layers=1", "gates=[x, k]", "derived=[relative, crosses]"],
]


def train(*options, more=()):
    return sr.train(
        tiny.config("train.epochs=1", *(f"model.{option}" for option in options), *more),
        tiny.log(40),
        items=tiny.catalogue(),
    )


@pytest.fixture(scope="module")
def default():
    return train()


def shapes(model):
    return {(name, weight.shape) for name, weight in model.internal.training.weights.items()}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_changes_its_own_part_of_the_network_alone_and_survives_saving(default, option, tmp_path):
    (model := train(option)).save(tmp_path / "model")
    ranked = sr.load(tmp_path / "model").rank(LOG)
    shown = ranked.select("page", "item", position="rank").join(
        LOG.drop("position"), ["page", "item"], maintain_order="left"
    )
    assert_allclose(tiny.scores(ranked), tiny.scores(model.predict(shown)), atol=1e-5)
    changed = {name for name, _ in shapes(model) ^ shapes(default)}
    assert changed and all(re.search(OPTIONS[option], name) for name in changed)
    if option.startswith("derived"):
        groups = {group for group in model.internal.encoder.layout.groups if group.startswith("@")}
        groups |= {"@above"} if model.internal.encoder.layout.has_relations else set()
        assert groups == {f"@{name}" for name in model.config.model.derived}


@pytest.mark.parametrize("funnel", [True, False])
def test_only_in_a_funnel_is_an_order_a_share_of_the_clicks(funnel):
    scorer = train(f"funnel={funnel}").internal.scorer
    click, order = scorer.probabilities(np.array([[-9.0, 9.0]]), 0)[0]
    assert order == pytest.approx(click if funnel else 1, rel=0.01)


@pytest.mark.parametrize("options", EXPORTS, ids=" ".join)
@pytest.mark.slow
def test_an_export_gives_the_same_pages(options, request):
    if "layers=0" in options:  # the attention mixer has tripped the exporter before
        request.getfixturevalue("real_tracing")
    model = train(*options)
    assert_frame_equal((exported := tiny.exported(model)).rank(LOG), model.rank(LOG), abs_tol=1e-5)
    with patch("slaterank.model.export.SMALLEST_INT8", 256):
        small = tiny.exported(exported, int8=True)
    assert_allclose(tiny.scores(small.predict(LOG)), tiny.scores(model.predict(LOG)), atol=0.03)


def test_a_model_of_one_number_exports():
    model = train("layers=1", "derived=[above]", more=["groups={only: {quality: number}}"])
    assert_frame_equal(tiny.exported(model).rank(LOG), model.rank(LOG), abs_tol=1e-5)


def test_the_pointwise_ranker_sees_nothing_of_the_items_above():
    model = train("layers=0", "derived=[]")
    page = LOG.head(3).with_columns(page=0)
    other = pl.concat([page.head(2).with_columns(quality=5.0), page.tail(1)])
    assert tiny.scores(model.predict(other))[2] == pytest.approx(tiny.scores(model.predict(page))[2], abs=1e-7)
