from itertools import permutations

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import slaterank as sr
from slaterank.config import Rule
from slaterank.decoding.backend import score_shown
from slaterank.decoding.search import Search, build_pages
from slaterank.features.encoder import Encoded
from slaterank.features.layout import Inputs
from slaterank.model.tables import Gaps
from tests import tiny
from tests.features.test_encoder import encode

LOG = tiny.log(30, seed=1, size=(1, 14))


class Fixed:
    """An engine for which an item is value_weights the same in any slot."""

    cache_width, alone = 1, False

    def encode(self, inputs):
        return inputs.numbers

    def step(self, states, cache):
        return states, states


def fill(pages, rules, **search):
    """`pages` hold (logit, key, key) per item."""
    items = np.array([item for page in pages for item in page])
    inputs = Inputs(*[items[:, :1].astype(np.float32)] * 4)
    encoded = Encoded(inputs, np.array([len(page) for page in pages]), np.ones((len(items), 1)), items[:, 1:], Gaps())
    return build_pages(Fixed(), encoded, Search(False, rules, **search))


def obeys(items, rules):
    return all(
        not item[at]
        or [other[at] for other in items[max(0, slot - rule.within + 1) : slot + 1]].count(item[at]) <= rule.at_most
        for at, rule in enumerate(rules, 1)
        for slot, item in enumerate(items)
    )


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
        body, rows = tiny.request(page), np.ravel(list(permutations(range(5), 3)))
        encoded = encode(model._encoder, body["items"], **body["context"])
        predicted = score_shown(model._backend, encoded.inputs.take(rows), np.full(60, 3), funnel=True)
        best = (predicted * encoded.value_weights[rows]).reshape(60, -1).sum(1).max()
        greedy, narrow, wide = (model.rank(page, 3, beam=beam)["value"].sum() for beam in (1, 2, 60))
        assert wide == pytest.approx(best, rel=1e-5)
        assert narrow >= greedy - 1e-5
        improved += wide > greedy + 1e-4
    assert improved


def test_a_shortlist_of_everything_is_exact_and_a_short_one_is_close(model):
    exact = model.rank(LOG, 5)
    assert_frame_equal(model.rank(LOG, 5, shortlist=14), exact)
    assert model.rank(LOG, 5, shortlist=3)["value"].sum() > 0.98 * exact["value"].sum()


@given(
    st.lists(
        st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=6),
        min_size=1,
        max_size=4,
    ),
    st.lists(
        st.builds(Rule, column=st.just("c"), at_most=st.integers(1, 2), within=st.integers(2, 4)),
        min_size=1,
        max_size=2,
    ),
    st.integers(1, 7),
    st.sampled_from([{}, {"beam": 3}, {"shortlist": 2}]),
)
def test_no_rule_is_broken_where_it_can_be_met(pages, rules, size, search):
    placed, start = fill(pages, rules, page_size=size, **search), 0
    for page in pages:
        own = (placed.row >= start) & (placed.row < start + len(page))
        rows, length = placed.row[own] - start, min(size, len(page))
        possible = any(obeys(order, rules) for order in permutations(page, length))
        assert len(set(rows)) == len(rows) == length
        assert obeys([page[row] for row in rows], rules) == possible == (not placed.breaks_rule[own].any())
        start += len(page)


def test_rules_look_ahead_on_a_long_page():
    page = [(3, 2 + at) for at in range(49)] + [(-3, 1)] * 50
    placed = fill([page], [Rule(column="c", at_most=1, within=2)])
    assert (placed.row[::2] >= 49).all()
    assert not placed.breaks_rule.any()


def test_a_prefix_takes_the_first_slots_and_counts_for_the_rules():
    placed = fill([[(3, 1, 0), (2, 2, 0), (0, 1, 0)]], [Rule(column="c", at_most=1, within=2)], prefix=[2])
    assert placed.row.tolist() == [2, 1, 0]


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
