"""What people had together: how it is counted, and that no row sees its own label."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import slaterank as sr
from slaterank.config import parse_config, resolve
from slaterank.features.block import RequestReader
from slaterank.features.derived.cooccurrence import PAIRS, VECTORS, pair_keys
from slaterank.features.hashing import hash_ids
from slaterank.io.notation import Notation
from slaterank.preparation.prepare import prepare
from slaterank.preparation.sources import Sources
from slaterank.workers import Workers
from tests import tiny

CONFIG = """
columns: {page: page, item: item, position: position, user: user, visitor: visitor}
labels: [click]
groups: {item: {item: category}, behaviour: {before: {kind: history, max_length: 20}}}
model: {width: 8, heads: 2}
train: {epochs: 1}
"""


def prepared(folder, log, *overrides, start=None, valid=None):
    config = resolve(parse_config(CONFIG, "test", overrides))
    return prepare(config, Sources(log, valid, None), folder, Workers(), start and start.internal)


def random_clicks(known_by, days=range(10), items=300):
    """Each of 600 shoppers sees a page a day. Clicks are luck, and enter the later histories."""
    rng = np.random.default_rng(0)
    histories = rng.integers(items, size=(600, 3)).tolist()
    pages = []
    for day in range(days.stop):
        for shopper, history in enumerate(histories):
            shown = rng.permutation(items)[:6]
            clicks = rng.random(6) < 0.25
            ids = {role: f"s{shopper}" if role == known_by else None for role in ("user", "visitor")}
            page = {"page": f"{day}-{shopper}", "time": datetime(2026, 1, 1) + timedelta(day), "before": history[-20:]}
            pages += [page | ids | {"item": shown.tolist(), "click": clicks.tolist()}] * (day in days)
            history += shown[clicks].tolist()
    log = pl.DataFrame(pages, schema_overrides={"user": pl.String, "visitor": pl.String}).explode("item", "click")
    return log.with_columns(position=pl.int_range(pl.len()).over("page"))


def aucs(data, chunks=None):
    examples = data.reader.examples(chunks or data.train_chunks())
    (field,) = (field for field in data.encoder.layout.fields if field.group == "@crosses")
    inputs = examples.inputs.dense[:, field.columns]
    assert (inputs.std(axis=0) > 0.01).all()
    return [roc_auc_score(examples.positives[:, 0], column) for column in inputs.T]


@pytest.mark.parametrize("known_by", ["user", "visitor", None])
@pytest.mark.parametrize("settings", [[], ["columns.time=time"], ["columns.time=time", "train.order=time"]])
def test_no_input_tells_of_random_clicks(tmp_path, known_by, settings):
    assert aucs(prepared(tmp_path, random_clicks(known_by), *settings)) == pytest.approx([0.5] * 7, abs=0.02)


def test_the_models_own_tables_would_tell_of_them(tmp_path):
    """So the test above can fail."""
    log = random_clicks("user")
    encoder = prepared(tmp_path, log).encoder
    (field,) = (field for field in encoder.layout.fields if field.group == "@crosses")
    block = RequestReader(encoder.parsers, Notation()).block({}, log.select("item", "before").to_dicts(), str)
    inputs = encoder.encode(block).inputs.dense[:, field.columns]
    assert max(roc_auc_score(log["click"], column) for column in inputs.T) > 0.6


def test_held_out_pages_and_warm_starts_are_told_nothing_either(tmp_path):
    held_out = prepared(tmp_path / "cold", random_clicks("user"))
    assert aucs(held_out, held_out.valid_chunks()) == pytest.approx([0.5] * 7, abs=0.035)

    config = parse_config(CONFIG, "test", ["columns.time=time"])
    start = sr.train(config, random_clicks("user", range(5, 10)))
    for name, days in {"later": range(10, 15), "late": range(5)}.items():
        data = prepared(tmp_path / name, random_clicks("user", days), "columns.time=time", start=start)
        assert aucs(data) == pytest.approx([0.5] * 7, abs=0.02)


def pages_of(*pages, first_day=0):
    """Each is a user, a history and the clicked item."""
    rows = [
        {"page": f"{first_day}-{at}", "user": user, "visitor": None, "before": before, "item": item, "click": click}
        for at, (user, before, clicked) in enumerate(pages)
        for item, click in ((clicked, 1), ("other", 0))
    ]
    time = pl.lit(datetime(2026, 1, 1) + timedelta(first_day))
    return pl.DataFrame(rows).with_columns(position=pl.int_range(pl.len()) % 2, time=time)


def count_of(encoder, one, other):
    rows = encoder.counts[VECTORS].keys.searchsorted(hash_ids([one, other]))
    is_listed = (encoder.counts[VECTORS].keys[rows] == hash_ids([one, other])).all()
    return float(encoder.counts[PAIRS][pair_keys(rows[:1], rows[1:])][0, 0]) * is_listed


def test_a_repeated_history_counts_once_by_distance_and_held_out_positives_never(tmp_path):
    log = pages_of(("u", ["a", "b"], "c"), ("u", ["a", "b", "c"], "d"), ("u", ["a", "b", "c"], "d"), ("v", ["a"], "b"))
    encoder = prepared(tmp_path, log, valid=pages_of(("w", ["a"], "d"), first_day=1)).encoder
    counts = [count_of(encoder, *pair) for pair in ("ab", "ac", "ad", "cd")]
    assert counts == pytest.approx(0.8 * np.array([2, 0.8, 0.64, 1]))  # shrunk to four folds of the five


def test_guests_are_never_one_person(tmp_path):
    log = pages_of(*[("(not set)", ["a"], "b")] * 3)
    encoder = prepared(tmp_path, log, "columns.time=time", "train.order=time").encoder
    assert count_of(encoder, "a", "b") == pytest.approx(0.8 * 3)


def test_a_warm_start_fades_the_counts_and_adds_only_what_is_new():
    config = parse_config(CONFIG, "test", ["columns.time=time"])
    first = sr.train(config, pages_of(("u", ["a", "b"], "c")))
    second = sr.train(config, pages_of(("u", ["a", "b", "c"], "d"), first_day=14), start=first)
    counts = [count_of(second.internal.encoder, *pair) for pair in ("ab", "cd")]
    assert counts == pytest.approx([0.8 / 2, 1])


def test_an_unknown_item_and_an_empty_history_are_neutral(model):
    (field,) = (field for field in model.internal.encoder.layout.fields if field.group == "@crosses")
    items = [
        {"item": 1, "before": [2, 3]},
        {"item": "new", "before": [2, 3]},
        {"item": 1},
        {"item": 1, "before": ["x"]},
    ]
    inputs = tiny.encode(model, items).inputs.dense[:, field.columns]
    assert inputs[0].any() and not inputs[1:].any()
