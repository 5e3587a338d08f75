import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slaterank as sr
from slaterank.evaluation.evaluate import evaluate_log
from slaterank.evaluation.verdicts import notes
from slaterank.features.hashing import hash_ids
from tests import tiny

DAILY = ("columns.time=time", "train.order=time")
FROZEN = "train.learning_rate=1e-12"
OLD = tiny.log()
NEW = tiny.log(80, seed=1, first_day=5, days=2).with_columns(item=pl.col("item") + 10)


@pytest.fixture(scope="module")
def start():
    return sr.train(tiny.config(*DAILY), OLD, items=tiny.catalogue())


def counts(model):
    return model.internal.encoder.counts["item"][hash_ids([str(item) for item in range(50)])]


def vocabulary(model):
    return model.internal.encoder.features.item.vocabulary


def embeddings(model):
    at = list(model.internal.encoder.layout.tables).index("item")
    rows = vocabulary(model).rows_of(hash_ids([str(item) for item in range(tiny.ITEMS)]))
    return model.internal.training.weights[f"embedder.tables.{at}.weight"][rows]


def test_everything_carries_over_and_new_ids_get_rows(start):
    before = start.predict(OLD)
    model = sr.train(tiny.config(*DAILY, FROZEN), NEW.with_columns(pl.col("quality") * 9), start=start)
    assert_allclose(embeddings(model), embeddings(start), atol=1e-7)
    assert vocabulary(model).table_size > vocabulary(start).table_size
    old_knots, new_knots = (own.internal.encoder.features.declared["quality"].knots for own in (start, model))
    assert new_knots[-2] > 3 * old_knots[-2]  # the bins follow a number that drifts
    assert (
        model.internal.training.optimiser["step/position.trend"]
        > start.internal.training.optimiser["step/position.trend"]
    )
    assert_allclose(
        model.internal.training.weights["mixer.linear.weight"],
        start.internal.training.weights["mixer.linear.weight"],
        atol=1e-7,
    )
    assert_allclose(
        counts(model), counts(sr.train(tiny.config(*DAILY), pl.concat([OLD, NEW]), items=tiny.catalogue())), rtol=1e-5
    )
    assert start.predict(OLD).equals(before)


def test_a_start_may_be_a_path(model, folder):
    assert (
        sr.train(tiny.config(), NEW, start=str(folder))
        .predict(NEW)
        .equals(sr.train(tiny.config(), NEW, start=model).predict(NEW))
    )


def test_a_day_given_twice_is_not_counted_twice(start, caplog):
    once, twice = (sr.train(tiny.config(*DAILY), log, start=start) for log in (NEW, pl.concat([OLD, NEW])))
    assert "200 pages are skipped" in caplog.text
    assert twice.predict(NEW).equals(once.predict(NEW))
    assert_array_equal(counts(sr.train(tiny.config(*DAILY), NEW, start=once)), counts(once))


def test_without_a_time_a_log_given_twice_is_not_counted_twice(model):
    assert_array_equal(counts(sr.train(tiny.config(), OLD.reverse(), start=model)), counts(model))
    assert counts(sr.train(tiny.config(), NEW, start=model)).sum() > counts(model).sum()


def test_with_no_new_pages_the_weights_stay_and_the_configs_rules_are_taken(start, tmp_path):
    config = tiny.config(*DAILY, "rank.rules=[{column: brand, at_most: 1, within: 2}]")
    sr.train(config, OLD, start=start).save(tmp_path / "model")
    model = sr.load(tmp_path / "model")
    assert model.config.rank.rules == config.rank.rules != start.config.rank.rules
    assert_array_equal(tiny.scores(model.predict(NEW)), tiny.scores(start.predict(NEW)))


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
    assert_array_equal(counts(model), counts(start))
    assert len(model.internal.record.rounds) == 5
    assert "learned anew" in caplog.text and "the decoder" in caplog.text and "embeddings" not in caplog.text


def test_a_new_label_gets_a_new_head(start, caplog):
    model = sr.train(tiny.config(*DAILY, "labels=[click]"), NEW, start=start)
    assert np.isfinite(tiny.scores(model.rank(NEW))).all()
    assert "the head of 'order'" in caplog.text


def test_late_pages_of_a_day_already_seen_are_new(start):
    late = tiny.log(30, seed=2, first_day=2, days=1)
    assert (
        len(sr.train(tiny.config(*DAILY), pl.concat([OLD, late]), start=start).internal.training.seen.fingerprints)
        == 230
    )


def test_pages_beyond_the_memory_are_known_by_their_time(monkeypatch, caplog):
    monkeypatch.setattr("slaterank.model.seen.REMEMBERED_PAGES", 50)
    forgetful = sr.train(tiny.config(*DAILY), OLD, items=tiny.catalogue())
    sr.train(tiny.config(*DAILY), pl.concat([OLD, NEW]), start=forgetful)
    assert len(forgetful.internal.training.seen.fingerprints) == 50 and "200 pages are skipped" in caplog.text


def test_a_grown_log_without_a_time_is_trained_on_where_it_is_new(model, caplog):
    sr.train(tiny.config(), pl.concat([OLD, NEW]), start=model)
    assert "180 pages are skipped" in caplog.text
    assert "trained on 180 of these pages" in notes(evaluate_log(model.internal, OLD))[-2]


def test_seen_pages_whose_labels_have_changed_much_are_refused(start):
    with pytest.raises(sr.SlaterankError, match="--from a model that has not seen them"):
        sr.train(tiny.config(*DAILY), OLD.with_columns(order="click"), start=start)
