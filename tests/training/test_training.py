from itertools import islice

import numpy as np
import polars as pl
import pytest
import torch

import slaterank as sr
from slaterank.training.processes import ProcessGroup, process_group
from slaterank.training.run import new_trainer
from slaterank.training.validation import Quality
from tests import tiny


@pytest.mark.slow
def test_the_model_learns_what_a_repeat_above_costs():
    model = sr.train(tiny.config("train.epochs=5"), tiny.log(2_500), items=tiny.catalogue())
    log = tiny.log(300, seed=1)
    repeat = (pl.col("item") % 4 == pl.col("item").shift(1).over("page") % 4).fill_null(False)
    log = log.with_columns(
        p=model.predict(log)["p_click"], repeat=repeat, true=1 / (1 + (0.5 - 2 * pl.col("quality") + 2 * repeat).exp())
    )
    means = log.group_by("repeat").agg(pl.col("p", "true").mean())
    assert means["p"].to_list() == pytest.approx(means["true"].to_list(), abs=0.05)


def test_a_seed_fixes_the_model_and_leaves_the_hosts_generator_alone(model):
    state = torch.get_rng_state()
    same, other = (sr.train(tiny.config(f"train.seed={seed}"), tiny.log(), items=tiny.catalogue()) for seed in (0, 1))
    assert same.predict(tiny.log()).equals(model.predict(tiny.log()))
    assert not other.predict(tiny.log()).equals(model.predict(tiny.log()))
    assert torch.equal(state, torch.get_rng_state())


def test_early_stopping_keeps_the_best_epoch():
    valid = tiny.log(40, seed=1).with_columns(quality=-pl.col("quality"))
    model = sr.train(
        tiny.config("train.epochs=20", "model.derived=[rates]", "model.factors=0"), tiny.log(), valid, tiny.catalogue()
    )
    losses = [epoch["logloss"] for epoch in model.internal.record.rounds]
    assert len(losses) < 20
    assert sr.evaluate(model, valid).filter(label="order", metric="logloss")["value"].item() == pytest.approx(
        losses[-3], rel=1e-3
    )


def test_ndcg_decides_unless_it_is_too_noisy():
    def beats(logloss, ndcg):
        noisy = ndcg + np.random.default_rng(0).normal(0, 0.2, 100)
        return Quality(np.ones(1), logloss, np.array([noisy, np.ones(100)])).beats(
            0.3, np.array([[0.5] * 100, [1] * 100])
        )

    assert beats(0.301, 0.6)
    assert not beats(0.4, 0.6)
    assert not beats(0.301, 0.505)


def test_weights_undo_down_sampling():
    log = tiny.log(1_500)
    kept = log.filter((pl.col("click") > 0) | (pl.int_range(pl.len()) % 3 == 0)).with_columns(w=3 - 2 * pl.col("click"))
    model = sr.train(
        tiny.config("columns.weight=w", "model.layers=0", "model.derived=[]"), kept, items=tiny.catalogue()
    )
    assert model.predict(log)["p_click"].mean() == pytest.approx(log["click"].mean(), rel=0.12)


def test_the_latest_pages_are_held_out(tmp_path):
    data = tiny.prepared(tmp_path, tiny.log(), "columns.time=time")
    assert {page for pages in data.validation_pages() for page in pages.frame["id:page"]} == {
        f"p0-{at}" for at in range(180, 200)
    }


def test_time_order_scores_each_day_before_it_trains_on_every_one():
    model = sr.train(tiny.config("columns.time=time", "train.order=time"), tiny.log(600), items=tiny.catalogue())
    days = model.internal.record.rounds
    assert [day["day"] for day in days] == list(range(20_454, 20_459))
    assert days[0]["step"] == 0 and days[-1]["auc"] > days[0]["auc"] + 0.05


def test_a_step_touches_only_the_rows_that_its_batch_used(tmp_path):
    data = tiny.prepared(tmp_path, tiny.log(), "train.batch_size=4")
    trainer, _ = new_trainer(data, ProcessGroup(0, 1, torch.device("cpu")))
    table = trainer.network.embedder.table("item").weight
    steps = trainer.batches.load(trainer.batches.plan(0))
    for step in islice(steps, 30):
        trainer.step(step)
    before = table.detach().clone()
    last = min(steps, key=lambda step: abs(len(step.batch.inputs[1]) - 6))
    trainer.step(last)
    moved = set((table != before).any(1).nonzero().flatten().tolist())
    assert 1 < len(moved) < len(table) / 2 and moved <= set(last.batch.table_rows["item"].tolist())


def test_a_device_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(sr.SlaterankError, match="finds no GPU"):
        sr.train(tiny.config(), tiny.log(), device="cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with process_group("cpu") as processes:
        assert processes.device.type == "cpu"


@pytest.mark.parametrize("tracker", ["tensorboard", "mlflow"])
def test_the_curves_reach_a_tracker(cli, tmp_path, in_empty_folder, tracker):
    assert cli("train", tiny.project(tmp_path), "--out", "model", "--track", tracker)[0] == 0
    expected = [epoch["logloss"] for epoch in sr.load("model").internal.record.rounds]
    if tracker == "mlflow":
        (curve,) = tmp_path.glob("mlruns/**/metrics/validation/logloss")
        found = [float(line.split()[1]) for line in curve.read_text().splitlines()]
    else:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        found = [point.value for point in EventAccumulator("model.tensorboard").Reload().Scalars("validation/logloss")]
    assert found == pytest.approx(expected)
