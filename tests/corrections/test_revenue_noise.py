import numpy as np

from slaterank.corrections import revenue


def test_an_input_that_tells_nothing_of_the_revenue_is_hardly_ever_used_and_one_that_does_is():
    rng = np.random.default_rng(0)

    def is_used(effect):
        classes = rng.integers(8, size=700)
        ratios = rng.choice([1, 1, 1, 2], 700) * (1 + effect * (classes == 0))
        return revenue._shrunk(ratios / ratios.mean() - 1, classes)[0] >= revenue._SIGNIFICANT

    assert np.mean([is_used(0) for _ in range(4_000)]) < 0.004
    assert np.mean([is_used(0.3) for _ in range(100)]) > 0.9
