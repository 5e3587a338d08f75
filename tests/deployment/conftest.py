import shutil
from unittest.mock import patch

import polars as pl
import pytest

import slaterank as sr
from slaterank import clock
from slaterank.deployment import daily, report
from slaterank.deployment.state import Outcome
from tests import tiny
from tests.deployment import days, shop


@pytest.fixture(scope="package", autouse=True)
def no_charts():
    """They take a quarter of a tiny night. The tests of the report ask for `charts`."""
    shipped = report._charts
    with patch.object(report, "_charts", lambda *_: {}):
        yield shipped


@pytest.fixture
def charts(no_charts, monkeypatch):
    monkeypatch.setattr(report, "_charts", no_charts)


@pytest.fixture(scope="session")
def first_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    log = tiny.log(300).with_columns(paid=pl.col("order") * pl.col("price"))
    roles = {role: role for role in ("page", "item", "position", "user", "time", "price")} | {"revenue": "paid"}
    config = tiny.project(folder, log, columns=roles, model={"width": 16, "heads": 2, "layers": 1}, train={"epochs": 4})
    sr.train(config).save(folder / "model")
    return folder / "model"


@pytest.fixture(scope="session")
def saved_night(first_model, tmp_path_factory):
    """A deployment that has learned the days 5 and 6."""
    folder = tmp_path_factory.mktemp("night")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("SLATERANK_CLOCK", str(time := folder / "clock"))
        time.write_text(str(tiny.START + 5 * 86_400))
        sr.deploy(first_model, folder / "shop")
        for day in (5, 6):
            shop.write_day(folder / "shop", day)
            time.write_text(str(tiny.START + (day + 2.1) * 86_400))
            result = sr.daily(folder / "shop")
            assert result["outcome"] == "promoted", result["gate"]
    return folder / "shop"


@pytest.fixture
def deployment(saved_night, tmp_path, set_clock):
    """A copy of it, on the night that takes day 7."""
    set_clock(9.1)
    return shutil.copytree(saved_night, tmp_path / "shop")


@pytest.fixture(scope="session")
def saved_shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    days.ITEMS.write_parquet(folder / "items.parquet")
    log = pl.concat(days.usual_day(day) for day in range(4))
    sr.train(days.config(f"data.items={folder / 'items.parquet'}"), log).save(folder / "model")
    with clock.simulated(folder / "clock") as set_time:
        set_time(tiny.START + 5 * 86_400)
        sr.deploy(folder / "model", folder / "shop")
    return folder


@pytest.fixture
def trained_shop(saved_shop, tmp_path, set_clock):
    """As deployed, with a catalogue file of its own."""
    set_clock(5)
    shutil.copy(saved_shop / "items.parquet", tmp_path)
    folder = shutil.copytree(saved_shop / "shop", tmp_path / "shop")
    shop.edit(folder / "config.yaml", str(saved_shop), str(tmp_path))
    return days.Shop(folder, set_clock)


@pytest.fixture
def usual_shop(trained_shop, monkeypatch):
    """Its nights train nothing."""
    monkeypatch.setattr(daily, "_learn", lambda *_: Outcome())
    monkeypatch.setattr("slaterank.deployment.health._OLD_DAYS", 100)
    return trained_shop
