"""The compiled kernels against the NumPy ones, on seeded random blocks with ties, gaps and repeated ids."""

import shutil
from importlib import import_module

import numpy as np
import pytest

from slaterank.features.hashing import hash_ids
from slaterank.features.kernels import reference

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="It needs a compiler")
IDS = np.append(0, hash_ids([str(at) for at in range(30)]))


@pytest.fixture(scope="module")
def compiled():
    return import_module("slaterank.features.kernels.compiled")


def ids(rng, rows):
    return IDS[rng.integers(rng.integers(1, len(IDS)), size=(rows, rng.integers(1, 7)))]


def vectors(rng, rows, width):
    """With a last column that flags the missing ones, and some of length 0."""
    is_missing = rng.random((rows, 1)) < 0.2
    values = rng.normal(size=(rows, width)) * ~is_missing * (rng.random((rows, 1)) < 0.9)
    return np.hstack([values, is_missing]).astype(np.float32)


def pages(rng):
    lengths = rng.integers(1, rng.choice([3, 40, 300]), size=rng.integers(1, 5))
    return lengths, rng.uniform(0.1, 1, lengths.sum()) if rng.random() < 0.5 else np.ones(lengths.sum())


def histories(rng, catalogue_rows):
    repeats = rng.integers(1, 9, size=rng.integers(1, 5))
    past_rows = rng.integers(-1, catalogue_rows, size=(len(repeats), rng.integers(1, 14)))
    return past_rows, np.arange(len(repeats)).repeat(repeats)


def find_case(rng):
    return np.sort(rng.choice(IDS, rng.integers(40))), ids(rng, rng.integers(50)).T


def interpolate_case(rng):
    knots = np.unique(np.append(rng.normal(size=rng.integers(70)), [-0.5, 0.5])) * 10.0 ** rng.choice([-310, 0, 150])
    values = np.concatenate([knots, knots * rng.normal(1, 0.3, len(knots)), [np.nan, 0, -1.7e308, 1.7e308]])
    return np.tile(values, (3, 1)), np.tile(knots, (3, 1)), np.array([len(knots), rng.integers(2), 2])


def to_float16_case(rng):
    halfway = (rng.integers(1024, 2047, 100) + 0.5) * 2.0 ** rng.integers(-30, 5, 100)
    spread = rng.normal(size=100) * 2.0 ** rng.integers(-30, 13, 100)
    return (np.concatenate([halfway, spread, [0, np.inf, np.nan, 65_504]]).astype(np.float32).reshape(4, -1)[:, 1:],)


def page_ranks_case(rng):
    lengths, weights = pages(rng)
    numbers = rng.random((3, len(weights))).round(rng.integers(3)).astype(np.float32)
    numbers[rng.random(numbers.shape) < [[0], [0.3], [1]]] = np.nan
    return numbers, lengths, weights


def shared_share_case(rng):
    lengths, weights = pages(rng)
    return ids(rng, len(weights)), lengths, weights


def mean_cosine_case(rng):
    lengths, weights = pages(rng)
    return vectors(rng, len(weights), rng.integers(50)), lengths, weights


def history_overlap_case(rng):
    past_rows, of_row = histories(rng, 20)
    return ids(rng, len(of_row)), ids(rng, 20), past_rows, of_row, (past_rows >= 0).sum(axis=1)[of_row]


def history_cosines_case(rng):
    past_rows, of_row = histories(rng, 20)
    width = rng.integers(50)
    return vectors(rng, len(of_row), width), vectors(rng, 20, width), past_rows, of_row


@pytest.mark.parametrize(
    ("case", "tolerance"),
    [
        (find_case, 0),
        (interpolate_case, 0),
        (to_float16_case, 0),
        (page_ranks_case, 1e-5),
        (shared_share_case, 1e-6),
        (mean_cosine_case, 1e-5),
        (history_overlap_case, 1e-6),
        (history_cosines_case, 1e-6),
    ],
)
def test_a_compiled_kernel_gives_the_numpy_kernels_result(compiled, case, tolerance):
    name = case.__name__.removesuffix("_case")
    rng = np.random.default_rng(0)
    for _ in range(200):
        arguments = case(rng)
        found = getattr(compiled, name)(*arguments)
        expected = getattr(reference, name)(*arguments)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def test_an_array_of_the_wrong_type_is_refused(compiled):
    with pytest.raises(TypeError):
        compiled.loops.find(IDS, IDS, np.empty(len(IDS), np.int32))


def test_the_compiled_row_hashes_are_numpys(compiled):
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(9, 7)).astype(np.float32), np.array([5, 0, 2]), rng.integers(2**63, size=3) | 1
    found, expected = np.ones((2, 9), np.int64)
    compiled.add_row_hashes(*arguments, found)
    reference.add_row_hashes(*arguments, expected)
    assert found.tolist() == expected.tolist() and len(set(found)) == 9


def test_the_compiled_reader_of_fields_gives_pythons_result(compiled):
    rng = np.random.default_rng(0)
    values = [1.5, -2, True, None, float("inf"), float("nan"), 2**70, 10**400, "3", [1]]
    names = [f"field {at}" for at in range(600)]
    wanted = {name: at for at, name in enumerate(names[::2])}
    for count in range(6):
        items = [
            {names[at]: values[rng.integers(len(values))] for at in np.flatnonzero(rng.random(600) < 0.95)}
            for _ in range(count)
        ]
        found, expected = compiled.read_fields(items, wanted), reference.read_fields(items, wanted)
        assert found.names == expected.names and found.are_plain.tolist() == expected.are_plain.tolist()
        np.testing.assert_array_equal(found.numbers[found.are_plain], expected.numbers[found.are_plain])
