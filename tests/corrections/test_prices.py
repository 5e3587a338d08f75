"""A price counts only as far as the log has seen such prices sell."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.corrections.fading import EarlierSums
from slaterank.corrections.prices import Prices
from slaterank.features.encoder import Money
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny

ITEM, PRICE = pl.col("item"), pl.col("price")
LUXURY, NEW, SOCKS = 0, 900, 1


def shop_log(seed, pages=600, **options):
    """Half of the pages are of socks near 10, and half of sofas near 1,000. One pair of socks sells at 60."""
    is_sofas = pl.col("page").str.contains("[02468]$")
    log = tiny.log(pages, seed, (6, 8), **options).with_columns(item=ITEM + 100 * is_sofas)
    price = pl.when(ITEM == LUXURY).then(60).otherwise((8 + ITEM % 5) * (1 + 99 * is_sofas))
    return log.with_columns(price=price.cast(float)).with_columns(margin=PRICE / 5)


@pytest.fixture(scope="module")
def model():
    groups = "groups={item: {item: category, price: number}, cross: {quality: number}}"
    return sr.train(tiny.config(groups, "amounts={margin: margin}", "columns.time=time"), shop_log(0))


def ranked(model, item, price, scale=1, margin=None, **options):
    """The item's row, where it is the worst of a page of socks."""
    others = pl.DataFrame({"item": range(10, 18), "quality": 0.5}).with_columns(price=scale * (8.0 + ITEM % 5))
    page = pl.concat([others, pl.DataFrame({"item": [item], "quality": -0.5, "price": float(price)})])
    page = page.with_columns(
        page=1, margin=pl.when((item == ITEM) & (margin is not None)).then(margin).otherwise(PRICE / 5)
    )
    return model.rank(page, **options).filter(item=item).row(0, named=True)


@pytest.mark.parametrize(("item", "price"), [(SOCKS, 9_999), (SOCKS, 900), (SOCKS, 100), (NEW, 9_999), (NEW, 900)])
def test_a_wrong_price_does_not_win_the_page(model, item, price):
    unheld = sr.Model(replace(model.internal, corrections=replace(model.internal.corrections, prices=Prices())))
    held, before = ranked(model, item, price, explain=True), ranked(unheld, item, price)
    assert held["rank"] > 3 >= before["rank"] and held["p_order"] < before["p_order"] / 5
    assert held["value"] == pytest.approx(price * held["p_order"]) and held["why_@price"] < 0
    assert held["value"] == pytest.approx(sum(own for name, own in held.items() if name.startswith("why_")))


def test_an_item_that_sells_at_its_price_keeps_its_place_and_so_does_a_page_whose_prices_all_moved(model):
    assert (
        ranked(model, LUXURY, 60, explain=True)["why_@price"]
        == 0
        > ranked(model, SOCKS, 60, explain=True)["why_@price"]
    )
    assert ranked(model, SOCKS, 9_000, scale=1_000, explain=True)["why_@price"] == 0


def test_the_value_falls_beyond_the_evidence(model):
    values = [ranked(model, NEW, price)["value"] for price in np.geomspace(2_000, 1e9, 8)]
    assert values == sorted(values, reverse=True)


def test_a_wrong_margin_is_held_too(model, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("values: [{value: {margin: 1}}]")
    assert ranked(model, SOCKS, 9, margin=9_999.0, policy=policy)["rank"] > 3


def test_a_warm_start_follows_a_new_price_once_it_sells_and_keeps_the_other_items(model):
    next_day = shop_log(1, 300, first_day=5, days=1).filter(ITEM != LUXURY)
    next_day = next_day.with_columns(price=pl.when(ITEM == SOCKS).then(40).otherwise(PRICE))
    next_day = next_day.with_columns(
        pl.when(ITEM == SOCKS).then(1).otherwise(name).alias(name) for name in ("click", "order")
    )
    newer = sr.train(model.config, next_day, start=model)
    assert (
        ranked(model, SOCKS, 40, explain=True)["why_@price"] < 0 == ranked(newer, SOCKS, 40, explain=True)["why_@price"]
    )
    assert ranked(newer, LUXURY, 60, explain=True)["why_@price"] == 0


def test_the_server_holds_prices_and_counts_them(model, tmp_path):
    tiny.exported(model, int8=True).save(tmp_path)
    client = TestClient(create_app(Settings(tmp_path)))
    items = [{"item": at, "price": 8 + at % 5, "quality": 1} for at in range(1, 6)] + [{"item": 9, "price": 9_999}]
    assert client.post("/rank", json={"items": items}).json()["items"][-1]["item"] == 9
    assert 'slaterank_beyond_evidence_total{feature="price"} 1' in client.get("/metrics").text


def test_a_dear_category_with_few_orders_keeps_its_demand_and_its_order():
    """Laptops bring 15 of some 4,000 orders, at 50 times the usual price."""
    rng = np.random.default_rng(0)
    prices = np.exp(rng.normal(3, 0.5, 1_200)) * np.where(np.arange(1_200) < 60, 50, 1)
    cheap_pages = rng.integers(60, 1_200, (4_000, 10))
    items = np.vstack([cheap_pages, rng.integers(60, size=(30, 10))])
    is_order = np.zeros(items.shape, bool)
    is_order[:4_015, 0] = True
    log = Mock(**{"encoder.layout.targets.last": 0, "encoder.config.money": {"gmv": "price"}})
    log.encoder.money.return_value = Money({"gmv": prices[items].ravel()}, items.ravel() + 1)
    examples = Mock(positives=is_order.reshape(-1, 1), weights=np.ones(items.size))
    seen = Prices.gather(None, Mock(lengths=np.full(len(items), 10)), examples, log)
    evidence = Prices.fit(log, [seen], EarlierSums())[0].evidence["gmv"]

    def demand(pages, factor=1):
        lengths = np.full(len(pages), pages.shape[1])
        return evidence.demand((prices[pages] * factor).ravel(), pages.ravel() + 1, lengths).reshape(pages.shape)

    among_cheap = np.column_stack([np.arange(60), cheap_pages[:60]])
    assert demand(np.arange(60).reshape(6, 10)).min() == 1 and demand(among_cheap)[:, 0].mean() > 0.9
    assert (demand(cheap_pages) == 1).all()
    assert demand(cheap_pages[:50], np.where(np.arange(10), 1, 50))[:, 0].max() < 0.01


def test_a_page_of_new_dear_items_is_not_ranked_cheapest_first(model):
    page = pl.DataFrame(
        {"item": range(900, 908), "price": np.linspace(2e4, 4e4, 8), "quality": 0, "margin": 1, "page": 1}
    )
    assert (model.rank(page, explain=True)["why_@price"] == 0).all()
