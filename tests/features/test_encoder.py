import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from slaterank.config import Feature, resolve
from slaterank.features.block import from_frame
from slaterank.features.request import from_request
from slaterank.features.vocabulary import RESERVED, UNKNOWN, Vocabulary
from slaterank.io.cast import read_typed
from slaterank.io.values import Style
from slaterank.training.prepare import Sources, prepare
from tests import tiny

IDS = st.sampled_from(["1", "2", "7", "007", "new", "新"])
NUMBERS = st.none() | st.floats(width=64)
ROWS = st.fixed_dictionaries(
    {
        "item": IDS,
        "country": st.none() | st.sampled_from(["NA", "TH", "ไทย", ""]),
        "brand": st.none() | st.sampled_from(["b1", "other"]),
        **dict.fromkeys(("age", "price", "quality"), NUMBERS),
        "tags": st.none() | st.lists(st.sampled_from(["t1", "u2", "x"]), max_size=6),
        "before": st.none() | st.lists(IDS, max_size=9),
        "vec": st.none() | st.lists(st.floats(width=32), min_size=3, max_size=3),
    }
)


def encode(encoder, items, **context):
    return encoder.encode(from_request(context, dict(enumerate(items)), encoder.columns, Style()))


def derived(encoder, inputs, group, name):
    return inputs.dense[:, next(f.columns for f in encoder.layout.fields if (f.group, f.name) == (group, name))]


def rates(log, *overrides):
    data = prepare(resolve(tiny.config(*overrides)), Sources(log, tiny.log(5, seed=9), tiny.catalogue()))
    batch = data.train.read(np.arange(len(data.days)))
    return derived(data.encoder, batch.inputs, "@rates", "item"), np.repeat(data.days, batch.lengths), batch


@given(st.lists(ROWS, min_size=1, max_size=5))
def test_a_table_and_a_request_encode_alike_and_finitely(model, rows):
    encoder = model._encoder
    lists = {"tags": pl.List(pl.String), "before": pl.List(pl.String), "vec": pl.List(pl.Float64)}
    (frame,) = read_typed(pl.DataFrame(rows, schema_overrides=lists), encoder.columns, encoder.config.data.csv)
    from_table, requested = (
        encoder.encode(from_frame(frame, np.array([len(rows)]), encoder.columns)),
        encode(encoder, rows),
    )
    for one, other in zip(
        (*from_table.inputs, from_table.value_weights), (*requested.inputs, requested.value_weights), strict=True
    ):
        assert np.isfinite(one).all()
        assert_allclose(one, other, atol=1e-6)


def test_matches_work_on_ids_that_training_never_saw(model):
    inputs = encode(model._encoder, [{"item": "new"}, {"item": "other"}], before=["new", "x", "new", "y"]).inputs
    assert_allclose(
        derived(model._encoder, inputs, "@matches", "before"),
        [[np.log(5), 1, np.log(3), 2**-0.5], [np.log(5), 0, 0, 0]],
        rtol=1e-6,
    )


def test_matches_on_the_catalogue(model):
    encoder = model._encoder
    inputs = encode(encoder, [{"item": 0}], before=[4, 3, 8, "unlisted"]).inputs
    assert_allclose(derived(encoder, inputs, "@matches", "before: brand"), [[1, (2 / 4) ** 0.5]], rtol=1e-6)
    assert_allclose(derived(encoder, inputs, "@matches", "before: tags"), [[1 / 2, (1 / 2 / 4) ** 0.5]], rtol=1e-6)
    vectors = np.array(tiny.catalogue()["vec"].to_list()) - encoder.statistics.centres["vec"]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors[[4, 3, 8]] @ vectors[0]
    assert_allclose(
        derived(encoder, inputs, "@matches", "before: vec"), [[cosines.mean(), cosines.max(), 0]], atol=1e-5
    )


def test_a_value_in_the_request_wins_over_the_catalogue(model):
    keys = encode(model._encoder, [{"item": 0}, {"item": 0, "brand": "b1"}, {"item": 1, "brand": None}]).inputs.keys
    assert keys[0] != keys[1] == keys[2]


def test_rates_come_from_strictly_earlier_days():
    log = tiny.log()
    flipped = log.with_columns(click=pl.when(pl.col("time").dt.day() == 3).then(1).otherwise("click"))
    (before, days, _), (after, _, _) = (rates(each, "columns.time=time") for each in (log, flipped))
    day = days - days.min()
    assert not before[day == 0].any()
    assert_allclose(before[:, 0], after[:, 0])
    # More clicks on day 2 raise the prior, so the lifts before and on that day can only fall, and later ones rise.
    assert (after[day <= 2, 1] <= before[day <= 2, 1]).all()
    assert after[day == 3, 1].mean() > before[day == 3, 1].mean()


def test_without_days_a_rate_says_nothing_of_its_own_label():
    log = tiny.log(1_500).with_columns(item=pl.int_range(pl.len()) % 1_500, order=0)
    log = log.with_columns(
        click=pl.Series(np.random.default_rng(0).random(len(log)) < 0.3), order=pl.col("position") == 9
    )
    lifts, _, batch = rates(log, "labels=[click]")
    assert lifts[:, 1].std() > 0.05
    assert abs(np.corrcoef(lifts[:, 1], batch.labels[:, 0])[0, 1]) < 0.04


def test_a_vocabulary_has_a_floor_and_a_cap_and_keeps_its_rows():
    spec = Feature(kind="category", min_count=2, max_ids=3)
    known = Vocabulary.empty(1).grown(pl.DataFrame({"id": list("abcd"), "new": [1, 5, 1, 1]}), spec, again=False)
    assert known.rows[known.entries(list("abd"))].tolist() == [UNKNOWN, RESERVED, UNKNOWN]
    known.tallies[known.entries(["a"])] = 7
    later = known.grown(pl.DataFrame({"id": list("ae"), "new": [1, 9]}), spec, again=False)
    assert later.rows[later.entries(list("beac"))].tolist() == [RESERVED, RESERVED + 1, RESERVED + 2, UNKNOWN]
    assert later.tallies[later.entries(list("ae")), 0].tolist() == [7, 0]


@pytest.mark.parametrize("name", ["quality", "age", "price"])
def test_each_encoding_tells_missing_from_any_value(model, name):
    values = [None, 0, -1e30, 1e30]
    states = model._backend.encode(encode(model._encoder, [{"item": 1, name: value} for value in values]).inputs)
    assert np.isfinite(states).all()
    assert (np.abs(states[1:, :16] - states[0, :16]).max(axis=1) > 1e-3).all()


def test_being_clicked_into_a_history_earns_an_item_no_embedding():
    log = tiny.log().with_columns(before=pl.lit([999]))
    known = prepare(resolve(tiny.config()), Sources(log, None, tiny.catalogue())).encoder.vocabularies["item"]
    assert known.rows[known.entries(["999"])] == UNKNOWN
