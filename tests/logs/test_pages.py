import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import slaterank as sr
from slaterank.io import external_sort
from slaterank.logs.pages import stable_hash
from tests import tiny

LOG = tiny.log(40, seed=1)


def test_shuffled_rows_across_files_train_the_same_model(model, tmp_path):
    shuffled = tiny.log().sample(fraction=1, shuffle=True, seed=0)
    shuffled[:500].write_parquet(tmp_path / "a.parquet")
    shuffled[500:].write_ndjson(tmp_path / "b.jsonl")
    assert sr.train(tiny.config(), tmp_path, items=tiny.catalogue()).predict(LOG).equals(model.predict(LOG))


@pytest.mark.parametrize("position", [pl.col("position") - 1, pl.col("position") ** 2 + 5])
def test_positions_only_order_and_predict_answers_in_input_order(model, monkeypatch, position):
    order = np.random.default_rng(0).permutation(len(LOG))
    expected = model.predict(LOG)[order]
    monkeypatch.setattr(external_sort, "RUN_BYTES", 2_000)
    monkeypatch.setattr("slaterank.io.formats.raw.BATCH_ROWS", 32)
    found = model.predict(LOG.with_columns(position=position)[order])
    assert found.select("page", "item").equals(expected.select("page", "item"))
    assert_allclose(tiny.scores(found), tiny.scores(expected), atol=1e-5)


@given(st.lists(st.lists(st.integers(-5, 30), max_size=40), max_size=6))
def test_the_external_sort_is_stable_and_never_splits_a_key(parts):
    sorter = external_sort.ExternalSort(run_bytes=200)
    keys = [key for part in parts for key in part]
    rows = iter(range(len(keys)))
    for part in parts:
        sorter.add(pl.DataFrame({external_sort.KEY: part, "row": [next(rows) for _ in part]}))
    assert [row for chunk in sorter for row in chunk["row"]] == np.argsort(keys, kind="stable").tolist()
    assert sum(chunk[external_sort.KEY].n_unique() for chunk in sorter) == len(set(keys))


def test_the_hash_is_fixed():
    assert_array_equal(stable_hash(pl.Series(["p1", "页"])), [2626624556799444410, 2951410273138285972])


def test_a_row_order_that_leaks_the_label_is_not_learned(caplog):
    def leaking(log):
        return log.sort("page", -pl.col("click")).drop("position").with_columns(quality=0.0)

    model = sr.train(
        tiny.config("columns.position=null", "labels=[click]"), leaking(tiny.log(400)), items=tiny.catalogue()
    )
    assert "the row order leaks the label" in caplog.text
    log = leaking(tiny.log(200, seed=1))
    assert sr.evaluate(model, log).filter(metric="gauc")["value"].item() < 0.6
    by_slot = model.rank(log).group_by("rank").agg(pl.col("p_click").mean())["p_click"]
    assert by_slot.max() - by_slot.min() < 0.15


def test_small_pages_long_pages_and_repeated_items(model):
    assert model.rank(LOG.head(1), page_size=50)["rank"].to_list() == [1]
    one_page = LOG.with_columns(page=0)
    assert sorted(model.rank(one_page, page_size=500)["item"]) == sorted(LOG["item"].unique())


def test_validation_pages_in_training_are_counted(caplog):
    valid = pl.concat([LOG.filter(pl.col("page").is_in(["p1-0", "p1-1"])), tiny.log(3, seed=2)])
    sr.train(tiny.config("train.epochs=1"), LOG, valid, tiny.catalogue())
    assert "2 validation pages are also in training" in caplog.text


def test_a_page_over_the_limit_is_refused(model):
    with pytest.raises(sr.SlaterankError, match=r"page '0' has at least .* over the limit of 2,000"):
        model.rank(pl.concat([LOG] * 20).with_columns(page=0))
