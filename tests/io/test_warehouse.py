"""Exports as warehouses write them give the scores of the clean table, or a clear error."""

import uuid
from datetime import datetime
from decimal import Decimal

import deltalake
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import slaterank as sr
from slaterank.config import Csv
from slaterank.io.cast import number_column, time_column
from slaterank.io.typed import TypedReader
from tests import tiny

LOG = tiny.log(8, seed=1).join(tiny.catalogue(), "item", maintain_order="left")
HALVES = [LOG.filter(pl.col("page") < "p1-4"), LOG.filter(pl.col("page") >= "p1-4")]


@pytest.fixture
def same(model):
    def check(source, expected=LOG):
        found, wanted = (tiny.scores(model.predict(own)) for own in (source, expected))
        assert_allclose(np.sort(found, axis=0), np.sort(wanted, axis=0), atol=1e-5)

    return check


def write(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.write_parquet(path)


@pytest.mark.parametrize("name", ["000000_0", "a.parquet.snappy", "part-0.c000.zstd", "20260101_abc"])
def test_a_parquet_part_is_read_whatever_its_name_and_unfinished_ones_are_not(same, tmp_path, name):
    write(tmp_path / "d" / name, HALVES[0])
    write(tmp_path / "d/z.parquet", HALVES[1])
    write(tmp_path / "d/_temporary/0/z.parquet", HALVES[1])
    (tmp_path / "d/_SUCCESS").touch()
    same(tmp_path / "d")
    same(tmp_path / "**/z.parquet", HALVES[1])


def test_linked_folders_are_followed_and_a_loop_ends(same, tmp_path):
    write(tmp_path / "elsewhere/a.parquet", HALVES[0])
    write(tmp_path / "log/b.parquet", HALVES[1])
    (tmp_path / "log/day").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to("../log")
    same(tmp_path / "log")


def test_a_delta_table_is_read_without_its_deleted_files_and_other_table_formats_are_refused(same, model, tmp_path):
    for frame in (HALVES[0], LOG):
        deltalake.write_deltalake(tmp_path / "delta", frame.to_arrow(), mode="overwrite", partition_by=["country"])
    same(tmp_path / "delta")
    for name, marker in (("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")):
        write(tmp_path / name / "data/a.parquet", LOG)
        write(tmp_path / name / marker, LOG[:0])
        with pytest.raises(sr.SlaterankError, match=f"{name} table"):
            model.predict(tmp_path / name)


def test_hives_null_partition_and_json_nulls_that_are_left_out_are_missing(same, tmp_path):
    for half, country in zip(HALVES, ("TH", "__HIVE_DEFAULT_PARTITION__"), strict=True):
        write(tmp_path / f"hive/country={country}/a.parquet", half.drop("country"))
    same(tmp_path / "hive", LOG.with_columns(country=pl.when(pl.col("page") < "p1-4").then(pl.lit("TH"))))
    HALVES[0].write_ndjson(tmp_path / "a.jsonl")
    HALVES[1].drop("age").write_ndjson(tmp_path / "b.jsonl")
    same(tmp_path / "*.jsonl", LOG.with_columns(age=pl.when(pl.col("page") < "p1-4").then("age")))


def spark_vector(at, values):
    return (
        {"type": 1, "size": None, "indices": None, "values": values}
        if at % 2
        else {"type": 0, "size": 3, "indices": [0, 1, 2], "values": values}
    )


TYPES = {
    "uuid": ("page", lambda cells: pa.array([uuid.uuid5(uuid.NAMESPACE_OID, cell).bytes for cell in cells], pa.uuid())),
    "bytes": ("brand", lambda cells: pa.array([cell.encode() for cell in cells])),
    "decimal id": ("item", lambda cells: pa.array(map(Decimal, cells), pa.decimal128(20, 9))),
    "decimal256": ("price", lambda cells: pa.array(map(Decimal, cells), pa.decimal256(76, 38))),
    "spark vector": ("vec", lambda cells: pa.array([spark_vector(*pair) for pair in enumerate(cells)])),
    **{
        f"joined by {mark!r}": (
            "before",
            lambda cells, mark=mark: pa.array(mark.join(map(str, cell)) for cell in cells),
        )
        for mark in " ;,^"
    },
    "numpy scalars": ("before", lambda cells: pa.array(str(list(np.array(cell, np.int32))) for cell in cells)),
}


@pytest.mark.parametrize("case", TYPES)
def test_a_column_in_a_warehouses_own_type(same, tmp_path, case):
    (name, convert) = TYPES[case]
    table = LOG.to_arrow()
    pq.write_table(table.drop_columns(name).append_column(name, convert(LOG[name].to_list())), tmp_path / "a.parquet")
    same(tmp_path / "a.parquet")


def test_a_tag_or_an_id_with_a_space_stays_one_value(tmp_path):
    log = tiny.log(40).with_columns(item=pl.format("shoe {}", "item"), tags=pl.lit("New York"), before=pl.lit("shoe 1"))
    model = sr.train(tiny.config("groups={g: {item: category, tags: tags, before: history}}", "train.epochs=1"), log)
    assert model.internal.encoder.features.declared["tags"].vocabulary.table["id"].to_pylist() == ["New York"]
    assert model.predict(log).equals(model.predict(log.with_columns(before=pl.lit(["shoe 1"]))))


@pytest.mark.parametrize(
    ("text", "message"), [('"[1 2 ... 3]"', "row 1.*'before'.*cut short"), (r'"[\"1\", \"2\"]"', "backslash")]
)
def test_a_list_that_was_saved_wrongly_is_named(model, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(f"page,item,position,country,age,price,quality,before\np,1,1,TH,3,1,1,{text}\n")
    with pytest.raises(sr.SlaterankError, match=message):
        model.predict(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("cell", "date_format"),
    [("1/13/2026 12:00:00 PM", None), ("2026-01-13 19:00:00.000 +0700", None), ("26011312", "%y%m%d%H")],
)
def test_times_as_warehouses_spell_them(tmp_path, cell, date_format):
    (tmp_path / "a.csv").write_text(f"id,t\n1,{cell}\n")
    assert (
        pl.concat(TypedReader(tmp_path / "a.csv", [time_column("t")], Csv(date_format=date_format))).item() == 20_466.5
    )


def test_a_fixed_offset_and_sparks_year_9999(tmp_path):
    columns = {
        "t": pa.array([datetime(2026, 1, 13, 12)], pa.timestamp("us")).cast(pa.timestamp("us", "+05:30")),
        "until": pa.array([datetime(9999, 12, 31)], pa.timestamp("us")),
    }
    for is_int96 in (False, True):
        pq.write_table(pa.table(columns), tmp_path / "a.parquet", use_deprecated_int96_timestamps=is_int96)
        (frame,) = TypedReader(tmp_path / "a.parquet", [time_column("t"), number_column("until")], Csv())
        assert frame.row(0) == (20_466.5, (datetime(9999, 12, 31) - datetime(1970, 1, 1)).days)
