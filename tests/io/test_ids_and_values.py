import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import slaterank as sr
from tests import tiny

LOG = tiny.log(12, seed=1)


def train(log, *overrides, items=None):
    return sr.train(tiny.config("train.epochs=1", *overrides), log, items=tiny.catalogue() if items is None else items)


def with_cell(frame, name, row, value):
    cells = frame[name].to_list()
    cells[row] = value
    return frame.with_columns(pl.Series(name, cells, strict=False))


def test_unseen_ids_get_finite_scores_and_are_counted(model, caplog):
    assert np.isfinite(
        tiny.scores(model.predict(LOG.with_columns(item=pl.col("item") + 100, country=pl.lit("new"))))
    ).all()
    assert f"item {len(LOG)}, country {len(LOG)}" in caplog.text
    assert f"{len(LOG)} rows have an unknown item, with no row in the catalogue" in caplog.text


@pytest.mark.parametrize(
    "types", [[pl.String], [pl.Float64], [pl.Float32], [pl.Float64, pl.String], [pl.String, pl.Categorical]]
)
def test_an_id_is_the_same_in_any_type(model, types):
    items = LOG["item"]
    for dtype in types:
        items = items.cast(dtype)
    assert_array_equal(tiny.scores(model.predict(LOG.with_columns(items))), tiny.scores(model.predict(LOG)))


@pytest.mark.parametrize("ids", [["007", "7"], [9007199254740992, 9007199254740993]])
def test_near_ids_stay_distinct_and_come_back_as_given(model, tmp_path, ids):
    page = LOG.head(2).with_columns(item=pl.Series(ids))
    tiny.as_text(page).write_csv(tmp_path / "a.csv")
    page.write_ndjson(tmp_path / "a.jsonl")
    assert sorted(model.rank(tmp_path / "a.csv")["item"]) == sorted(map(str, ids))
    assert sorted(model.rank(tmp_path / "a.jsonl")["item"]) == sorted(model.rank(page)["item"]) == ids


def test_odd_names_and_values_are_ordinary(cli, tmp_path):
    names = {"country": "国家", "age": "a.b", "quality": "type", "page": "^x$", "item": "*", "click": "คลิก"}
    log = tiny.as_text(tiny.log(40)).with_columns(pl.col("country").replace("VN", "Việt Nam"))
    log = pl.DataFrame({names.get(series.name, series.name): series for series in log})
    log.write_csv(tmp_path / "log[1].csv")
    groups = {"用户": {"国家": "category", "a.b": "number"}, "type": {"type": "number", "*": "category"}}
    config = sr.Config(
        columns={"page": "^x$", "item": "*"}, labels=["คลิก"], groups=groups, model={"width": 8}, train={"epochs": 1}
    )
    sr.train(config, tmp_path / "log[1].csv").save(tmp_path / "model")
    model = sr.load(tmp_path / "model")
    assert set(model.internal.encoder.features.declared["国家"].vocabulary.table["id"].to_pylist()) == {
        "NA",
        "TH",
        "Việt Nam",
    }
    assert model.rank(log).columns == ["^x$", "*", "rank", "value", "p_คลิก"]
    assert cli("predict", tmp_path / "model", tmp_path / "log[1].csv", "--out", tmp_path / "p.csv")[0] == 0
    assert len(sr.evaluate(model, log, by="国家")) == 4 * 6


def test_a_catalogue_may_repeat_an_item_only_with_the_same_values():
    items = tiny.catalogue()
    train(LOG, items=pl.concat([items, items[3]]))
    with pytest.raises(sr.SlaterankError, match="item '3' is listed twice"):
        train(LOG, items=pl.concat([items, items[3].with_columns(brand=pl.lit("other"))]))


def test_null_nan_and_infinity_are_all_missing(model):
    null, *others, zero = (
        tiny.scores(model.predict(with_cell(LOG, "quality", 0, v))) for v in (None, np.nan, np.inf, -np.inf, 0.0)
    )
    for other in others:
        assert_array_equal(other, null)
    assert not np.allclose(zero, null)


def test_extreme_constant_and_empty_columns_train_and_score():
    log = with_cell(with_cell(tiny.log(40), "quality", 0, 1e300), "quality", 1, -1e30).with_columns(
        price=-3, age=None, country=None, before=None
    )
    model = train(log, items=tiny.catalogue().with_columns(vec=None, tags=None))
    for scored in (log, LOG.join(tiny.catalogue(), "item")):
        assert np.isfinite(tiny.scores(model.rank(scored))).all()


def test_a_bad_price_late_in_a_file_is_named(model, tmp_path):
    log = tiny.as_text(LOG.head(1)).drop("page").join(pl.DataFrame({"page": range(50_000)}), how="cross")
    with_cell(log.cast({"price": pl.String}), "price", 49_999, "abc").write_csv(tmp_path / "log.csv")
    with pytest.raises(sr.SlaterankError, match=r"log.csv, row 50,000 .*column 'price': 'abc' is not a number"):
        model.predict(tmp_path / "log.csv")


def test_an_item_without_a_good_price_is_placed_at_no_value_and_counted(model, caplog):
    ranked = model.rank(with_cell(with_cell(LOG, "price", 0, None), "price", 1, -2.0))
    assert len(ranked) == len(LOG)
    assert sorted(ranked.filter(pl.col("value") == 0)["item"]) == sorted(LOG["item"][:2])
    assert "2 rows have a missing or negative price" in caplog.text


def test_a_long_history_uses_its_latest_ids(model):
    def scored(history):
        return tiny.scores(model.predict(LOG.with_columns(before=pl.lit(history, pl.List(pl.Int64)))))

    assert_array_equal(scored([9] * 9_994 + [1, 2, 3, 4, 5, 6]), scored([1, 2, 3, 4, 5, 6]))
    assert_array_equal(scored(None), scored([]))
    with pytest.raises(sr.SlaterankError, match="100,001 ids, over the limit"):
        scored([1] * 100_001)


@pytest.mark.parametrize(
    "write", [json.dumps, str, lambda cell: "|".join(map(str, cell)), lambda cell: str(np.array(cell))]
)
def test_lists_in_csv_cells_equal_parquet_lists(model, tmp_path, write):
    log = LOG.join(tiny.catalogue(), "item", maintain_order="left")
    log.with_columns(pl.Series(name, map(write, log[name].to_list())) for name in ("before", "tags", "vec")).write_csv(
        tmp_path / "a.csv"
    )
    assert_allclose(tiny.scores(model.predict(tmp_path / "a.csv")), tiny.scores(model.predict(LOG)), atol=1e-6)


@pytest.mark.parametrize(
    ("length", "message"), [(2, "has length 2, but this vector has length 3"), (8_193, "over the limit")]
)
def test_a_vector_of_the_wrong_length_is_named(model, length, message):
    with pytest.raises(sr.SlaterankError, match=f"column 'vec'.*{message}"):
        model.predict(LOG.with_columns(vec=pl.lit([0.5] * length)))


@pytest.mark.parametrize("label", [pl.col("click") > 0, (pl.col("click") > 0).cast(pl.String), pl.col("click") * 3.0])
def test_labels_in_any_form(model, label):
    assert sr.evaluate(model, LOG.with_columns(click=label)).equals(sr.evaluate(model, LOG))


def test_an_order_implies_its_click_and_is_counted(model, caplog):
    assert sr.evaluate(model, LOG.with_columns(click=pl.col("click") - pl.col("order"))).equals(sr.evaluate(model, LOG))
    assert f"{LOG['order'].sum()} rows have a later label" in caplog.text


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (with_cell(LOG, "order", 2, None), "row 3, column 'order': the value is missing"),
        (with_cell(LOG, "order", 2, -1), "row 3, column 'order': -1 is negative"),
        (LOG.with_columns(order=0), "'order' has no positive"),
    ],
)
def test_a_bad_label_is_named(log, message):
    with pytest.raises(sr.SlaterankError, match=message):
        train(log)


def test_an_absent_column_is_named_with_the_nearest(model):
    with pytest.raises(sr.SlaterankError, match=r"no column 'quality'. Did you mean 'qualty'\?"):
        model.rank(LOG.rename({"quality": "qualty"}))


@pytest.mark.parametrize(
    "convert", [pl.DataFrame.to_arrow, pl.DataFrame.to_pandas, lambda frame: pd.DataFrame(frame.to_dicts())]
)
def test_arrow_and_pandas_tables(model, convert):
    assert model.rank(convert(LOG)).equals(model.rank(LOG))


def test_a_vector_of_another_length_in_validation_is_named():
    with pytest.raises(sr.SlaterankError, match="has length 2, but this vector has length 3"):
        sr.train(tiny.config(), LOG.join(tiny.catalogue(), "item"), LOG.with_columns(brand=1, tags=1, vec=[0.5, 1.5]))
