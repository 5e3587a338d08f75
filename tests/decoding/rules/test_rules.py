"""Rules against brute force, with an oracle that shares no code with them."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.config.rules import Rule
from slaterank.decoding.rules.constraints import Constraints, StackRules
from slaterank.decoding.rules.look_ahead import LookAhead
from slaterank.model.answer import Exploration, PageRequest
from slaterank.model.request import RankRequest
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny

CONTEXT = {"country": "TH", "age": 30, "before": [1]}
SEARCHES = [{}, {"beam": 3}, {"shortlist": 2}]


def values_of(item, rule):
    value = item[rule["column"]]
    return set(value) if isinstance(value, list) else {value} - {None}


def is_member(item, rule):
    return bool(values_of(item, rule) & set(rule.get("values") or rule["exclude"]))


def holds(page, rule, candidates):
    if "at_most" in rule:
        windows = (page[max(0, end - rule["within"]) : end] for end in range(1, len(page) + 1))
        counts = (Counter(value for item in window for value in values_of(item, rule)) for window in windows)
        return all(max(own.values(), default=0) <= rule["at_most"] for own in counts)
    members = [slot for slot, item in enumerate(page, 1) if is_member(item, rule)]
    if "at_least" in rule:
        return sum(slot <= rule["top"] for slot in members) >= rule["at_least"]
    if "slots" in rule:
        supply = sum(is_member(item, rule) for item in candidates)
        return members == [slot for slot in sorted(rule["slots"]) if slot <= len(page)][:supply]
    return not members


def draw_rules(rng):
    forms = [
        {"column": "colour", "at_most": 1, "within": int(rng.integers(2, 4))},
        {"column": "labels", "at_most": int(rng.integers(1, 3)), "within": 3},
        {"column": "new", "values": [True], "at_least": int(rng.integers(1, 3)), "top": int(rng.integers(2, 5))},
        {"column": "labels", "values": ["ad"], "slots": sorted(rng.choice([1, 2, 3, 4, 5], 2, replace=False).tolist())},
        {"column": "stock", "exclude": [0]},
    ]
    return [forms[at] for at in rng.choice(len(forms), rng.integers(1, 5), replace=False)]


def draw_items(rng):
    return [
        {
            "item": item,
            "price": 5.0 + item,
            "quality": round(rng.normal(), 2),
            "colour": rng.choice(["red", "blue", "green", None]),
            "labels": [tag for tag in ("ad", "sale", "eco") if rng.random() < 0.25],
            "new": bool(rng.random() < 0.5),
            "stock": int(rng.integers(6)),
        }
        for item in rng.permutation(tiny.ITEMS)[: rng.integers(1, 8)].tolist()
    ]


def check(items, rules, size, placed, pins=None):
    by_id = {item["item"]: item for item in items}
    excluding = [rule for rule in rules if "exclude" in rule]
    left = [item for item in items if not any(is_member(item, rule) for rule in excluding)]
    page = [by_id[entry["item"]] for entry in placed]
    length = min(size, len(left))

    def is_legal(order):
        is_pinned = all(order[slot - 1]["item"] == int(item) for item, slot in (pins or {}).items())
        return is_pinned and all(holds(order, rule, left) for rule in rules)

    assert len(page) == len({item["item"] for item in page}) == length and all(item in left for item in page)
    is_possible = not length or any(map(is_legal, permutations(left, length)))
    assert (not length or is_legal(page)) == is_possible == (not any(entry["breaks_rule"] for entry in placed))
    assert all(entry["rule"] for entry in placed if entry["breaks_rule"] and "rule" in entry)
    return is_possible


@pytest.mark.parametrize("seed", range(12))
def test_every_rule_holds_wherever_some_page_meets_them_all(cli, exported, int8, tmp_path, seed):
    exported = int8 if seed % 2 else exported
    rng = np.random.default_rng(seed)
    search = SEARCHES[seed % 3]
    rules = draw_rules(rng)
    size = int(rng.integers(2, 7))
    pages = [draw_items(rng) for _ in range(30)]
    folder = tiny.with_rank(shutil.copytree(exported, tmp_path / "model"), rules=rules)
    rows = [{"page": at, **CONTEXT, **item} for at, items in enumerate(pages) for item in items]
    (table := pl.DataFrame(rows, infer_schema_length=None)).write_parquet(tmp_path / "in.parquet")
    flags = [f"--{key}={value}" for key, value in search.items()]
    cli("rank", folder, tmp_path / "in.parquet", "--out", tmp_path / "out.parquet", "--page-size", size, *flags)
    ranked = sr.load(folder).rank(table, size, **search)
    assert ranked.equals(pl.read_parquet(tmp_path / "out.parquet"))

    client = TestClient(create_app(Settings(exported, **search)))
    for at, items in enumerate(pages):
        body = {"context": CONTEXT, "items": items, "page_size": size, "rules": rules}
        placed = client.post("/rank", json=body).json()["items"]
        check(items, rules, size, placed)
        assert [entry["item"] for entry in placed] == ranked.filter(page=at)["item"].to_list()


def answer(model, items, exploration=None, search=None, **more):
    request = RankRequest.model_validate(json.loads(json.dumps({"context": CONTEXT, "items": items, **more})))
    return PageRequest(model.internal, request).answer(exploration=exploration, **search or {}).items


@pytest.mark.slow
def test_rules_hold_around_a_pin_and_after_shuffling(model):
    rng = np.random.default_rng(0)
    outcomes = Counter()
    shuffled = 0
    for trial in range(300):
        rules = [rule for rule in draw_rules(rng) if "slots" not in rule]
        items = draw_items(rng)
        pinned = next((item["item"] for item in items if item["stock"]), None)
        size = min(5, sum(item["stock"] > 0 for item in items))
        if rules and size:
            pins = {str(pinned): int(rng.integers(size)) + 1}
            placed = answer(model, items, Exploration(rng), SEARCHES[trial % 3], rules=rules, pins=pins, page_size=size)
            outcomes[check(items, rules, size, placed, pins)] += 1
            shuffled += any(entry["shuffled"] for entry in placed)
            assert placed[pins[str(pinned)] - 1]["item"] == pinned
    assert min(outcomes[True], outcomes[False], shuffled) > 30


def test_rules_look_ahead_on_a_long_page(model):
    items = [{"item": at, "price": 9.0, "quality": 2.0, "colour": f"c{at}"} for at in range(49)]
    items += [{"item": 100 + at, "price": 1.0, "quality": -2.0, "colour": "grey"} for at in range(50)]
    placed = answer(model, items, rules=[{"column": "colour", "at_most": 1, "within": 2}])
    assert all(entry["item"] >= 100 for entry in placed[::2]) and not any(entry["breaks_rule"] for entry in placed)


def meets_two_caps_a_quota_and_reserved_slots(seed):
    rng = np.random.default_rng(seed)

    def skewed(values):
        weights = 1 / np.arange(1, values + 1) ** rng.choice([0.5, 1])
        return 1 + rng.choice(values, 30, p=weights / weights.sum())

    rules = [
        Rule(column="paid", values=[1], slots=[3, 8, 15]),
        Rule(column="new", values=[1], at_least=3, top=10),
        Rule(column="brand", at_most=1, within=int(rng.choice([3, 4]))),
        Rule(column="seller", at_most=2, within=int(rng.choice([5, 6, 8]))),
    ]
    keys = [
        own.astype(np.int32)[:, None] for own in (rng.random(30) < 0.15, rng.random(30) < 0.2, skewed(8), skewed(6))
    ]
    constraints = replace(Constraints.none(30), rules=rules, keys=keys, applies=np.ones((30, 4), bool))
    guide = LookAhead(StackRules(constraints, np.arange(30)[None], np.ones((1, 30), bool), np.array([20])))
    return len(guide.kept) == len(rules)


def test_restarts_find_the_pages_on_which_one_descent_gives_up():
    """An integer program shows that each of these can meet all four rules."""
    assert all(map(meets_two_caps_a_quota_and_reserved_slots, (9, 14, 21, 22, 51, 74, 109, 134, 135, 137, 140)))


def test_a_pin_counts_for_the_rules(model):
    items = [
        {"item": at, "price": price, "colour": colour}
        for at, (price, colour) in enumerate([(99, "a"), (9, "b"), (1, "a")])
    ]
    placed = answer(model, items, pins={"2": 1}, rules=[{"column": "colour", "at_most": 1, "within": 2}])
    assert [entry["item"] for entry in placed] == [2, 1, 0]


def test_conflicts_have_one_order_and_the_answer_names_what_gave_way(model):
    items = [{"item": at, "price": 9.0, "ad": at == 0, "colour": "red", "stock": at} for at in range(4)]
    slots = {"column": "ad", "values": [True], "slots": [2]}
    varied = {"column": "ad", "at_least": 1, "top": 1, "values": [True]}
    placed = answer(model, items, rules=[varied, slots])
    assert [(entry["rule"], entry["breaks_rule"]) for entry in placed[:2]] == [
        (Rule(**varied).name, True),
        (Rule(**slots).name, False),
    ]
    placed = answer(model, items, rules=[slots], pins={"0": 4})
    assert (placed[3]["item"], placed[3]["rule"], placed[3]["breaks_rule"]) == (0, Rule(**slots).name, True)
    placed = answer(model, items, rules=[{"column": "stock", "exclude": [0]}], pins={"0": 1})
    assert sorted(entry["item"] for entry in placed) == [1, 2, 3]


def test_a_rule_on_a_catalogue_number_binds_and_a_column_that_nobody_has_is_named(exported, tmp_path):
    tiny.catalogue().with_columns(stock=pl.col("item") % 2).write_parquet(tmp_path / "items.parquet")
    client = TestClient(create_app(Settings(exported, tmp_path / "items.parquet")))
    rules = [{"column": "stock", "exclude": [0]}, {"column": "stok", "exclude": [1]}]
    found = client.post("/rank", json={"items": [{"item": at} for at in range(4)], "rules": rules}).json()
    assert sorted(entry["item"] for entry in found["items"]) == [1, 3] and found["missing_rule_columns"] == ["stok"]
    assert 'slaterank_missing_rule_columns_total{column="(request)"} 1' in client.get("/metrics").text


def test_a_request_may_replace_the_weights(model):
    (entry,) = answer(model, [{"item": 1, "price": 10.0}], value={"click": 2, "gmv": 1})
    assert entry["value"] == pytest.approx(2 * entry["p_click"] + 10 * entry["p_order"])


def test_evaluate_prices_each_rule(cli, served, tmp_path):
    rules = [{"column": "brand", "exclude": ["b0", "b1"]}, {"column": "brand", "at_most": 9, "within": 9}]
    tiny.log(60, seed=1).write_parquet(log := tmp_path / "log.parquet")
    out = cli("evaluate", tiny.with_rank(served, rules=rules), log, "--json", "--report", tmp_path / "r.html")[1]
    costly, idle = json.loads(out)["rules"]
    assert costly["binds"] > 0.8 and 0.3 < costly["cost"] < 0.6 and idle["binds"] == idle["cost"] == 0
    assert "brand: exclude" in (tmp_path / "r.html").read_text()
