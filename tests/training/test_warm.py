import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slaterank as sr
from slaterank.evaluation.evaluate import evaluate_log
from tests import tiny

DAILY = ("columns.time=time", "train.order=time")
FROZEN = "train.learning_rate=1e-12"
OLD, NEW = tiny.log(), tiny.log(80, seed=1, first_day=5, days=2).with_columns(item=pl.col("item") + 10)


@pytest.fixture(scope="module")
def start():
    return sr.train(tiny.config(*DAILY), OLD, items=tiny.catalogue())


def tallies(model):
    known = model._encoder.vocabularies["item"]
    return known.tallies[known.entries([str(item) for item in range(50)])]


def embeddings(model):
    known = model._encoder.vocabularies["item"]
    table = model._parts.weights[f"embedder.tables.{list(model._encoder.layout.tables).index('item')}.weight"]
    return table[known.rows[known.entries([str(item) for item in range(tiny.ITEMS)])]]


def test_everything_carries_over_and_new_ids_get_rows(start):
    before = start.predict(OLD)
    model = sr.train(tiny.config(*DAILY, FROZEN), NEW.with_columns(pl.col("quality") * 9), start=start)
    assert_allclose(embeddings(model), embeddings(start), atol=1e-7)
    assert model._encoder.vocabularies["item"].table_size > start._encoder.vocabularies["item"].table_size
    assert model._encoder.statistics.knots == start._encoder.statistics.knots
    assert model._parts.optimiser["step/head.trend"] > start._parts.optimiser["step/head.trend"]
    assert_allclose(model._parts.weights["mixer.linear.weight"], start._parts.weights["mixer.linear.weight"], atol=1e-7)
    assert_allclose(
        tallies(model), tallies(sr.train(tiny.config(*DAILY), pl.concat([OLD, NEW]), items=tiny.catalogue())), rtol=1e-5
    )
    assert start.predict(OLD).equals(before)


def test_a_day_given_twice_is_not_counted_twice(start, caplog):
    once, twice = (sr.train(tiny.config(*DAILY), log, start=start) for log in (NEW, pl.concat([OLD, NEW])))
    assert "200 pages are skipped" in caplog.text
    assert twice.predict(NEW).equals(once.predict(NEW))
    assert_array_equal(tallies(sr.train(tiny.config(*DAILY), NEW, start=once)), tallies(once))


def test_without_a_time_a_log_given_twice_is_not_counted_twice(model):
    assert_array_equal(tallies(sr.train(tiny.config(), OLD.reverse(), start=model)), tallies(model))
    assert tallies(sr.train(tiny.config(), NEW, start=model)).sum() > tallies(model).sum()


def test_a_new_feature_and_group_start_by_changing_nothing(start, caplog):
    def continued(*more):
        log = NEW.with_columns(extra=pl.col("quality") ** 2, shop=pl.col("item") % 3)
        config = tiny.config(*DAILY, FROZEN, "model.energy_norm=false", *more)
        return tiny.scores(sr.train(config, log, start=start).predict(log.filter(pl.col("item") < tiny.ITEMS)))

    assert_allclose(continued("groups.user.extra=number", "groups.shops={shop: category}"), continued(), atol=1e-5)
    assert "the input 'extra'" in caplog.text and "the token of 'shops'" in caplog.text


def test_a_new_architecture_keeps_the_embeddings_and_may_see_old_days_again(start, caplog):
    model = sr.train(tiny.config(*DAILY, FROZEN, "model.width=8", "model.tokenizer=flat"), OLD, start=start)
    assert_allclose(embeddings(model), embeddings(start), atol=1e-7)
    assert_array_equal(tallies(model), tallies(start))
    assert len(model._parts.record.rounds) == 5
    assert "learned anew" in caplog.text and "the decoder" in caplog.text and "embeddings" not in caplog.text


def test_a_new_label_gets_a_new_head(start, caplog):
    model = sr.train(tiny.config(*DAILY, "labels=[click]"), NEW, start=start)
    assert np.isfinite(tiny.scores(model.rank(NEW))).all()
    assert "the head of 'order'" in caplog.text


def test_late_pages_of_a_day_already_seen_are_new(start):
    late = tiny.log(30, seed=2, first_day=2, days=1)
    assert len(sr.train(tiny.config(*DAILY), pl.concat([OLD, late]), start=start)._parts.seen.marks) == 230


def test_pages_beyond_the_memory_are_known_by_their_time(monkeypatch, caplog):
    monkeypatch.setattr("slaterank.model.parts._REMEMBERED_PAGES", 50)
    forgetful = sr.train(tiny.config(*DAILY), OLD, items=tiny.catalogue())
    sr.train(tiny.config(*DAILY), pl.concat([OLD, NEW]), start=forgetful)
    assert len(forgetful._parts.seen.marks) == 50 and "200 pages are skipped" in caplog.text


def test_a_grown_log_without_a_time_is_trained_on_where_it_is_new(model, caplog):
    sr.train(tiny.config(), pl.concat([OLD, NEW]), start=model)
    assert "180 pages are skipped" in caplog.text
    assert "trained on 180 of these pages" in evaluate_log(model, OLD).notes[-2]
