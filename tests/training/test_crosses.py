"""Who likes what: the product term, vector pairs, and the loss that they are trained by."""

import numpy as np
import polars as pl
import pytest
import torch

import slaterank as sr
from slaterank.config import parse_config
from slaterank.logs.labels import Targets
from slaterank.training.loss import PageLoss
from tests import tiny

CONFIG = """
columns: {page: page, item: item, position: position}
labels: [click]
groups: {user: {region: category, user_vec: vector}, item: {seller: category, item_vec: vector}}
model: {width: 16, heads: 2, layers: 0}
train: {epochs: 2}
"""
RNG = np.random.default_rng(0)
LIKING = RNG.choice([-1, 1], (30, 1)) * RNG.choice([-1, 1], 60)


def shop(pages, by_ids=0.0, by_vectors=0.0, scale=1.0, seed=1):
    rng = np.random.default_rng(seed)
    region = rng.integers(30, size=pages).repeat(6)
    seller = rng.integers(60, size=6 * pages)
    user_vec = rng.normal(size=(pages, 24)).repeat(6, axis=0)
    item_vec = rng.normal(size=(6 * pages, 24))
    logit = by_ids * LIKING[region, seller] + by_vectors * (user_vec * item_vec).sum(axis=1) / 24**0.5
    columns = {"region": region, "seller": seller, "user_vec": scale * user_vec, "item_vec": scale * item_vec}
    log = pl.DataFrame(columns | {"logit": logit, "click": rng.logistic(size=len(logit)) < logit - 1})
    return log.with_columns(
        page=pl.int_range(pl.len()) // 6, position=pl.int_range(pl.len()) % 6, item=pl.int_range(pl.len())
    )


def learned_share(model, log):
    clicks = model.predict(log)["p_click"].to_numpy()
    return np.polyfit(log["logit"], np.log(clicks / (1 - clicks)), 1)[0]


def trained(log, *overrides, **options):
    return sr.train(parse_config(CONFIG, "test", overrides), log, **options)


def test_the_loss_is_a_true_gradient():
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 3, 5, 2, generator=rng, dtype=torch.float64, requires_grad=True)
    positives = (torch.rand(3, 5, 1, generator=rng) < torch.tensor([0.6, 0.3])).double()
    weights, examination = torch.rand(2, 3, 5, generator=rng, dtype=torch.float64)
    loss = PageLoss(Targets(tiny.config()), torch.device("cpu"))
    assert torch.autograd.gradcheck(lambda x: loss(x, positives, weights * (weights > 0.2), examination)[0], logits)


@pytest.mark.parametrize("tokens", [[], ["model.tokenizer=field", "model.mixer=attention"]])
def test_the_product_term_learns_a_regions_taste_among_sellers(tokens):
    assert learned_share(trained(shop(3_000, by_ids=1), *tokens), shop(300, by_ids=1, seed=2)) > 0.6


def test_without_it_the_network_does_not():
    assert learned_share(trained(shop(3_000, by_ids=1), "model.factors=0"), shop(300, by_ids=1, seed=2)) < 0.2


def test_validation_scales_it_down_where_there_is_nothing_to_find():
    assert trained(shop(3_000)).internal.training.weights["product.strength"][0] <= 0.25


def test_an_unseen_id_is_neutral_in_it_and_a_warm_start_goes_on_from_its_tables():
    first = trained(shop(3_000, by_ids=1))
    tables = [table for table in first.internal.scorer.backend.network.embedder.tables if "@" in table.name]
    assert len(tables) == 2 and not any(table.weight[:2].any() for table in tables)
    day = shop(100, by_ids=1, seed=3).with_columns(pl.col("page") + 10_000)
    assert learned_share(trained(day, start=first), shop(300, by_ids=1, seed=2)) > 0.6


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_a_users_vector_times_the_items_is_learned_at_any_scale(scale):
    log, test = (shop(pages, by_vectors=1, scale=scale, seed=pages) for pages in (1_500, 300))
    assert learned_share(trained(log), test) > 0.7
    assert learned_share(trained(log, "model.derived=[]"), test) < 0.2


def test_a_warm_start_keeps_its_models_sizes_unless_the_config_names_others():
    first = sr.train(
        tiny.config("model={width: 8, heads: 2, layers: 2, ffn: 24}"), tiny.log(60), items=tiny.catalogue()
    )
    day = tiny.log(30, seed=1, first_day=5)
    sizes = [sr.train(tiny.config(named), day, start=first).config.model for named in ("model={}", "model={layers: 1}")]
    assert [(model.width, model.layers, model.ffn) for model in sizes] == [(8, 2, 24), (8, 1, 24)]
