import os
import socket
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.testing import assert_close

import slaterank as sr
from slaterank.nn import embedder
from slaterank.training.batches import Batches
from slaterank.training.processes import ProcessGroup
from slaterank.training.run import new_trainer
from tests import tiny

pytestmark = pytest.mark.slow


@patch.multiple(embedder, ID_DROPOUT=0, EMBEDDING_DROPOUT=0)
def five_steps(processes, folder):
    """With nothing random, several processes must do exactly what one does. The last step leaves one of them idle."""
    data = tiny.prepared(Path(folder) / f"prepared-{processes.rank}-of-{processes.size}", tiny.log(1_000))
    trainer, _ = new_trainer(data, processes)
    (window,) = trainer.batches.plan(0)
    assert len(window.chunks) > 1
    alone = window._replace(chunks=window.chunks[:1], steps=1)
    for step in [*islice(trainer.batches.load([window]), 4), *trainer.batches.load([alone])]:
        trainer.step(step)
    return trainer.network.state_dict()


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(five_steps(ProcessGroup(rank, 2, torch.device("cpu")), folder), f"{folder}/{rank}.pt")
    try:
        sr.train(tiny.config(), tiny.log().head(0 if rank else 99), items=tiny.catalogue())
    except sr.SlaterankError as error:
        torch.save(str(error), f"{folder}/error-{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_equal_one_and_one_without_a_log_hangs_nobody(tmp_path):
    torch.multiprocessing.spawn(worker, (str(tmp_path),), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, five_steps(ProcessGroup(0, 1, torch.device("cpu")), tmp_path), atol=2e-4, rtol=1e-4)
    assert "Process 1: the table has no rows" in torch.load(tmp_path / "error-0.pt")


def test_each_process_reads_its_own_half_of_the_chunks(tmp_path):
    data = tiny.prepared(tmp_path, tiny.log(3_000))
    read = []
    with patch.object(data.reader, "read", side_effect=data.reader.read) as spy:
        for rank in range(2):
            batches = Batches(data, ProcessGroup(rank, 2, torch.device("cpu")))
            list(batches.load(batches.plan(0)))
            read.append([call.args[0] for call in spy.call_args_list])
            spy.reset_mock()
    assert sorted(read[0] + read[1]) == sorted(data.train_chunks()) and abs(len(read[0]) - len(read[1])) <= 1


def test_torchrun_with_fewer_pages_than_processes(tmp_path):
    config = tiny.project(tmp_path, tiny.log(1).with_columns(order=pl.col("position") == 1))
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nproc-per-node=2"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = tiny.python(
        "-m",
        "torch.distributed.run",
        *meeting,
        "-m",
        "slaterank",
        "train",
        config,
        "--out",
        tmp_path / "model",
        env=loopback,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Training on") == 1 and len(sr.load(tmp_path / "model").rank(tiny.log(3)))
