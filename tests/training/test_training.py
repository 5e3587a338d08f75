import numpy as np
import polars as pl
import pytest
import torch

import slaterank as sr
from slaterank.config import resolve
from slaterank.training.prepare import Sources, prepare
from slaterank.training.processes import ProcessGroup
from slaterank.training.run import new_trainer
from slaterank.training.validation import Quality
from tests import tiny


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
    model = sr.train(tiny.config("train.epochs=20"), tiny.log(), valid, tiny.catalogue())
    losses = [epoch["logloss"] for epoch in model._parts.record.rounds]
    assert len(losses) < 20
    assert sr.evaluate(model, valid).filter(label="order", metric="logloss")["value"].item() == pytest.approx(
        losses[-3], rel=1e-3
    )


def test_ndcg_decides_unless_it_is_too_noisy():
    noise = np.random.default_rng(0).normal(0, 0.2, 100)
    old = Quality(0.3, 0.7, np.full(100, 0.5))
    assert Quality(0.301, 0.7, 0.6 + noise).beats(old)
    assert not Quality(0.4, 0.7, 0.6 + noise).beats(old)
    assert not Quality(0.301, 0.7, 0.505 + noise).beats(old)


def test_weights_undo_down_sampling():
    log = tiny.log(1_500)
    kept = log.filter((pl.col("click") > 0) | (pl.int_range(pl.len()) % 3 == 0)).with_columns(w=3 - 2 * pl.col("click"))
    model = sr.train(
        tiny.config("columns.weight=w", "model.layers=0", "model.derived=[]"), kept, items=tiny.catalogue()
    )
    assert model.predict(log)["p_click"].mean() == pytest.approx(log["click"].mean(), rel=0.12)


def test_the_latest_pages_are_held_out():
    data = prepare(resolve(tiny.config("columns.time=time")), Sources(tiny.log(), None, tiny.catalogue()))
    assert {page for pages in data.held_out for page in pages.frame["id:page"]} == {
        f"p0-{at}" for at in range(180, 200)
    }


def test_time_order_scores_each_day_before_it_trains_on_every_one():
    model = sr.train(tiny.config("columns.time=time", "train.order=time"), tiny.log(600), items=tiny.catalogue())
    days = model._parts.record.rounds
    assert [day["day"] for day in days] == list(range(20_454, 20_459))
    assert days[0]["step"] == 0 and days[-1]["auc"] > days[0]["auc"] + 0.05


def test_a_step_touches_only_the_rows_that_its_batch_used():
    data = prepare(resolve(tiny.config()), Sources(tiny.log(), None, tiny.catalogue()))
    trainer = new_trainer(data, ProcessGroup(0, 1, torch.device("cpu")))
    table, (first, second) = (
        trainer.network.embedder.tables[1].weight,
        trainer.batches.load([np.arange(30), np.arange(1)], 0),
    )
    trainer.step(first)
    before = table.detach().clone()
    trainer.step(second)
    moved = set((table != before).any(1).nonzero().flatten().tolist())
    assert 1 < len(moved) < len(table) / 2 and moved <= {1, *second.tensors.inputs[1].flatten().tolist()}
