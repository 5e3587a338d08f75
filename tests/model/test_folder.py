import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import polars as pl
import pytest

import slaterank as sr
from slaterank.model import folder as on_disk
from tests import tiny

LOG = tiny.log(10, seed=1)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def test_a_model_reloaded_in_a_new_process_gives_the_same_scores(model, folder, tmp_path):
    LOG.write_parquet(tmp_path / "log.parquet")
    done = tiny.python(
        "-m",
        "slaterank",
        "predict",
        folder,
        tmp_path / "log.parquet",
        "--out",
        tmp_path / "p.parquet",
        env=os.environ | {"PYTHONHASHSEED": "5"},
    )
    assert done.returncode == 0, done.stderr
    assert pl.read_parquet(tmp_path / "p.parquet").equals(model.predict(LOG))


def test_any_damaged_or_missing_file_is_a_clear_error(copy):
    for file in list(copy.iterdir()):
        whole = file.read_bytes()
        for damage in (partial(file.write_bytes, whole[: len(whole) // 2]), file.unlink):
            damage()
            with pytest.raises(sr.SlaterankError, match=str(copy)):
                sr.load(copy)
        file.write_bytes(whole)


def test_a_newer_format_asks_for_an_upgrade(copy):
    (copy / "slaterank.json").write_text('{"format": 99}')
    with pytest.raises(sr.SlaterankError, match=r"format version 99.*Upgrade"):
        sr.load(copy)


def test_loading_runs_no_code_even_with_matching_checksums(copy, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    files = dict(on_disk.read_folder(copy)[0])
    code = f"!!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / 'ran'))}]".encode()
    for name in files:
        on_disk.write_folder(copy, files | {name: code if name.endswith("yaml") else pickle.dumps(Touch())})
        with pytest.raises(sr.SlaterankError, match="cannot be opened"):
            sr.load(copy)
    assert not (tmp_path / "ran").exists()


def test_only_the_rank_section_of_a_stored_config_may_be_edited(copy):
    text = (copy / "config.yaml").read_text()
    (copy / "config.yaml").write_text(text.replace("gmv: 1.0", "click: 1.0"))
    ranked = sr.load(copy).rank(LOG)
    assert ranked["value"].equals(ranked["p_click"])
    (copy / "config.yaml").write_text(text.replace("funnel: true", "funnel: false"))
    with pytest.raises(sr.SlaterankError, match="Only `rank` may be edited"):
        sr.load(copy)


def test_saving_never_destroys_what_is_not_a_model(model, copy, tmp_path):
    (copy / "notes.txt").write_text("mine")
    model.save(copy)
    for target in (tmp_path, copy / "notes.txt"):
        with pytest.raises(sr.SlaterankError, match="not a slaterank model"):
            model.save(target)
    assert (copy / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("failing_rename", [1, 2])
def test_a_crash_during_the_swap_leaves_the_old_model(model, copy, monkeypatch, failing_rename):
    version, rename, calls = sr.load(copy)._version, Path.rename, iter(range(1, 9))

    def crash(*paths):
        if next(calls) == failing_rename:
            raise KeyboardInterrupt
        return rename(*paths)

    monkeypatch.setattr(Path, "rename", crash)
    with pytest.raises(KeyboardInterrupt):
        on_disk.write_folder(copy, {"config.yaml": b"other"})
    assert sr.load(copy)._version == version
    model.save(copy)
    assert [path.name for path in copy.parent.iterdir()] == ["model"]


def test_a_newer_catalogue_needs_no_training(model, folder):
    newer = tiny.catalogue().with_columns(item=pl.col("item") + 100)
    log = LOG.with_columns(item=pl.col("item") + 100, before=None)
    assert (
        sr.load(folder, items=newer).predict(log).equals(model.predict(log.join(newer, "item", maintain_order="left")))
    )
    with pytest.raises(sr.SlaterankError, match="no column 'brand'"):
        sr.load(folder, items=newer.drop("brand"))
