import logging
import shutil

import pytest
from hypothesis import settings

import slaterank as sr
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SLOWEST_FILES = ("test_launch.py", "test_readme.py", "test_combinations.py")


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that one worker is not left to finish them alone."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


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


@pytest.fixture
def served(exported, tmp_path):
    """A copy of the exported folder, which a test may edit."""
    return shutil.copytree(exported, tmp_path / "served")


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
