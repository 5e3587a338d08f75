import errno
import os
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch

import slaterank as sr
from slaterank.training.loop import Trainer
from tests import tiny


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


class Crash(BaseException):
    pass


@pytest.fixture
def steps(monkeypatch):
    """Records the steps taken, and calls `steps.at[n]` once before step n."""

    class Steps(list):
        at = None

    taken = Steps()
    step = Trainer.step
    taken.at = {}

    def watched(trainer, batch):
        taken.at.pop(trainer.progress.step, lambda _: None)(trainer)
        taken.append(trainer.progress.step)
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", watched)
    return taken


def crash(_):
    raise Crash


@pytest.mark.parametrize("order", ["shuffled", "time"])
@pytest.mark.slow
def test_crashes_change_nothing_and_repeat_at_most_one_interval(cli, tmp_path, steps, order):
    train = (
        "train",
        tiny.project(tmp_path),
        "--set",
        "train.checkpoint_steps=4",
        "--set",
        "columns.time=time",
        "--set",
        f"train.order={order}",
    )
    cli(*train, "--out", tmp_path / "whole")
    total = len(steps)
    for moment in (2, 7, total // 2, total - 1):
        steps.at[moment] = crash
        with pytest.raises(Crash):
            cli(*train, "--out", tmp_path / "broken", "--resume")
    assert cli(*train, "--out", tmp_path / "broken", "--resume")[0] == 0
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")
    assert len(steps) - 2 * total <= 4 * 3
    assert not (tmp_path / "broken.checkpoint").exists()
    assert "already finished" in cli(*train, "--out", tmp_path / "broken", "--resume")[2]
    assert (
        "already finished"
        not in cli(*train, "--out", tmp_path / "broken", "--resume", "--set", "rank.value={click: 1}")[2]
    )


@pytest.mark.slow
def test_kill_9_changes_nothing(cli, tmp_path):
    train = [
        "train",
        tiny.project(tmp_path),
        "--set",
        "train.checkpoint_steps=1",
        "--set",
        "train.epochs=4",
        "--set",
        "train.patience=4",
    ]
    with subprocess.Popen([sys.executable, "-m", "slaterank", *train, "--out", tmp_path / "broken"]) as process:
        while process.poll() is None and not (tmp_path / "broken.checkpoint").exists():
            time.sleep(0.01)
        process.kill()
    assert "Resuming from step" in cli(*train, "--out", tmp_path / "broken", "--resume")[2]
    cli(*train, "--out", tmp_path / "whole")
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_of_that_very_step(cli, tmp_path, steps, number):
    train = ("train", tiny.project(tmp_path), "--out", tmp_path / "model")
    steps.at[5] = lambda _: os.kill(os.getpid(), number)
    assert cli(*train)[0] == 130
    assert "another config" in cli(*train, "--resume", "--set", "model.width=8")[2]
    assert cli(*train, "--resume")[0] == 0
    assert steps == list(range(len(steps)))


def test_a_loss_that_is_not_finite_and_a_full_disk_leave_the_last_good_state(cli, tmp_path, steps, monkeypatch):
    train = ("train", tiny.project(tmp_path), "--out", tmp_path / "model", "--set", "train.checkpoint_steps=4")
    cli(*train)
    good = weights(tmp_path / "model")
    steps.at[6] = lambda trainer: trainer.network.head.bias.data.fill_(float("nan"))
    code, _, err = cli(*train)
    assert code == 2 and "not finite at step 6" in err

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save", full)
        code, _, err = cli(*train, "--resume")
    assert code == 2 and "No space left" in err and sr.load(tmp_path / "model")
    assert "Resuming from step 4" in cli(*train, "--resume")[2]
    assert weights(tmp_path / "model") == good
