"""The daily gate. A stale model is a risk too, and a small shop can never prove a lift.

So a new version goes live unless a check shows harm.
"""

import numpy as np

from slaterank.config import Check
from slaterank.decoding.search import build_pages
from slaterank.deployment.layout import Deployment
from slaterank.deployment.requests import sampled_requests
from slaterank.evaluation.evaluate import Question, evaluate_log
from slaterank.evaluation.gate import (
    CALIBRATED,
    FEWEST_POSITIVES,
    Finding,
    check_findings,
    gain_sentence,
    relative_gains,
)
from slaterank.evaluation.results import Evaluation
from slaterank.evaluation.sums import interval
from slaterank.io.reading import Fetched, Split
from slaterank.io.storage import Place
from slaterank.logs.pages import Pages
from slaterank.model.batch import FilePages
from slaterank.model.ranker import Ranker
from slaterank.preparation.prepared import has_same_model
from slaterank.workers import Workers

_POSITIVES_TO_PROVE = 300  # of the first label. With fewer, an honest model's interval often reaches the tolerance
_USUAL_TOLERANCE = 0.02
_TOP_SLOTS = 10
_FEWEST_COMPARED = 60  # top slots, for the pages to be compared at all
_LEAST_AGREEMENT = 0.25  # where two unrelated rankers have 0, and two equal ones 1


def judge(deployment: Deployment, new: Ranker, live: Ranker, held_out: Place | None, workers: Workers) -> list[Finding]:
    """Both are under the policy. Any finding that `fails` holds the new version back."""
    findings = []
    pages = sampled_requests(deployment, [new, live])
    predicts_better = False
    if held_out:
        pages_file = Fetched("the held-out pages", [Split(held_out)])
        evaluation = evaluate_log(new, pages_file, Question(baseline=live, for_gate=True), workers)
        of_first_label, predicts_better = _first_label(
            evaluation, is_new_network=not has_same_model(live.config, new.config)
        )
        findings = [of_first_label, *_calibration(evaluation)]
        for check in new.config.checks:
            if (check.label, check.metric, check.by) != (new.config.labels[0], "logloss", None):
                findings += check_findings(evaluation, check)
        pages = pages or evaluation.sample[0]
    return findings + (_agreement(new, live, pages, predicts_better) if pages else [])


def _first_label(evaluation: Evaluation, is_new_network: bool) -> tuple[Finding, bool]:
    """It has the most positives, so its log loss shows a broken training even on a small day."""
    config = evaluation.config
    label = config.labels[0]
    of_log_loss = sorted(
        (check for check in config.checks if check.metric == "logloss"), key=lambda check: check.label != label
    )
    tolerance = (of_log_loss[0].tolerance if of_log_loss else 0) or _USUAL_TOLERANCE
    gain, low, high = interval(relative_gains(evaluation, Check(label=label, metric="logloss"), "all"))
    if gain is None or low is None or high is None:
        return Finding("cannot tell", f"logloss of {label}: the two versions cannot be compared on it."), False
    sentence = gain_sentence(f"logloss of {label}", gain, low, high, tolerance)
    if low >= -tolerance:
        return Finding("passes", sentence), low > 0
    must_prove = evaluation.positives[label, "all"] >= _POSITIVES_TO_PROVE
    shows_harm = (high < 0 or is_new_network) and gain < -tolerance  # a new network gets no benefit of the doubt
    return Finding("fails" if must_prove or shows_harm else "cannot tell", sentence), False


def _calibration(evaluation: Evaluation) -> list[Finding]:
    """On the day of a sale both versions are off, so it is harm only where the live one is nearer."""
    label = evaluation.config.labels[-1]
    key = (label, "calibration", "all")
    if (
        evaluation.positives[label, "all"] < FEWEST_POSITIVES
        or not evaluation.baseline
        or key not in evaluation.baseline
    ):
        return []
    value, low, high = interval(evaluation.model[key])
    before = evaluation.baseline[key][0]
    if value is None or low is None or high is None:
        return []
    is_off = high < CALIBRATED[0] or low > CALIBRATED[1]
    is_worse = abs(np.log(value)) > abs(np.log(before)) + np.log(CALIBRATED[1]) / 2
    sentence = f"calibration of {label}: {value:.2f} (95%: {low:.2f} to {high:.2f}), against the live {before:.2f}."
    return [Finding("fails" if is_off and is_worse else "passes", sentence)]


def _agreement(new: Ranker, live: Ranker, pages: Pages, predicts_better: bool) -> list[Finding]:
    """How many of a page's top slots the two fill with the same items, beyond what chance would give.

    Pages may differ wildly for a good reason: the live version is wrong, or the config values them in another way.
    """
    top = np.minimum(_TOP_SLOTS, pages.lengths // 3)
    if top.sum() < _FEWEST_COMPARED or new.config.rank != live.config.rank:
        return []
    chosen = []
    for ranker in (new, live):
        placed = build_pages(ranker.scorer, FilePages(ranker, pages).candidates(), ranker.search(_TOP_SLOTS))
        chosen.append(placed.row[placed.slot < pages.spread(top)[placed.row]])
    by_chance = (top**2 / pages.lengths).sum() / top.sum()
    shared = len(np.intersect1d(*chosen)) / max(*map(len, chosen), 1)
    is_alike = (shared - by_chance) / (1 - by_chance) >= _LEAST_AGREEMENT or not len(chosen[1])
    sentence = (
        f"pages: {shared:.0%} of the top slots hold the live version's items, where chance gives {by_chance:.0%}."
    )
    return [Finding("passes" if is_alike or predicts_better else "fails", sentence)]
