"""The compiled decoder against ONNX Runtime, on a network whose every part matters."""

import platform
import shutil
from dataclasses import replace

import numpy as np
import pytest

import slaterank as sr
from slaterank.decoding import native_library
from slaterank.decoding.native_backend import NativeBackend
from tests import tiny


@pytest.mark.skipif(not shutil.which("cc") or platform.machine() != "x86_64", reason="It needs a compiler and x86")
@pytest.mark.parametrize(
    "options", [["width=72", "heads=3"], ["width=16", "gates=[out, k]", "residual=false", "layers=3"]]
)
def test_every_kernel_gives_the_logits_of_onnx_runtime(monkeypatch, options):
    ranker = sr.train(
        tiny.config("train.epochs=1", *(f"model.{own}" for own in options)), tiny.log(40), items=tiny.catalogue()
    ).internal
    rng = np.random.default_rng(0)
    weights = {
        name: own + rng.normal(0, 0.6 / np.sqrt(own.shape[-1]), own.shape).astype(np.float32)
        if name.startswith(("decoder.", "head.", "relations."))
        else own
        for name, own in ranker.training.weights.items()
    }
    exact = tiny.exported(sr.Model(replace(ranker, training=replace(ranker.training, weights=weights)))).internal
    reference, rows = exact.scorer.backend, np.arange(30)[None]
    states = reference.encode(ranker.sample.take(rows[0]))
    expected = reference.shown(states, rows)
    assert native_library.is_available()
    for kernel in range(1, native_library.best_kernel() + 1):
        monkeypatch.setattr(native_library, "best_kernel", lambda kernel=kernel: kernel)
        found = NativeBackend(exact.encoder.layout, exact.graphs, exact.decoder_weights).shown(states, rows)
        assert np.abs(found - expected).mean() < 0.04 * expected.std(axis=1).mean()
