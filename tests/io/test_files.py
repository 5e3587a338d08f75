import csv
import gzip
import io
import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import slaterank as sr
from slaterank.config import Csv
from slaterank.io.cast import id_column, number_column, time_column
from slaterank.io.output import write_table
from slaterank.io.typed import TypedReader
from tests import tiny

LOG = tiny.log(6, seed=1)
TEXT = tiny.as_text(LOG).write_csv(quote_style="never")
HEADER, BODY = TEXT.split("\n", 1)
LINES = LOG.write_ndjson()
VARIANTS = {
    "bom.csv": "\ufeff" + TEXT,
    "crlf.csv": TEXT.replace("\n", "\r\n"),
    "cr.csv": TEXT.replace("\n", "\r"),
    "german.csv": TEXT.replace(",", ";").replace(".", ","),
    "tabs.tsv": TEXT.replace(",", "\t"),
    "tabs.csv": TEXT.replace(",", "\t"),
    "empty rows.csv": TEXT.replace("\n", "\n\n,,,\n"),
    "title.csv": "Impressions, week 3\n\n" + TEXT,
    "spaces.csv": TEXT.replace(",", " , "),
    "upper.CSV": HEADER.upper() + "\n" + BODY,
    "quoted.csv": tiny.as_text(LOG).write_csv(quote_style="always"),
    "trailing.csv": TEXT.replace("\n", ",\n"),
    "packed.csv.gz": TEXT,
    "bom.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "packed.jsonl.gz": LINES,
    "sparse.jsonl": "\n".join(
        json.dumps({k: v for k, v in json.loads(line).items() if v != []}) for line in LINES.splitlines()
    ),
}


def numbers(path, text, **options):
    path.write_text(text)
    return pl.concat(TypedReader(path, [id_column("id"), number_column("x")], Csv(**options)))["number:x"].to_list()


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_equals_the_clean_one(model, tmp_path, name):
    data = VARIANTS[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    found = model.predict(tmp_path / name)
    expected = model.predict(LOG)
    assert found["page"].equals(expected["page"])
    assert_array_equal(tiny.scores(found), tiny.scores(expected))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"", "has no rows"),
        ("a.csv", HEADER.encode(), "has no rows"),
        ("a.parquet", b"PAR1" + bytes(99), "truncated"),
        ("a.csv.gz", gzip.compress(TEXT.encode())[:-30], "truncated"),
        ("a.csv", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.csv", TEXT.replace("p1-", "é").encode("latin-1"), "not UTF-8"),
        ("a.csv", (TEXT + "p9,1\n").encode(), "2 cells under a header"),
        ("a.csv", (TEXT + "Total" + ",1" * HEADER.count(",")).encode(), "totals"),
        ("a.jsonl", LINES.encode()[:-9], f"line {len(LOG)}"),
        ("a.xlsx", b"PK", "unknown format"),
    ],
)
def test_a_broken_file_is_named(model, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(sr.SlaterankError, match=f"{name}.*{message}"):
        model.predict(tmp_path / name)


@pytest.mark.parametrize(
    ("cell", "key", "settings"),
    [("1,234", "decimal", {",": 1.234, ".": 1234}), ("01/02/1970", "date_format", {"%d/%m/%Y": 31, "%m/%d/%Y": 1})],
)
def test_an_ambiguous_cell_names_what_settles_it(tmp_path, cell, key, settings):
    with pytest.raises(sr.SlaterankError, match=f"ambiguous.*data.csv.{key}"):
        numbers(tmp_path / "a.csv", f"id;x\n1;{cell}")
    for setting, value in settings.items():
        assert numbers(tmp_path / "a.csv", f"id;x\n1;{cell}", **{key: setting}) == [value]


def test_other_cells_of_the_file_can_settle_it(tmp_path):
    assert numbers(tmp_path / "a.csv", "id;x\n1;1,234\n2;0,5") == [1.234, 0.5]
    assert numbers(tmp_path / "a.csv", "id;x\n1;01/02/1970\n2;13/01/1970") == [31, 12]


@given(
    st.lists(
        st.tuples(
            st.text('ab ,;"\t\n新0', min_size=1).map(lambda text: f"x{text}x"),
            st.floats(allow_nan=False, allow_infinity=False, width=32),
        ),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("id", "x"), *rows])
    (path := tmp_path_factory.mktemp("csv") / "a.csv").write_bytes(text.getvalue().encode())
    assert pl.concat(TypedReader(path, [id_column("id"), number_column("x")], Csv())).rows() == rows


def test_text_written_to_a_spreadsheet_stays_text(tmp_path):
    write_table([pl.DataFrame({"item": ["=1+1", "@x", "-5", "a"]})], tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().split() == ["item", "'=1+1", "'@x", "-5", "a"]


@pytest.mark.parametrize("cells", [["1.250", "2,5"], ["2,5", "1.250"]])
def test_the_order_of_rows_and_files_does_not_change_how_a_number_is_read(tmp_path, cells):
    assert sorted(numbers(tmp_path / "a.csv", f"id;x\n1;{cells[0]}\n2;{cells[1]}")) == [2.5, 1250]
    for name, cell in zip("ab", cells, strict=True):
        (tmp_path / f"{name}.csv").write_text(f"id;x\n1;{cell}")
    found = pl.concat(TypedReader(tmp_path, [id_column("id"), number_column("x")], Csv()))
    assert sorted(found["number:x"]) == [2.5, 1250]


def test_a_stray_comma_or_a_currency_sign_changes_no_other_number(tmp_path):
    assert numbers(tmp_path / "a.csv", "id;x\n1;9.125\n2;19.99\n3;2,5\n4;$7.50") == [9.125, 19.99, 2.5, 7.5]


def test_json_numbers_are_not_read_as_text(tmp_path):
    assert numbers(tmp_path / "a.jsonl", '{"id": 1, "x": 10}\n{"id": 2, "x": 9.125}', decimal=",") == [10, 9.125]


def test_a_stray_quote_does_not_swallow_rows(tmp_path):
    with pytest.raises(sr.SlaterankError, match="line 2: a quote is opened"):
        numbers(tmp_path / "a.csv", 'id,title,x\n1,"Best tv,1\n2,radio,2\n3,screen 27",3')
    assert numbers(tmp_path / "a.csv", 'id,title,x\n1,"two\nlines, really",1') == [1]


@pytest.mark.parametrize(
    "time", [20_454, 20260101, 2026010112, 20260101120000, 1767268800, 1767268800_000, "2026-01-01T19:00+07:00"]
)
def test_times_in_any_unit(time):
    (frame,) = TypedReader(pl.DataFrame({"t": [time]}), [time_column("t")], Csv())
    assert frame.item() in (20_454, 20_454.5)


def test_a_time_of_unknown_unit_is_refused():
    with pytest.raises(sr.SlaterankError, match="999999 is not a time"):
        list(TypedReader(pl.DataFrame({"t": [999_999]}), [time_column("t")], Csv()))
