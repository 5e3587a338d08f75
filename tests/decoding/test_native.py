"""The compiled module against ONNX Runtime and the NumPy search, on a network whose every part matters."""

from dataclasses import replace

import numpy as np
import pytest

import slaterank as sr
from slaterank.config.rules import Rule
from slaterank.corrections.pair_effects import PairEffects
from slaterank.corrections.pair_fitting import REACH
from slaterank.corrections.position_bias import PositionBias
from slaterank.decoding.decode import Search
from slaterank.decoding.native import library, page, quantising
from slaterank.decoding.native.backend import NativeBackend
from slaterank.decoding.rules import forms
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.rules.matching import BoundRule
from slaterank.decoding.scorer import Scorer
from slaterank.decoding.search import Candidates, build_pages
from slaterank.features.columns import Cells
from slaterank.features.layout import MISSING_NUMBER
from tests import tiny

pytestmark = pytest.mark.skipif(not tiny.COMPILES_THE_SEARCH, reason="It needs a compiler and x86")
RANKED = ["columns.upstream_rank=rank", "groups.upstream={rank: number}"]
VARIANTS = [
    ["width=72", "heads=2", "tokens={item: 2}"],
    ["width=16", "gates=[out, k]", "residual=false", "layers=3", "tokenizer=field", "energy_norm=false"],
]


@pytest.fixture(scope="module", params=VARIANTS, ids=["default", "other options"])
def trained(request):
    config = tiny.config("train.epochs=1", *RANKED, *(f"model.{own}" for own in request.param))
    log = tiny.log(40).with_columns(rank="position")
    ranker = sr.train(config, log, items=tiny.catalogue()).internal
    rng = np.random.default_rng(0)
    weights = {
        name: own + rng.normal(0, 0.6 / np.sqrt(own.shape[-1]), own.shape).astype(np.float32)
        if name.startswith(
            ("decoder.", "head.", "relations.", "pointwise.", "mixer.", "embedder.own", "extrapolation.")
        )
        else own
        for name, own in ranker.training.weights.items()
    }
    return replace(ranker, training=replace(ranker.training, weights=weights))


@pytest.fixture(scope="module")
def exact(trained):
    return tiny.exported(sr.Model(trained)).internal


def native_backend(ranker):
    assert library.is_available()
    return NativeBackend(ranker.encoder.layout, ranker.scorer.backend, ranker.export.step_weights)


def test_every_kernel_gives_the_logits_of_onnx_runtime(exact, monkeypatch):
    reference = exact.scorer.backend
    rows = np.arange(60)[None]
    states = reference.encode(exact.sample.take(rows[0]))
    expected = reference.shown(states, rows)
    for kernel in range(1, quantising.best_kernel() + 1):
        monkeypatch.setattr(quantising, "best_kernel", lambda kernel=kernel: kernel)
        errors = np.abs(native_backend(exact).shown(states, rows) - expected)
        assert errors.mean() < 0.04 * expected.std(axis=1).mean()


def test_the_graphs_give_the_item_states_of_pytorch_at_the_edges_and_from_the_cache(trained, exact):
    layout = exact.encoder.layout
    inputs = exact.sample.take(np.arange(len(exact.sample.ids)))
    inputs.numbers[::3] = MISSING_NUMBER
    inputs.numbers[1::7] = 1
    inputs.ids[::4, 1:] = 0
    inputs.dense[::5] *= 20  # beyond the clip
    for columns, array in zip(
        layout.columns_of([*layout.fields_of("page"), layout.declared["before"]]).values(), inputs, strict=True
    ):
        array[:60, columns] = array[1, columns]  # one long page
    changed = inputs.take(np.arange(len(inputs.ids)))
    changed.dense[:, layout.declared["vec"].start] += 1
    for rows in (inputs, inputs, changed, inputs.take(np.s_[:1])):
        for own, theirs in zip(exact.scorer.backend.encode(rows), trained.scorer.backend.encode(rows), strict=True):
            assert own == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def int8_with(ranker, weights):
    record = ranker.record.model_copy(update={"int8": True})
    return replace(ranker, record=record, export=replace(ranker.export, step_weights=weights))


def test_a_missing_or_misshapen_weight_is_refused(exact):
    weights = exact.export.step_weights
    for name in weights:
        with pytest.raises(sr.SlaterankError, match=f"`{name}` is missing"):
            _ = int8_with(exact, {other: own for other, own in weights.items() if other != name}).scorer
    with pytest.raises(sr.SlaterankError, match=r"`relations.out.weight` has the shape"):
        _ = int8_with(exact, weights | {"relations.out.weight": weights["relations.out.weight"][:, 1:]}).scorer


def test_a_network_that_c_does_not_know_or_gets_wrong_is_served_by_its_graphs(exact, caplog):
    weights = exact.export.step_weights
    assert int8_with(exact, weights).scorer.backend.name.startswith("native")
    for change in ({"decoder.extra.weight": np.ones(3)}, {"head.bias": weights["head.bias"] + 1}):
        caplog.clear()
        scorer = int8_with(exact, weights | change).scorer
        assert scorer.backend.name == "onnx-int8" and scorer.compiled_search is None
        assert "The compiled module is not used" in caplog.text


def test_a_rule_form_that_c_does_not_know_is_kept_by_the_numpy_search(exact, monkeypatch):
    class NeverOnTop(forms.Slots):
        def violations(self, partial):
            return self._members[partial.page] & (partial.placed.shape[1] == 0)

    monkeypatch.setitem(forms.FORMS, "slots", NeverOnTop)
    _, compiled = scorers(exact, np.random.default_rng(0))
    marks = Cells.of([["ad"]] * 9 + [[]])
    constraints = Constraints.of(
        {BoundRule(Rule(column="mark", values=["ad"], slots=[1]), tiny.config()): True}, lambda _: marks, 10
    )
    candidates = Candidates(exact.sample.take(np.s_[:10]), np.array([10]), np.ones((10, 2)), constraints)
    placed = build_pages(compiled, candidates, Search(5))
    assert placed.row[0] == 9 and not placed.breaks_rule.any()


def random_page(ranker, rng):
    count = int(rng.integers(1, 40))
    tags = Cells.of([[f"t{at}" for at in rng.integers(5, size=rng.integers(3))] for _ in range(count)])
    rules = [
        Rule(column="tags", at_most=int(rng.integers(1, 3)), within=int(rng.integers(3, 6))),
        Rule(column="tags", values=["t0"], at_least=2, top=int(rng.integers(2, 9))),
        Rule(column="tags", values=["t1"], slots=[2, 5]),
    ]
    constraints = Constraints.of(
        {BoundRule(rule, tiny.config()): True for rule in rules if rng.random() < 0.4}, lambda _: tags, count
    )
    if rng.random() < 0.3:
        constraints.pinned_slots[rng.integers(count)] = rng.integers(8)
    inputs = ranker.sample.take(rng.permutation(len(ranker.sample.ids))[:count])
    return Candidates(inputs, np.array([count]), rng.uniform(0.5, 2, (count, 2)), constraints)


def scorers(ranker, rng):
    """With the NumPy search, and with the compiled one."""
    backend = native_backend(ranker)
    bias = PositionBias(rng.normal(size=(5, 2)), np.array([1, 0.7, 0.5]))
    pairs = PairEffects({"brand": rng.normal(0, 0.5, (REACH, 5, 5, 2)).astype(np.float32)})
    pairs.repeats["brand"] = rng.normal(0, 0.5, (2**REACH, 2)).astype(np.float32)
    pairs.tables["brand"][:, 0] = 0  # index 0 stands for no item above
    plain = Scorer(backend, ranker.encoder.layout, bias, pairs)
    search = page.CompiledSearch(plain, backend)
    return plain, replace(plain, compile_search=lambda _: search)


def test_the_compiled_search_builds_the_pages_of_the_numpy_search(exact):
    plain, compiled = scorers(exact, rng := np.random.default_rng(0))
    for _ in range(150):
        candidates = random_page(exact, rng)
        shortlist = int(rng.choice([0, 1, 3, 9, 12, 12]))
        search = Search(int(rng.integers(1, 14)), 1, shortlist, int(rng.choice([3, 100])))
        expected, found = (build_pages(scorer, candidates, search) for scorer in (plain, compiled))
        assert found.row.tolist() == expected.row.tolist()
        assert found.rule.tolist() == expected.rule.tolist()
        assert found.breaks_rule.tolist() == expected.breaks_rule.tolist()
        assert found.logits == pytest.approx(expected.logits, abs=1e-4)


def test_scoring_only_those_that_could_win_keeps_the_value_and_the_true_logits(exact, monkeypatch):
    plain, compiled = scorers(exact, rng := np.random.default_rng(1))
    monkeypatch.setattr("slaterank.decoding.shortlist.HEADROOM", 1e30)  # the compiled search has its constants already
    values = np.zeros(2)
    for _ in range(60):
        candidates = random_page(exact, rng)
        pages = [build_pages(scorer, candidates, Search(10, shortlist=12)) for scorer in (plain, compiled)]
        values += [own.value.sum() for own in pages]
        states = plain.backend.encode(candidates.inputs)
        categories = plain.pair_effects.categories(candidates.inputs.take(pages[1].row), plain.layout)
        shown = plain.backend.shown(states, pages[1].row[None])[0] + plain.pair_effects.shown(categories, pages[1].slot)
        assert pages[1].logits == pytest.approx(shown, abs=1e-4)
    assert values[1] > 0.995 * values[0]
