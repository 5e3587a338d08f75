import numpy as np
import polars as pl
import pytest

import slaterank as sr
from tests import tiny

LOG = tiny.log(120)
WRITERS = {
    "parquet": pl.DataFrame.write_parquet,
    "jsonl": pl.DataFrame.write_ndjson,
    "csv": lambda f, p: tiny.as_text(f).write_csv(p),
}


@pytest.fixture
def init(cli, tmp_path):
    def run(log, *flags, suffix="parquet"):
        WRITERS[suffix](log, tmp_path / f"log.{suffix}")
        code, out, err = cli("init", tmp_path / f"log.{suffix}", "--out", tmp_path / "config.yaml", *flags)
        assert not code, err
        return sr.Config.load(tmp_path / "config.yaml", ["train.epochs=1"]), out + err

    return run


@pytest.mark.parametrize("suffix", WRITERS)
def test_roles_kinds_and_groups_are_found_and_train(init, tmp_path, suffix):
    WRITERS[suffix](tiny.catalogue(), tmp_path / f"items.{suffix}")
    config, _ = init(LOG, "--items", tmp_path / f"items.{suffix}", suffix=suffix)
    roles = ("page", "item", "position", "user", "time", "price")
    assert config.columns.model_dump(exclude_none=True) == {role: role for role in roles}
    assert config.labels == ["click", "order"]
    assert {group: {name: spec.kind for name, spec in members.items()} for group, members in config.groups.items()} == {
        "user": {"country": "category", "age": "number"},
        "item": {"item": "category", "price": "number", "brand": "category", "tags": "tags"},
        "cross": {"quality": "number"},
        "behaviour": {"before": "history"},
        "vectors": {"vec": "vector"},
    }
    assert len(sr.train(config).rank(LOG)) == len(LOG)


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        (pl.when(pl.col("order") > 0).then("price"), "only after the outcome"),
        (pl.col("click") * (pl.col("age") + 1) - 1, "only after the outcome"),
        (pl.col("order").sum().over("page"), "only after the outcome"),
        (pl.col("position") - 1, "a copy of the position"),
        (1 / (pl.col("position") + 1).log(), "a copy of the position"),
        (pl.col("position") + pl.col("age"), "a copy of the position"),
        (pl.int_range(pl.len()), "numbers the rows"),
        (pl.format("s-{}", "page"), "every page has its own value"),
        (pl.lit("same"), "the same value"),
    ],
)
def test_a_column_is_left_out_with_its_reason(init, column, reason):
    config, said = init(LOG.with_columns(extra=column))
    assert "extra" not in config.features
    assert reason in next(line for line in said.splitlines() if line.startswith("Left out extra"))


def test_free_text_is_a_feature(init):
    assert (
        init(LOG.with_columns(extra=pl.format("a fine film of {} {}", "item", "age")))[0].features["extra"].kind
        == "text"
    )


def test_a_score_that_the_page_was_sorted_by_stays(init):
    assert "quality" in init(LOG.with_columns(position=pl.col("quality").rank("ordinal").over("page")))[0].features


def test_numbers_only_with_other_names_and_no_position(init):
    noise = {f"f{at}": np.random.default_rng(at).normal(size=len(LOG)) for at in range(20)}
    log = pl.DataFrame(
        {
            "qid": LOG["page"],
            "docId": LOG["item"],
            "no": LOG["quality"],
            "a: b": LOG["age"],
            **noise,
            "relevance": 2 * LOG["click"],
        }
    )
    config, _ = init(log, suffix="csv")
    assert (config.columns.page, config.columns.item, config.labels) == ("qid", "docId", ["relevance"])
    assert {"no", "a: b", *noise} <= config.features.keys()
    assert len(sr.train(config).rank(log)) == len(log)


def test_one_bad_cell_does_not_make_a_number_a_category(init):
    log = LOG.with_columns(pl.col("quality").cast(pl.String).first().over(pl.int_range(pl.len())))
    config, said = init(pl.concat([log, log.tail(1).with_columns(quality=pl.lit("abc"))]), suffix="csv")
    assert config.features["quality"].kind == "number"
    assert "'abc' is not a number" in said


def test_flags_name_what_cannot_be_guessed_and_an_edited_config_is_kept(init, cli, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    config, _ = init(LOG.rename({"page": "seite", "click": "klick"}), "--page", "seite", "--label", "klick")
    assert (config.columns.page, config.labels) == ("seite", ["klick"])
    assert (tmp_path / "config.yaml.1.bak").read_text() == "mine"
    code, _, err = cli("init", tmp_path / "log.parquet", "--out", tmp_path / "other.yaml")
    assert code == 2 and "--page" in err


def test_a_position_is_found_by_its_values_and_a_sales_count_is_no_label(init):
    config, said = init(LOG.rename({"position": "platz"}).drop("order", "time").with_columns(sold=pl.col("item")))
    assert (config.columns.position, config.labels) == ("platz", ["click"])
    assert "Not found, and optional: --time" in said


def test_an_outcome_that_is_not_a_label_is_no_feature(init):
    assert "click" not in init(LOG, "--label", "order")[0].features


@pytest.mark.parametrize(
    ("log", "warning"),
    [
        (LOG.with_columns(page=pl.format("{} {}", "country", pl.col("time").dt.day())), "positions repeat on"),
        (LOG.with_columns(page=pl.int_range(pl.len())), "every page has one row"),
        (LOG.with_columns(position=(-pl.col("click")).rank("ordinal").over("page")), "gives it away"),
        (LOG.with_columns(position=pl.col("position").cast(pl.String).replace("3", "(not set)")), "lack a position"),
    ],
)
def test_init_and_train_warn_of_a_log_that_would_teach_the_wrong_thing(init, caplog, log, warning):
    config, said = init(log, suffix="csv")
    sr.train(config)
    assert warning in said and warning in caplog.text and config.columns.position == "position"


def test_a_url_is_not_taken_for_the_page_and_a_running_position_is_found(init):
    log = LOG.rename({"page": "query_id", "position": "showPos"}).with_columns(page_id=pl.format("/shop/{}", "country"))
    config, _ = init(log.with_columns(pl.col("showPos") + 10 * (pl.col("age") % 2)))
    assert (config.columns.page, config.columns.position) == ("query_id", "showPos")


@pytest.mark.parametrize(
    ("name", "values", "gains"),
    [
        ("relevance", pl.col("item") % 4, {1: 1, 2: 3, 3: 7}),
        ("rating", pl.col("item") % 5 + 1, {2: 1, 3: 3, 4: 7, 5: 15}),
        ("clicks", pl.col("click") * (pl.col("item") % 3 + 1), None),
    ],
)
def test_grades_and_stars_get_gains_and_counts_do_not(init, name, values, gains):
    config, _ = init(LOG.with_columns(values.alias(name)).drop("click", "order"), "--label", name)
    assert config.gains.get(name) == gains


def test_sparse_numbers_joined_histories_and_the_upstream_ranker_are_recognised(init):
    log = LOG.with_columns(
        pl.col("before").cast(pl.List(pl.String)).list.join(" "),
        gap=pl.when(pl.col("item") < 6).then(pl.col("quality") * 3),
        upstream_rank="position",
        upstream_score=pl.col("quality") * 2,
        watched=pl.col("click") * 7_000 + pl.col("item") * 100,
    )
    config, said = init(log, suffix="csv")
    assert (config.features["gap"].kind, config.features["before"].kind) == ("number", "history")
    assert config.columns.upstream_rank == "upstream_rank" and set(config.groups["upstream"]) == {
        "upstream_rank",
        "upstream_score",
    }
    assert "Left out watched" in said and "--upstream-rank upstream_rank" in init(LOG)[1]


def test_page_ids_that_start_again_each_day_are_refused(init):
    with pytest.raises(sr.SlaterankError, match="seem to start again each day"):
        sr.train(init(LOG.with_columns(page="user"))[0])


def test_init_finds_the_product_and_leaves_out_the_catalogues_outcomes(tmp_path):
    log = LOG.with_columns(body=pl.format("a long {} fit", pl.col("item") % 6)).rename({"item": "variant_id"})
    items = pl.DataFrame({"variant_id": range(40)}).with_columns(
        product_id=pl.col("variant_id") // 3,
        units_sold=pl.col("variant_id") ** 2 * 7 % 31,
        weight=pl.col("variant_id") % 7 / 2,
    )
    config = sr.init(log, items=items)
    assert (config.columns.item, config.columns.product) == ("variant_id", "product_id")
    assert (config.features["product_id"].kind, config.features["body"].kind) == ("category", "category")
    assert "weight" in config.features and "units_sold" not in config.features
    assert (config.events["click"].history, config.events["order"].window) == ("before", "24h")
