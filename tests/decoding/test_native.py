"""The compiled module against ONNX Runtime and the NumPy search, on a network whose every part matters."""

import platform
import shutil
from dataclasses import replace

import numpy as np
import pytest

import slaterank as sr
from slaterank.config import Rule
from slaterank.decoding.decode import Search
from slaterank.decoding.native import library, page
from slaterank.decoding.native.backend import NativeBackend
from slaterank.decoding.native.embedder import NativeEmbedder
from slaterank.decoding.onnx_backend import Graph
from slaterank.decoding.pair_effects import REACH, PairEffects
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.scorer import PositionBias, Scorer
from slaterank.decoding.search import Candidates, build_pages
from slaterank.features.block import Ids
from slaterank.features.layout import MISSING_NUMBER
from tests import tiny

pytestmark = pytest.mark.skipif(
    not shutil.which("cc") or platform.machine() != "x86_64", reason="It needs a compiler and x86"
)
RANKED = ["columns.upstream_rank=rank", "groups.upstream={rank: number}"]
VARIANTS = [
    ["width=72", "heads=2", "tokens={item: 2}"],
    ["width=16", "gates=[out, k]", "residual=false", "layers=3", "tokenizer=field", "energy_norm=false"],
]


@pytest.fixture(scope="module", params=VARIANTS, ids=["default", "other options"])
def exact(request):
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
    return tiny.exported(sr.Model(replace(ranker, training=replace(ranker.training, weights=weights)))).internal


def native_backend(ranker):
    assert library.is_available()
    return NativeBackend(ranker.encoder.layout, ranker.graphs, ranker.native_weights)


def test_every_kernel_gives_the_states_and_logits_of_onnx_runtime(exact, monkeypatch):
    reference = exact.scorer.backend
    rows = np.arange(60)[None]
    inputs = exact.sample.take(rows[0])
    inputs.ids[:, exact.encoder.layout.declared["country"].start] = 2  # so that all rows share the user's token
    inputs.numbers[:, exact.encoder.layout.declared["age"].start] = 0.3
    states = reference.encode(inputs)
    expected = reference.shown(states, rows)
    for kernel in range(1, library.best_kernel() + 1):
        monkeypatch.setattr(library, "best_kernel", lambda kernel=kernel: kernel)
        backend = native_backend(exact)
        for own, theirs in zip(backend.encode(inputs), states, strict=True):
            assert np.abs(own - theirs).mean() <= 0.05 * theirs.std(axis=0).mean()
        assert np.abs(backend.shown(states, rows) - expected).mean() < 0.04 * expected.std(axis=1).mean()


def test_the_compiled_embedder_gives_the_rows_of_onnx_runtime(exact):
    layout = exact.encoder.layout
    inputs = exact.sample.take(np.arange(len(exact.sample.ids)))
    inputs.numbers[::3] = MISSING_NUMBER
    inputs.numbers[1::7] = 1
    inputs.numbers[2::7, layout.upstream_rank.start] = 1.5  # below the last rank that was shown
    inputs.ids[::4, 1:] = 0
    inputs.dense[::5] *= 20  # beyond the clip
    embedder = NativeEmbedder(layout, exact.native_weights, native_backend(exact).weights)
    expected = Graph(exact.graphs["embed"], 1)(inputs._asdict())
    for own, theirs in zip(embedder(inputs), expected, strict=True):
        assert own == pytest.approx(theirs, rel=1e-3, abs=1e-4)


def random_page(ranker, rng):
    count = int(rng.integers(1, 40))
    tags = Ids.of_lists([[f"t{at}" for at in rng.integers(5, size=rng.integers(3))] for _ in range(count)])
    rules = [
        Rule(column="tags", at_most=int(rng.integers(1, 3)), within=int(rng.integers(3, 6))),
        Rule(column="tags", values=["t0"], at_least=2, top=int(rng.integers(2, 9))),
        Rule(column="tags", values=["t1"], slots=[2, 5]),
    ]
    constraints = Constraints.of([rule for rule in rules if rng.random() < 0.4], lambda _: tags, count)
    if rng.random() < 0.3:
        constraints.pinned_slots[rng.integers(count)] = rng.integers(8)
    inputs = ranker.sample.take(rng.permutation(len(ranker.sample.ids))[:count])
    return Candidates(inputs, np.array([count]), rng.uniform(0.5, 2, (count, 2)), constraints)


def scorers(ranker, rng):
    """With the NumPy search, and with the compiled one."""
    backend = native_backend(ranker)
    bias = PositionBias(rng.normal(size=(5, 2)), np.array([1, 0.7, 0.5]))
    pairs = PairEffects({"brand": rng.normal(0, 0.5, (REACH, 5, 5, 2)).astype(np.float32)})
    pairs.tables["brand"][:, 0] = 0  # index 0 stands for no item above
    plain = Scorer(backend, ranker.encoder.layout, bias, pairs)
    return plain, replace(plain, compiled_search=page.CompiledSearch(plain, backend))


def test_the_compiled_search_builds_the_pages_of_the_numpy_search(exact, monkeypatch):
    monkeypatch.setattr(page, "HEADROOM", 1e30)
    plain, compiled = scorers(exact, rng := np.random.default_rng(0))
    for _ in range(150):
        candidates = random_page(exact, rng)
        # NumPy fills a long shortlist up with candidates that a rule bars, and the compiled search does not.
        is_free = not candidates.constraints.rules and (candidates.constraints.pinned_slots < 0).all()
        shortlist = int(rng.choice([0, 1, 3, 9 if is_free else 4]))
        search = Search(int(rng.integers(1, 14)), 1, shortlist, int(rng.choice([3, 100])))
        expected, found = (build_pages(scorer, candidates, search) for scorer in (plain, compiled))
        assert found.row.tolist() == expected.row.tolist()
        assert found.rule.tolist() == expected.rule.tolist()
        assert found.breaks_rule.tolist() == expected.breaks_rule.tolist()
        assert found.logits == pytest.approx(expected.logits, abs=1e-4)


def test_scoring_only_those_that_could_win_keeps_the_value_and_the_true_logits(exact):
    plain, compiled = scorers(exact, rng := np.random.default_rng(1))
    values = np.zeros(2)
    for _ in range(60):
        candidates = random_page(exact, rng)
        pages = [build_pages(scorer, candidates, Search(10, shortlist=12)) for scorer in (plain, compiled)]
        values += [own.value.sum() for own in pages]
        shown = plain.shown_logits(candidates.inputs.take(pages[1].row), np.array([len(pages[1].row)]))
        assert pages[1].logits == pytest.approx(shown, abs=0.03)
    assert values[1] > 0.98 * values[0]
