"""Trackers, clusters and GPUs, by stand-ins for what cannot be had or made to fail here."""

import os
from unittest.mock import Mock

import pytest
import torch
from distributed import LocalCluster
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import slaterank as sr
from slaterank.nn.inputs import DeviceInputs
from slaterank.nn.network import ItemStates
from slaterank.training import processes
from slaterank.training.run import new_trainer
from slaterank.workers import open_workers
from tests import tiny


def test_a_tracker_that_fails_costs_no_model(in_empty_folder, monkeypatch, caplog):
    monkeypatch.setattr("mlflow.log_metric", Mock(side_effect=OSError("503")))
    assert len(sr.train(tiny.config(), tiny.log(30), items=tiny.catalogue(), track="mlflow").curves)
    assert caplog.text.count("training goes on without it: 503") == 1


def test_a_process_group_is_closed_only_on_success(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(processes, "dist", stand_in := Mock(is_initialized=lambda: False))
    with pytest.raises(KeyError), processes.process_group("cpu"):
        raise KeyError
    assert not stand_in.destroy_process_group.called
    with processes.process_group("cpu"):
        pass
    assert stand_in.destroy_process_group.called


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(sr.SlaterankError, match="no GPU of its own"), processes.process_group("auto"):
        pass


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*arguments, **keywords or {})


def test_a_step_waits_for_the_device_once_and_its_forward_pass_needs_no_value_and_no_constant(tmp_path):
    trainer, _ = new_trainer(tiny.prepared(tmp_path, tiny.log()), processes.ProcessGroup(0, 1, torch.device("cpu")))
    step = next(trainer.batches.load(trainer.batches.plan(0)))
    with Operations() as seen:
        trainer.step(step)
    assert [name for name in seen.names if name in ("_local_scalar_dense", "nonzero", "_coalesce", "_unique2")] == [
        "_local_scalar_dense"
    ]
    embedder = trainer.network.embedder
    tables = {
        name: embedder.table(name).rows_to_train(torch.from_numpy(own)) for name, own in step.batch.table_rows.items()
    }
    with FakeTensorMode(allow_non_fake_inputs=True), Operations() as seen:  # a fake tensor has no values to wait for
        loss, _ = trainer._loss(step.batch, tables)
    assert loss.requires_grad and "lift_fresh" not in seen.names


def test_autocast_leaves_the_heads_in_float32(model):
    network = model.internal.scorer.backend.network
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        states = network.encode(
            DeviceInputs.of(network.layout, model.internal.sample.take(slice(6)), torch.device("cpu"))
        )
        logits = network.shown(ItemStates(*(part[None] for part in states)))
    assert states.vector.dtype == torch.bfloat16 or states.query.dtype == torch.bfloat16
    assert states.pointwise.dtype == logits.dtype == torch.float32


@pytest.mark.slow
def test_a_cluster_may_start_empty_work_elsewhere_and_lose_a_worker(tmp_path, monkeypatch):
    quiet = {"dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    quiet["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 0}
    with LocalCluster(host="127.0.0.1", n_workers=0, threads_per_worker=2, processes=True, **quiet) as cluster:
        with open_workers(cluster=cluster.scheduler_address) as workers:
            assert workers.size == 1
            cluster.scale(1)
            cluster.wait_for_workers(1)
            assert workers.size == 2
        monkeypatch.chdir(tmp_path)
        sr.prepare(tiny.project(tmp_path, tiny.log(30)), "prepared", cluster=cluster.scheduler_address)
        assert list(tmp_path.glob("prepared/shards/*"))
        with (
            pytest.raises(sr.SlaterankError, match="worker process died"),
            open_workers(cluster=cluster.scheduler_address) as workers,
        ):
            list(workers.map(lambda *_: os._exit(1), None, [0]))
