import fcntl
import json
import os
import pickle
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import polars as pl
import pytest

import slaterank as sr
from slaterank.io.atomic import LOCK
from slaterank.model import folder as on_disk
from slaterank.model.storing import to_files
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

    files = dict(on_disk.read_folder(copy)[1])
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
    with pytest.raises(sr.SlaterankError, match="Edit only `rank`"):
        sr.load(copy)


def test_saving_never_destroys_what_is_not_a_model(model, copy, tmp_path):
    (copy / "notes.txt").write_text("mine")
    model.save(copy)
    for target in (tmp_path, copy / "notes.txt"):
        with pytest.raises(sr.SlaterankError, match="not a slaterank model"):
            model.save(target)
    assert (copy / "notes.txt").read_text() == "mine"


def saving_in_a_child(model, place, fatal_step=None):
    """Fork a writer, which dies as by kill -9 before its n-th change to the disk. Gives its process id."""
    files = to_files(model.internal)
    if child := os.fork():
        return child
    steps = count()

    def fatal(call):
        return lambda *given, **named: os._exit(9) if next(steps) == fatal_step else call(*given, **named)

    try:
        for name in ("mkdir", "fsync", "replace", "rename", "unlink", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        on_disk.write_folder(place, files)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_a_writer_killed_at_any_step_leaves_a_whole_model_and_the_users_files(model, copy, exported):
    (copy / "notes.txt").write_text("mine")
    new = sr.load(exported)
    clean = sorted(copy.iterdir())
    versions = []
    old_version = sr.load(copy).internal.version
    for step in count():
        status = os.waitstatus_to_exitcode(os.waitpid(saving_in_a_child(new, copy, step), 0)[1])
        versions.append(sr.load(copy).internal.version)
        assert status in (0, 9) and (copy / "notes.txt").read_text() == "mine"
        model.save(copy)
        assert sorted(copy.iterdir()) == clean and list(copy.parent.iterdir()) == [copy]
        if status == 0:
            break
    assert step > 20 and set(versions) == {old_version, new.internal.version}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_writers_at_once_take_turns(model, copy, exported):
    models = [sr.load(copy), sr.load(exported)]
    for _ in range(10):
        writers = [saving_in_a_child(own, copy) for own in models]
        assert sr.load(copy).internal.version in {own.internal.version for own in models}
        assert [os.waitpid(writer, 0)[1] for writer in writers] == [0, 0]


def test_a_second_training_run_on_one_out_is_refused_and_the_folder_is_never_renamed(cli, copy, tmp_path):
    command = ("train", tiny.project(tmp_path, train={"epochs": 1}), "--out", copy)
    inode = copy.stat().st_ino
    descriptor = os.open(copy / LOCK, os.O_CREAT | os.O_WRONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    code, _, err = cli(*command)
    os.close(descriptor)
    assert code == 2 and "Another command is writing" in err and "Training on" not in err
    assert cli(*command)[0] == 0 and copy.stat().st_ino == inode  # so it may be a mount point


def test_a_newer_catalogue_needs_no_training(model, folder):
    newer = tiny.catalogue().with_columns(item=pl.col("item") + 100)
    log = LOG.with_columns(item=pl.col("item") + 100, before=None)
    assert (
        sr.load(folder, items=newer).predict(log).equals(model.predict(log.join(newer, "item", maintain_order="left")))
    )
    with pytest.raises(sr.SlaterankError, match="no column 'brand'"):
        sr.load(folder, items=newer.drop("brand"))
