"""The bootstrap over buckets of users. All estimates share its draws, so their errors pair up."""

from functools import cache

import numpy as np

BUCKETS = 2_048
DRAWS = 1_000


@cache
def resampling() -> np.ndarray:
    """[1 + DRAWS, BUCKETS]: how often each draw takes each bucket. The first takes all of them once."""
    return np.vstack([np.ones(BUCKETS), np.random.default_rng(0).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, DRAWS)])
