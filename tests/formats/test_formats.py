"""What each format version stored must open whole, for good."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.model.folder import FORMAT
from tests import tiny

VERSIONS = [Path(__file__).parent / f"v{version}" for version in range(1, FORMAT + 1)]


@pytest.mark.parametrize("kind", ["trained", "exported"])
@pytest.mark.parametrize("folder", VERSIONS)
def test_a_stored_model_gives_its_scores(folder, kind):
    model, log = sr.load(folder / kind), folder / "log.parquet"
    assert_frame_equal(model.predict(log), pl.read_parquet(folder / "predicted.parquet"), abs_tol=1e-5)
    assert_frame_equal(model.rank(log), pl.read_parquet(folder / "ranked.parquet"), abs_tol=1e-5)


@pytest.mark.parametrize("folder", VERSIONS)
def test_a_stored_config_checkpoint_and_model_can_be_continued(cli, tmp_path, folder):
    shutil.copy(folder / "unfinished.checkpoint", tmp_path)
    code, _, err = cli("train", folder / "config.yaml", "--out", tmp_path / "unfinished", "--resume")
    assert code == 0 and "Resuming from step" in err
    tiny.log(40, seed=1, first_day=5).write_parquet(new := tmp_path / "new.parquet")
    code, _, err = cli(
        "train",
        folder / "config.yaml",
        "--out",
        tmp_path / "next",
        "--from",
        folder / "trained",
        "--set",
        f"data.train={new}",
    )
    assert code == 0 and "All the earlier model's weights are kept" in err
