"""An evaluation in plain words, and the gate for a daily job."""

from typing import NamedTuple

from slaterank.errors import ConfigError
from slaterank.evaluation.evaluate import Evaluation
from slaterank.evaluation.metrics import NDCG
from slaterank.evaluation.scorecard import LIFT
from slaterank.evaluation.sums import interval

NDCG_CAVEAT = "Unless the logged order was random, NDCG favours a model that copies the old ranker."
_FLAT_CAVEAT = (
    "But here lower slots get as many positives as higher ones, as in relevance judgements, so no order can earn"
    " much more than another. Judge by NDCG."
)
_CALIBRATED = (0.8, 1.25)
_LIFT_REMEDY = (
    "Serve a few pages shuffled (`serve --explore 0.05`) and name that column with --shuffled, or give"
    " model.position_bias in the model's config.yaml."
)


class Verdict(NamedTuple):
    word: str  # better, worse, within noise, or nothing
    sentence: str


def order_name(evaluation: Evaluation) -> str:
    return "shown order" if evaluation.config.columns.position else "row order"


def word_for(low: float, high: float) -> str:
    return "better" if low > 0 else "worse" if high < 0 else "within noise"


def page_verdict(evaluation: Evaluation) -> Verdict:
    """About the page that would be served: by the lift where there is one, and else by NDCG."""
    goal = evaluation.goal
    has_lift = _has_lift(evaluation)
    key = (goal, LIFT if has_lift else NDCG, "all")
    other = evaluation.reference if evaluation.baseline is None else evaluation.baseline
    rival = (
        "the baseline"
        if evaluation.baseline is not None
        else "the live order"
        if has_lift
        else f"the log's {order_name(evaluation)}"
    )
    gain, low, high = interval(evaluation.model[key] - other.get(key, float("nan")))
    if gain is None or low is None or high is None:
        return Verdict("", f"This log is too small to judge the model's pages by {goal}.")
    word = word_for(low, high)
    if has_lift:
        figures = f"an estimated {gain:+.1%} (95%: {low:+.1%} to {high:+.1%})"
        claim = {
            "better": "The model's pages would earn more",
            "worse": "The model's pages would earn less",
            "within noise": "This log cannot tell whether the model's pages would earn more or less",
        }[word]
        sentence = f"{claim} {goal} than {rival}: {figures}."
        is_flat = evaluation.examination is not None and evaluation.examination.is_flat
        return Verdict(word, f"{sentence} {_FLAT_CAVEAT}" if is_flat else sentence)
    figures = f"{100 * gain:+.2f} points (95%: {100 * low:+.2f} to {100 * high:+.2f})"
    return Verdict(
        word,
        f"What the model's pages would earn cannot be estimated from this log. By {NDCG} of {goal},"
        f" they are {figures} against {rival}.",
    )


def gate_failures(evaluation: Evaluation) -> list[str]:
    """Why the model must not go live. Empty if it may."""
    if evaluation.baseline is None and not _has_lift(evaluation):
        raise ConfigError(
            f"--fail-if-worse needs a --baseline, a --baseline-score or a lift. For a lift: {_LIFT_REMEDY}"
        )
    verdict = page_verdict(evaluation)
    label = evaluation.config.labels[-1]
    failures = [verdict.sentence] if verdict.word == "worse" else []
    _, low, high = interval(evaluation.model[label, "calibration", "all"])
    if low is not None and high is not None and (high < _CALIBRATED[0] or low > _CALIBRATED[1]):
        failures.append(
            f"The calibration of {label} is {low:.2f} to {high:.2f}, outside {_CALIBRATED[0]} to {_CALIBRATED[1]}."
        )
    return failures


def notes(evaluation: Evaluation) -> list[str]:
    counts = evaluation.counts
    found = [
        f"{label}: {counts[f'no {label}']:,} pages with no positive are left out of GAUC and NDCG,"
        f" and {counts[f'only {label}']:,} with only positives out of GAUC."
        for label in evaluation.config.labels
    ]
    if counts["seen"]:
        found.append(f"The model was trained on {counts['seen']:,} of these pages, which flatters it.")
    if counts["no baseline score"]:
        found.append(f"{counts['no baseline score']:,} rows have no baseline score. The baseline ranks them last.")
    return [*found, NDCG_CAVEAT]


def lift_notes(evaluation: Evaluation) -> list[str]:
    examination = evaluation.examination
    counts = evaluation.counts
    if examination is None:
        return [
            "The lift cannot be estimated: without clicks on shuffled rows,"
            f" position bias cannot be told from merit. {_LIFT_REMEDY}"
        ]
    source = (
        "model.position_bias" if examination.clicks is None else f"{examination.clicks:,.0f} clicks on shuffled rows"
    )
    found = [
        f"The lift is measured on {counts['lift_rows']:,} rows, with position bias from {source}."
        " The live order is the logged one, whichever ranker or arm made it."
        " The lift only reorders the items that were shown, and takes the effect of the items above on the"
        " model's word."
    ]
    if examination.has_few_clicks:
        found.append("That is few clicks for so many slots, so the interval is too narrow. Judge on more days.")
    if counts["fixed_rows"]:
        found.append(f"{counts['fixed_rows']:,} rows stood in slots that no shuffle covers, and stay where they were.")
    if evaluation.units_needed:
        unit = "users" if evaluation.config.columns.user else "pages"
        found.append(
            f"To show this lift in {evaluation.goal}, an A/B test as long as this log needs about"
            f" {float(f'{evaluation.units_needed:.2g}'):,.0f} {unit} in each arm (5% level, 80% power)."
        )
    return found + _context_notes(evaluation)


def _context_notes(evaluation: Evaluation) -> list[str]:
    slope, low, high = (None, None, None) if evaluation.context_slope is None else interval(evaluation.context_slope)
    if slope is None or low is None or high is None:
        return []
    if low <= 0:
        finding = "they do not hold" if high < 1 else "these rows cannot tell whether they hold"
    elif high < 1:
        finding = "they hold in part"
    else:
        finding = "they hold" if low <= 1 else "they point the right way, but are too weak"
    return [
        f"On shuffled rows, the model's context effects came out at {slope:.2f} of their predicted size (95%:"
        f" {low:.2f} to {high:.2f}): {finding}."
    ]


def _has_lift(evaluation: Evaluation) -> bool:
    return (evaluation.goal, LIFT, "all") in evaluation.model
