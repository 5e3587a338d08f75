"""Checking an export against its model, on logits and on the value of its pages.

Probabilities would not do: at a low click rate, a model that always says 0 is close to any other.
"""

import logging
from dataclasses import replace

import numpy as np

from slaterank.decoding.decode import Search
from slaterank.decoding.rules.constraints import Constraints
from slaterank.decoding.scorer import Scorer
from slaterank.decoding.search import Candidates, build_pages
from slaterank.errors import ModelError
from slaterank.model.ranker import Ranker

log = logging.getLogger(__name__)

_LENGTHS = np.array([1, 11, 11, 11, 40, 40, 40, 40, 40])  # a page of one, a stack of equal pages, and long ones
_PAGE_SIZE = 10
_FLOAT_ERROR = 1e-3  # in logits
_MEAN_INT8_ERROR = 0.1  # in logits
_KEPT_VALUE = 0.99


def check_export(original: Ranker, exported: Ranker) -> None:
    """Both backends of an int8 export are checked, since the machine that serves it may have either."""
    candidates = _candidates(original)
    graphs_alone = replace(exported, export=exported.export and replace(exported.export, step_weights={}))
    scorers = {scorer.backend.name: scorer for scorer in (graphs_alone.scorer, exported.scorer)}
    for name, scorer in scorers.items():
        errors, kept = _compare(original.scorer, scorer, candidates)
        is_int8 = exported.record.int8
        is_close = errors.mean() <= _MEAN_INT8_ERROR if is_int8 else errors.max() <= _FLOAT_ERROR
        if not (is_close and kept >= _KEPT_VALUE):
            fix = "Export without --int8." if is_int8 else "Check the library versions against constraints.txt."
            raise ModelError(
                f"The export's logits differ from PyTorch's by {errors.mean():.2g} on average and up to"
                f" {errors.max():.2g}, and its pages keep {kept:.1%} of the value. {fix}"
            )
        log.info(
            f"{name}: logits within {errors.mean():.1g} of the model's on average; pages keep {kept:.2%} of the value."
        )


def shortlist_holds(original: Ranker, exported: Ranker, shortlist: int) -> bool:
    return _compare(original.scorer, exported.scorer, _candidates(original), shortlist)[1] >= _KEPT_VALUE


def _candidates(ranker: Ranker) -> Candidates:
    sample = ranker.sample_rows()
    targets = ranker.encoder.layout.targets
    rows = np.arange(_LENGTHS.sum()) % len(sample.ids)
    weights = np.broadcast_to(targets.gains[:, -1], (len(rows), len(targets)))
    return Candidates(sample.take(rows), _LENGTHS, weights, Constraints.none(len(rows)))


def _compare(reference: Scorer, scorer: Scorer, candidates: Candidates, shortlist: int = 0) -> tuple[np.ndarray, float]:
    """The errors of `scorer`'s logits, as shown and as decoded, and what its pages are worth to `reference`."""
    inputs = candidates.inputs
    sizes = np.minimum(_LENGTHS, _PAGE_SIZE)
    best = build_pages(reference, candidates, Search(_PAGE_SIZE))
    placed = build_pages(scorer, candidates, Search(_PAGE_SIZE, shortlist=shortlist))
    true_logits = reference.shown_logits(inputs.take(placed.row), sizes)
    shown_errors = scorer.shown_logits(inputs, _LENGTHS) - reference.shown_logits(inputs, _LENGTHS)
    errors = [placed.logits - true_logits, shown_errors]
    value = (reference.probabilities(true_logits, placed.slot) * candidates.value_weights[placed.row]).sum()
    return np.abs(np.concatenate(errors)), float(value / best.value.sum())
