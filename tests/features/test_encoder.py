import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from slaterank.config import Feature
from slaterank.features.block import block_of_frame
from slaterank.features.hashing import hash_ids
from slaterank.features.vocabulary import RESERVED, UNKNOWN, UNSEEN, Vocabulary
from slaterank.io.typed import TypedReader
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


def derived(encoder, inputs, group, name):
    return inputs.dense[:, next(f.columns for f in encoder.layout.fields if (f.group, f.name) == (group, name))]


def rates(folder, log, *overrides):
    """The item's rates as training sees them, each row's day, and its labels."""
    data = tiny.prepared(folder, log, *overrides, valid=tiny.log(5, seed=9))
    parts = [data.reader.examples(data.train_chunks(day)) for day in data.days]
    days = np.repeat(np.arange(len(parts)), [len(part.positives) for part in parts])
    own = np.vstack([derived(data.encoder, part.inputs, "@rates", "item") for part in parts])
    return own, days, np.vstack([part.positives for part in parts])


@given(st.lists(ROWS, min_size=1, max_size=5))
def test_a_table_and_a_request_encode_alike_and_finitely(model, rows):
    encoder = model.internal.encoder
    lists = {"tags": pl.List(pl.String), "before": pl.List(pl.String), "vec": pl.List(pl.Float64)}
    columns = [parser.column for parser in encoder.parsers]
    (frame,) = TypedReader(pl.DataFrame(rows, schema_overrides=lists), columns, encoder.config.data.csv)
    from_table = encoder.encode(block_of_frame(frame, np.array([len(rows)]), encoder.parsers))
    requested = tiny.encode(model, rows)
    for one, other in zip(
        (*from_table.inputs, from_table.money["gmv"]), (*requested.inputs, requested.money["gmv"]), strict=True
    ):
        assert np.isfinite(one).all()
        assert_allclose(one, other, atol=1e-6)


def test_matches_work_on_ids_that_training_never_saw(model):
    inputs = tiny.encode(model, [{"item": "new"}, {"item": "other"}], before=["new", "x", "new", "y"]).inputs
    assert_allclose(
        derived(model.internal.encoder, inputs, "@matches", "before"),
        [[np.log(5), 1, np.log(3), 2**-0.5], [np.log(5), 0, 0, 0]],
        rtol=1e-6,
    )


def test_matches_on_the_catalogue(model):
    encoder = model.internal.encoder
    inputs = tiny.encode(model, [{"item": 0}], before=[4, 3, 8, "unlisted"]).inputs
    assert_allclose(derived(encoder, inputs, "@matches", "before: brand"), [[1, (2 / 4) ** 0.5]], rtol=1e-6)
    assert_allclose(derived(encoder, inputs, "@matches", "before: tags"), [[1 / 2, (1 / 2 / 4) ** 0.5]], rtol=1e-6)
    vectors = np.array(tiny.catalogue()["vec"].to_list()) - encoder.features.declared["vec"].save().values["centre"]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors[[4, 3, 8]] @ vectors[0]
    assert_allclose(
        derived(encoder, inputs, "@matches", "before: vec"), [[cosines.mean(), cosines.max(), 0]], atol=1e-5
    )


def test_a_value_in_the_request_wins_over_the_catalogue(model):
    keys = tiny.encode(model, [{"item": 0}, {"item": 0, "brand": "b1"}, {"item": 1, "brand": None}]).inputs.keys
    assert keys[0] != keys[1] == keys[2]


def test_rates_come_from_strictly_earlier_days(tmp_path):
    log = tiny.log()
    flipped = log.with_columns(click=pl.when(pl.col("time").dt.day() == 3).then(1).otherwise("click"))
    (before, day, _), (after, _, _) = (
        rates(tmp_path / str(at), each, "columns.time=time") for at, each in enumerate((log, flipped))
    )
    assert not before[day == 0].any()
    assert_allclose(before[:, 0], after[:, 0])
    # More clicks on day 2 raise the prior, so the lifts before and on that day can only fall, and later ones rise.
    assert (after[day <= 2, 1] <= before[day <= 2, 1]).all()
    assert after[day == 3, 1].mean() > before[day == 3, 1].mean()


def test_without_days_a_rate_says_nothing_of_its_own_label(tmp_path):
    log = tiny.log(1_500).with_columns(item=pl.int_range(pl.len()) % 1_500, order=0)
    log = log.with_columns(
        click=pl.Series(np.random.default_rng(0).random(len(log)) < 0.3), order=pl.col("position") == 9
    )
    lifts, _, labels = rates(tmp_path, log, "labels=[click]")
    assert lifts[:, 1].std() > 0.05
    assert abs(np.corrcoef(lifts[:, 1], labels[:, 0])[0, 1]) < 0.04


def test_a_vocabulary_has_a_floor_and_a_cap_keeps_its_rows_and_evicts_what_has_faded():
    def updated(known, counts, decay=1.0):
        frame = pl.DataFrame({"id": list(counts), "pages": list(map(float, counts.values()))})
        return known.updated(frame, Feature(kind="category", min_count=2, max_ids=3), decay, recounted=False)

    known = updated(Vocabulary.empty(), {"a": 1, "b": 5, "c": 1, "d": 1})
    assert known.rows_of(hash_ids(list("abd"))).tolist() == [UNKNOWN, RESERVED, UNSEEN]
    later = updated(known, {"a": 1, "e": 9})
    assert later.rows_of(hash_ids(list("beac"))).tolist() == [RESERVED, RESERVED + 1, RESERVED + 2, UNSEEN]
    turned = updated(later, {"b": 5, "e": 5, "f": 3}, decay=0.1)
    assert turned.rows_of(hash_ids(list("befa"))).tolist() == [RESERVED, RESERVED + 1, RESERVED + 2, UNSEEN]


@pytest.mark.parametrize("name", ["quality", "age", "price"])
def test_each_encoding_tells_missing_from_any_value(model, name):
    values = [None, 0, -1e30, 1e30]
    inputs = tiny.encode(model, [{"item": 1, name: value} for value in values]).inputs
    vectors = model.internal.scorer.backend.encode(inputs).vector
    assert np.isfinite(vectors).all()
    assert (np.abs(vectors[1:] - vectors[0]).max(axis=1) > 1e-3).all()


def test_being_clicked_into_a_history_earns_an_item_no_embedding(tmp_path):
    log = tiny.log().with_columns(before=pl.lit([999]))
    known = tiny.prepared(tmp_path, log).encoder.features.item.vocabulary
    assert known.rows_of(hash_ids(["999", "1"])).tolist()[0] == UNSEEN and known.table_size > RESERVED
