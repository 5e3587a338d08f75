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
    Finding,
    gain_sentence,
    relative_gains,
    run_gate,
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
        is_new_network = not has_same_model(live.config, new.config)
        of_first_label, predicts_better = _first_label(evaluation, is_new_network)
        judged_above = (new.config.labels[0], "logloss", None)
        checks = [check for check in new.config.checks if (check.label, check.metric, check.by) != judged_above]
        findings = [of_first_label, *run_gate(evaluation, checks)]
        pages = pages or evaluation.sample[0]
    return findings + (_agreement(new, live, pages, predicts_better) if pages else [])


def _first_label(evaluation: Evaluation, is_new_network: bool) -> tuple[Finding, bool]:
    """It has the most positives, so its log loss shows a broken training even on a small day."""
    config = evaluation.config
    label = config.labels[0]
    of_log_loss = [check for check in config.checks if check.metric == "logloss"]
    of_log_loss.sort(key=lambda check: check.label != label)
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
