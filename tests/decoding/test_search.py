from itertools import permutations
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.corrections.pair_effects import PairEffects
from tests import tiny

LOG = tiny.log(30, seed=1, size=(1, 14))


def test_cached_scores_equal_those_of_the_page_as_shown(model):
    ranked = model.rank(LOG)
    shown = ranked.select("page", "item", position="rank").join(
        LOG.drop("position"), ["page", "item"], maintain_order="left"
    )
    assert_allclose(tiny.scores(ranked), tiny.scores(model.predict(shown)), atol=1e-5)
    assert_allclose(ranked["value"], ranked["p_order"] * shown["price"])


def test_candidate_order_changes_nothing(model):
    shuffled = LOG.sample(fraction=1, shuffle=True, seed=0).drop("position", "click", "order")
    assert_frame_equal(
        model.rank(shuffled).sort("page", "rank"), model.rank(LOG).sort("page", "rank"), check_exact=True
    )


@pytest.mark.parametrize("search", [{}, {"beam": 3}, {"shortlist": 3}, {"beam": 2, "shortlist": 2, "page_size": 4}])
def test_padding_and_batch_company_change_nothing(model, search):
    pages = LOG.partition_by("page")
    assert_frame_equal(pl.concat(model.rank(page, **search) for page in pages), model.rank(LOG, **search), abs_tol=1e-5)


def test_a_page_is_scored_alike_alone_and_among_others(model):
    assert_frame_equal(pl.concat(map(model.predict, LOG.partition_by("page"))), model.predict(LOG), abs_tol=1e-5)


def test_ties_go_to_the_smaller_id(model):
    twins = LOG.head(1).drop("item").join(pl.DataFrame({"item": ["z", "1000", "a", "999"]}), how="cross")
    assert model.rank(twins)["item"].to_list() == ["999", "1000", "a", "z"]


def test_a_wide_beam_equals_exhaustive_search(model):
    improved = 0
    for page in tiny.log(8, seed=2, size=(5, 6)).partition_by("page"):
        body = tiny.request(page)
        rows = np.ravel(list(permutations(range(5), 3)))
        encoded = tiny.encode(model, body["items"], **body["context"])
        scorer = model.internal.scorer
        weights = encoded.money["gmv"][:, None] * [0, 1]
        predicted = scorer.probabilities(
            scorer.shown_logits(encoded.inputs.take(rows), np.full(60, 3)), np.arange(180) % 3
        )
        best = (predicted * weights[rows]).reshape(60, -1).sum(1).max()
        greedy, narrow, wide = (model.rank(page, 3, beam=beam)["value"].sum() for beam in (1, 2, 60))
        assert wide == pytest.approx(best, rel=1e-5)
        assert narrow >= greedy - 1e-5
        improved += wide > greedy + 1e-4
    assert improved


def test_a_shortlist_of_everything_is_exact_and_a_short_one_is_close(model):
    exact = model.rank(LOG, 5)
    assert_frame_equal(model.rank(LOG, 5, shortlist=14), exact)
    assert model.rank(LOG, 5, shortlist=3)["value"].sum() > 0.98 * exact["value"].sum()


def test_slots_beyond_the_depth_go_by_the_scores_of_the_last_decoded_one(model, served):
    page = tiny.log(1, seed=3, size=(20, 21))
    whole = model.rank(page)
    limited = sr.load(tiny.with_rank(served, depth=4))
    backend = limited.internal.scorer.backend
    assert limited.rank(page)["item"][:4].equals(whole["item"][:4])
    limited.internal.scorer.pair_effects = PairEffects()  # these go on applying below the depth
    with patch.object(backend, "step", side_effect=backend.step) as steps:
        shallow = limited.rank(page)
    assert sorted(shallow["item"]) == sorted(page["item"])
    assert shallow["value"][8:].is_sorted(descending=True) and steps.call_count == 4


def test_a_very_long_page_is_scored_as_its_beginning_is(model):
    page = pl.concat([LOG] * 2).with_columns(page=0, position=pl.int_range(pl.len()) + 1).head(300)
    alone = tiny.request(page)
    inputs = tiny.encode(model, alone["items"], **alone["context"]).inputs
    long, short = (model.internal.scorer.shown_logits(inputs.take(np.s_[:n]), np.array([n])) for n in (300, 100))
    assert_allclose(long[:100], short, atol=1e-4)


def test_rules_boosts_and_weights_come_from_the_config(caplog):
    rank = [
        "rank.rules=[{column: brand, at_most: 1, within: 9}]",
        "rank.value={click: 2, gmv: 0.5}",
        "columns.boost=age",
    ]
    model = sr.train(tiny.config(*rank, "train.epochs=1"), tiny.log(40), items=tiny.catalogue())
    ranked = model.rank(LOG).join(LOG, ["page", "item"], maintain_order="left")
    assert_allclose(
        ranked["value"], (2 * ranked["p_click"] + 0.5 * ranked["price"] * ranked["p_order"]) * ranked["age"]
    )
    assert model.rank(LOG, 2).filter("breaks_rule").height < ranked.filter("breaks_rule").height
    assert "break a rule" in caplog.text
