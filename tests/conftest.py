import io
import logging
import shutil
from unittest.mock import patch

import pytest
from hypothesis import settings

import slaterank as sr
from tests import tiny
from tests.services import bucket, redis_server, requests, store  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOWEST_FILES = ("test_readme.py", "test_daily.py", "test_combinations.py")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that one worker is not left to finish them alone."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def unflatten(x, axis, sizes):
    """The older exporter would freeze the other sizes."""
    axis %= x.ndim
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def trace_quickly(call, ports, outputs, dynamic_axes):
    """The same network through PyTorch's older exporter, which takes a twentieth of the time."""
    import onnx
    import torch

    axes = {name: list(range(dynamic_axes)) for name in ports}
    arguments = (list(ports.values()),)
    names = {"input_names": list(ports), "output_names": outputs}
    weights_as_inputs = {"export_params": False, "do_constant_folding": False}
    with patch.object(torch.Tensor, "unflatten", unflatten):
        torch.onnx.export(
            call, arguments, file := io.BytesIO(), dynamic_axes=axes, dynamo=False, **names, **weights_as_inputs
        )
    proto = onnx.load_from_string(file.getvalue())
    for node in proto.graph.node:
        if node.op_type == "Reshape":  # or the empty cache's size of 0 would mean "as before"
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("allowzero", 1))
    return proto.SerializeToString()


@pytest.fixture(scope="session", autouse=True)
def quick_tracing():
    """Most tests only need some exported model. Those of the export itself ask for `real_tracing`."""
    from slaterank.model import tracing

    shipped = tracing._graph
    with patch.object(tracing, "_graph", trace_quickly):
        yield shipped


@pytest.fixture
def real_tracing(quick_tracing, monkeypatch):
    monkeypatch.setattr("slaterank.model.tracing._graph", quick_tracing)


@pytest.fixture(scope="session")
def model():
    return sr.train(tiny.config(), tiny.log(), items=tiny.catalogue())


@pytest.fixture(scope="session")
def folder(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("trained") / "model")
    return path


@pytest.fixture(scope="session")
def exported(model, tmp_path_factory):
    tiny.exported(model).save(path := tmp_path_factory.mktemp("exported") / "model")
    return path


@pytest.fixture(scope="session")
def int8(exported, tmp_path_factory):
    tiny.exported(sr.load(exported), int8=True).save(path := tmp_path_factory.mktemp("int8") / "model")
    return path


@pytest.fixture
def served(exported, tmp_path):
    """A copy of the exported folder, which a test may edit."""
    return shutil.copytree(exported, tmp_path / "served")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    """MLflow remembers its folder for as long as the process lives."""
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    yield
    mlflow.set_tracking_uri(None)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process: its exit code, stdout and stderr."""
    from slaterank.cli import main

    def run(*arguments):
        logger = logging.getLogger("slaterank")
        monkeypatch.setattr("sys.argv", ["slaterank", *map(str, arguments)])
        try:
            with pytest.raises(SystemExit) as stop:
                main()
        finally:
            logger.handlers = []
            logger.propagate = True
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    """Sets the clock of this process, and of those that it starts, to so many days after 2026-01-01."""
    monkeypatch.setenv("SLATERANK_CLOCK", str(file := tmp_path / "clock"))

    def set_to(days):
        file.with_suffix(".new").write_text(str(tiny.START + days * 86_400))
        file.with_suffix(".new").replace(file)

    set_to(0)
    return set_to
