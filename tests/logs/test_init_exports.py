"""What `init`, `train` and `rank` make of product feeds, judgements and warehouse logs."""

import polars as pl
import pytest

import slaterank as sr
from slaterank.config.rules import Rule
from tests import tiny

LOG = tiny.log(80).select("page", "item", "position", "user", "time", "quality", "click", "order")
FEED = tiny.as_text(tiny.catalogue().drop("vec")).with_columns(price=5.25 + pl.col("item"), stock=pl.lit("in_stock"))


def init(folder, log=LOG, items=None, **options):
    log.write_parquet(folder / "log.parquet")
    if items is not None:
        items.write_csv(folder / "items.csv")
        options["items"] = folder / "items.csv"
    return sr.init(folder / "log.parquet", folder / "c.yaml", **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    config = init(tmp_path_factory.mktemp("feed"), items=FEED)
    config.rank.rules = [Rule(column="tags", exclude=["u0"])]
    config.train.epochs = 1
    return config, sr.train(config)


@pytest.mark.parametrize(
    "column",
    [pl.format("{} USD", "price").alias("price"), pl.col("tags").str.replace("|", ", ", literal=True)],
    ids=["a currency code", "tags with commas"],
)
def test_a_feed_gives_the_same_config_and_pages(tmp_path, trained, column):
    config, model = trained
    assert init(tmp_path, items=FEED.with_columns(column)).groups == config.groups
    model.save(tmp_path / "model")
    page = sr.load(tmp_path / "model", tmp_path / "items.csv").rank(LOG)
    assert page.equals(model.rank(LOG)) and (page["item"] % 5 > 0).all()


def test_mixed_currencies_are_refused(tmp_path, trained, caplog):
    is_euro = pl.col("item") % 2 == 0
    mixed = FEED.with_columns(
        price=pl.format("{} {}", "price", pl.when(is_euro).then(pl.lit("EUR")).otherwise(pl.lit("USD")))
    )
    with pytest.raises(sr.SlaterankError, match="mixes the currencies EUR, USD"):
        init(tmp_path, items=mixed)
    trained[1].save(tmp_path / "model")
    with pytest.raises(sr.SlaterankError, match="another currency than the EUR"):
        sr.load(tmp_path / "model", mixed)

    def prepare_at(rate):
        log = LOG.with_columns(currency=is_euro.cast(str), price=(20 + pl.col("item")) * (1 + is_euro * (rate - 1)))
        sr.prepare(init(tmp_path, log), tmp_path / "prepared")

    prepare_at(1)
    assert "follows 'currency'" not in caplog.text
    with pytest.raises(sr.SlaterankError, match="The scale of 'price' follows 'currency'"):
        prepare_at(400)


def test_a_rule_that_no_item_matches_offers_the_nearest_value(tmp_path, trained, caplog):
    trained[1].save(tmp_path / "model")
    tiny.with_rank(tmp_path / "model", rules=[{"column": "stock", "exclude": ["out_of_stock"]}])
    sr.load(tmp_path / "model", FEED.with_columns(stock=pl.Series(["in stock", "out of stock"] * 20))).rank(LOG)
    assert "The nearest value is 'out of stock'" in caplog.text


def test_grades_as_words_are_listed_and_a_negative_grade_gains_nothing(tmp_path):
    judged = LOG.select("page", "item", "quality", rating=pl.col("click") + 2 * pl.col("order"))
    with pytest.raises(sr.SlaterankError, match=r"holds words: .*'Partial'.* numbers"):
        words = pl.col("rating").replace_strict({0: "Irrelevant", 1: "Partial", 3: "Exact"})
        init(tmp_path, judged.with_columns(words), labels=["rating"])
    junk = pl.when(pl.col("rating") + pl.col("item") % 9 == 0).then(-2).otherwise("rating").alias("rating")
    config = init(tmp_path, judged.with_columns(junk), labels=["rating"])
    assert config.gains == {"rating": {1: 1, 3: 7}}
    config.train.epochs = 1
    assert sr.train(config).predict(judged).equals(sr.train(config, judged).predict(judged))


def test_a_warehouse_log(cli, tmp_path):
    """It has unshown rows, ads in a fixed slot, a page number, the day beside the time, and what was paid."""
    shown = LOG.rename({"page": "request_id"}).with_columns(
        page_no=1, is_sponsored=pl.col("position") == 2, event_date=pl.col("time").dt.strftime("%Y%m%d").cast(int)
    )
    shown = shown.with_columns(price=5.0 + pl.col("item"), paid=pl.col("order") * (9.0 + pl.col("item")))
    unshown = shown.with_columns(pl.col("item") + 100, position=None, click=0, order=0, paid=0.0)
    pl.concat([shown, unshown], how="vertical_relaxed").write_parquet(log := tmp_path / "log.parquet")
    _, out, err = cli("init", log, "--out", tmp_path / "c.yaml")
    config = sr.Config.load(tmp_path / "c.yaml")
    assert (config.columns.page, config.columns.time, config.data.skip_unshown) == ("request_id", "time", True)
    assert "is_sponsored" in config.features and not {"paid", "event_date"} & config.features.keys()
    assert "--revenue paid" in out and f"{len(LOG):,} of the" in err
    assert (config.rank.competition, [check.metric for check in config.gate]) == ("auto", ["ndcg@10", "logloss"])
    err = cli("train", tmp_path / "c.yaml", "--out", tmp_path / "model", "--set", "train={epochs: 1, order: time}")[2]
    assert f"Training on {len(LOG):,} rows" in err


def test_before_a_launch_the_position_stands_in_for_the_upstream_rank(tmp_path):
    config = init(tmp_path, upstream_rank="upstream_rank", shuffled="shuffled")
    config.train.epochs = 1
    copied = LOG.with_columns(upstream_rank="position")
    assert config.gate[0].metric == "lift"
    assert sr.train(config).predict(copied).equals(sr.train(config, copied).predict(copied))
    with pytest.raises(sr.SlaterankError, match="no column 'upstream_rank'"):
        sr.train(config, LOG.with_columns(shuffled=True))


def test_init_takes_tables_in_memory():
    log = tiny.log(40).rename({"item": "item_id"})
    items = tiny.catalogue().rename({"item": "item_id"})
    config = sr.init(log.to_pandas(), items=items)
    assert config.data.train is None and "brand" in config.groups["item"]
    assert len(sr.train(config, log, items=items).rank(log)) == len(log)
