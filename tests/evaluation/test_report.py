import re

import polars as pl

from slaterank.evaluation.evaluate import Question, evaluate_log
from slaterank.evaluation.report import write_report
from tests import tiny


def test_the_report_is_self_contained_and_users_text_stays_text(model, tmp_path):
    log = tiny.log(60, seed=1).with_columns(pl.col("country").replace({"NA": "<script>x</script>", "TH": "ไทย 中国"}))
    ranker = model.internal
    write_report(tmp_path / "r.html", ranker, "my-model", evaluate_log(ranker, log, Question(ranker, by="country")))
    html = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;script&gt;x" in html and "<script" not in html and "ไทย 中国" in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}
    titles = re.findall("<h2>(\\w+)", html)
    assert titles == ["Verdict", "Position", "Trading", "Learning", "Calibration", "Metrics", "Slices", "What", "How"]
    assert html.split("log loss added")[1].split("<bdi>")[1].split("<")[0] in ("cross", "@relative")
