"""The encoder's inner loops: in C where the install found a compiler, and else in NumPy.

`reference.py` says what each one computes. Pages come one after another, and `lengths` gives their numbers of rows.
"""

import os
from importlib.util import find_spec

if os.environ.get("SLATERANK_NATIVE") != "0" and find_spec(f"{__package__}.loops"):
    from slaterank.features.kernels import compiled as _chosen
else:
    from slaterank.features.kernels import reference as _chosen  # type: ignore[no-redef]

find = _chosen.find
interpolate = _chosen.interpolate
add_row_hashes = _chosen.add_row_hashes
read_fields = _chosen.read_fields
to_float16 = _chosen.to_float16
page_ranks = _chosen.page_ranks
shared_share = _chosen.shared_share
mean_cosine = _chosen.mean_cosine
history_overlap = _chosen.history_overlap
history_cosines = _chosen.history_cosines
