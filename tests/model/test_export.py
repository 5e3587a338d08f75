import onnx
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.decoding.native import library as native_library
from slaterank.model import export
from slaterank.model.export_check import check_export
from tests import tiny

LOG = tiny.log(20, seed=1, size=(1, 30))
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxscript", "matplotlib"]))  # importing one now fails
import slaterank as sr
from slaterank.serving.run import Settings, create_app
from pathlib import Path
model = sr.load(sys.argv[1])
print(len(model.rank(sys.argv[2])), len(model.predict(sys.argv[2])), len(sr.evaluate(model, sys.argv[2])))
create_app(Settings(Path(sys.argv[1])))
from slaterank.cli import main
sys.argv = ["slaterank", "rank", sys.argv[3], sys.argv[2], "--out", sys.argv[2] + ".csv"]
main()
"""


@pytest.mark.slow
def test_an_exported_folder_equals_the_trained_one_and_holds_each_id_table_once(model, real_tracing, tmp_path):
    tiny.exported(model).save(tmp_path)
    loaded = sr.load(tmp_path)
    for table in loaded.internal.export.tables.values():
        holders = [file.name for file in tmp_path.iterdir() if table[-1].tobytes() in file.read_bytes()]
        assert holders == ["tables.safetensors"]
    graph = onnx.load_from_string(bytes(loaded.internal.export.graphs["tower"])).graph
    weights = {tensor.name for tensor in graph.initializer}
    assert all(node.input[1] in weights for node in graph.node if node.op_type == "Gemm")  # so all can be quantised
    assert_frame_equal(loaded.predict(LOG), model.predict(LOG), abs_tol=1e-5)
    for search in ({}, {"beam": 2, "page_size": 4}, {"shortlist": 3}):
        assert_frame_equal(loaded.rank(LOG, **search), model.rank(LOG, **search), abs_tol=1e-5)


def test_an_exported_folder_needs_no_torch_and_a_trained_one_says_that_it_does(exported, folder, tmp_path):
    LOG.write_parquet(tmp_path / "log.parquet")
    done = tiny.python("-c", WITHOUT_TORCH, exported, tmp_path / "log.parquet", folder)
    assert done.stdout.split() == [str(len(LOG)), str(len(LOG)), "13"], done.stderr
    assert done.returncode == 2 and "needs torch" in done.stderr


@pytest.mark.parametrize("native", ["0", "1"])
def test_int8_is_close_and_ignores_batch_company(model, exported, monkeypatch, native):
    monkeypatch.setenv("SLATERANK_NATIVE", native)
    monkeypatch.setattr(export, "SMALLEST_INT8", 256)
    small = tiny.exported(sr.load(exported), int8=True)
    assert b"MatMulInteger" in small.internal.export.graphs["step"]
    assert small.internal.scorer.backend.name.startswith("native") == (native == "1" and native_library.is_available())
    assert_allclose(tiny.scores(small.predict(LOG)), tiny.scores(model.predict(LOG)), atol=0.05)
    alone = pl.concat(map(small.rank, LOG.partition_by("page")))
    assert_frame_equal(alone, small.rank(LOG), check_exact=native == "0", rel_tol=1e-6, abs_tol=0)


def test_the_self_check_catches_a_wrong_graph(folder, exported):
    ranker = sr.load(folder).internal
    with torch.no_grad():
        ranker.scorer.backend.network.head.bias += 0.01
    with pytest.raises(sr.SlaterankError, match="differ from PyTorch's"):
        check_export(ranker, sr.load(exported).internal)


def test_the_int8_check_refuses_a_model_that_always_says_zero_where_clicks_are_rare(folder):
    rare, silent = (sr.load(folder).internal for _ in range(2))
    silent.record.int8 = True
    with torch.no_grad():
        rare.scorer.backend.network.head.bias -= 8
        silent.scorer.backend.network.head.bias -= 25
    assert tiny.scores(sr.Model(rare).predict(LOG)).max() < 0.01
    with pytest.raises(sr.SlaterankError, match="Export without --int8"):
        check_export(rare, silent)


def test_export_keeps_the_rules_that_were_edited_in_the_served_folder(cli, exported, served):
    rules = [{"column": "brand", "exclude": ["b1"]}]
    code, _, err = cli("export", exported, "--out", tiny.with_rank(served, rules=rules))
    assert code == 0 and "Kept what was edited" in err and "rank.rules" in err
    cli("export", exported, "--out", served)
    assert sr.load(served).config.rank.model_dump()["rules"] == rules


def test_an_exported_model_cannot_be_continued(exported):
    with pytest.raises(sr.SlaterankError, match="cannot be trained further"):
        sr.train(tiny.config(), LOG, start=sr.load(exported))
