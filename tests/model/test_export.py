import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.decoding.onnx_backend import OnnxBackend
from slaterank.model import export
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


def test_an_exported_folder_equals_the_trained_one(model, exported):
    loaded = sr.load(exported)
    assert_frame_equal(loaded.predict(LOG), model.predict(LOG), abs_tol=1e-5)
    for search in ({}, {"beam": 2, "page_size": 4}, {"shortlist": 3}):
        assert_frame_equal(loaded.rank(LOG, **search), model.rank(LOG, **search), abs_tol=1e-5)


def test_an_exported_folder_needs_no_torch_and_a_trained_one_says_that_it_does(exported, folder, tmp_path):
    LOG.write_parquet(tmp_path / "log.parquet")
    done = tiny.python("-c", WITHOUT_TORCH, exported, tmp_path / "log.parquet", folder)
    assert done.stdout.split() == [str(len(LOG)), str(len(LOG)), "13"], done.stderr
    assert done.returncode == 2 and "needs torch" in done.stderr


def test_int8_is_close_and_ignores_batch_company(model, exported, monkeypatch):
    monkeypatch.setattr(export, "_SMALLEST_INT8", 256)
    small = export.export(sr.load(exported), int8=True)
    assert b"MatMulInteger" in small._parts.graphs["step"]
    assert_allclose(tiny.scores(small.predict(LOG)), tiny.scores(model.predict(LOG)), atol=0.05)
    assert pl.concat(map(small.rank, LOG.partition_by("page"))).equals(small.rank(LOG))


def test_the_self_check_catches_a_wrong_graph(folder, exported):
    model = sr.load(folder)
    with torch.no_grad():
        model._backend.network.head.trend += 0.01
    with pytest.raises(sr.SlaterankError, match="differ from PyTorch's"):
        export._check(model._backend, OnnxBackend(sr.load(exported)._parts.graphs, False), model._encoder.layout, False)


def test_an_exported_model_cannot_be_continued(exported):
    with pytest.raises(sr.SlaterankError, match="cannot be trained further"):
        sr.train(tiny.config(), LOG, start=sr.load(exported))
