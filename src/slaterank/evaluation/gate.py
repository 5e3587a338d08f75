"""The gate of `evaluate` and of `daily`: whether a model may go live, must not, or cannot be judged on this log."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from slaterank.config import Check
from slaterank.evaluation.results import Evaluation, Figures
from slaterank.evaluation.scorecard import LIFT
from slaterank.evaluation.sums import interval
from slaterank.evaluation.verdicts import LIFT_REMEDY

Outcome = Literal["passes", "fails", "cannot tell", "skipped"]
FAILS = 3  # the exit codes
CANNOT_TELL = 4
_CALIBRATED = (0.8, 1.25)
FEWEST_POSITIVES = 100  # with fewer, a resampled interval is too narrow


class Finding(NamedTuple):
    outcome: Outcome
    sentence: str


def run_gate(evaluation: Evaluation, checks: Sequence[Check] | None = None) -> list[Finding]:
    """A finding per check and slice, and one of the calibration. By default the checks are the config's."""
    checks = evaluation.config.checks if checks is None else checks
    findings = [finding for check in checks for finding in _check_findings(evaluation, check)]
    return findings + _calibration(evaluation)


def verdict_of(findings: list[Finding]) -> Outcome:
    outcomes = {finding.outcome for finding in findings}
    return "fails" if "fails" in outcomes else "cannot tell" if "cannot tell" in outcomes else "passes"


def exit_code(findings: list[Finding]) -> int:
    return {"fails": FAILS, "cannot tell": CANNOT_TELL}.get(verdict_of(findings), 0)


def _calibration(evaluation: Evaluation) -> list[Finding]:
    """On the day of a sale every model is off. So beside a baseline, it fails only where that is clearly nearer."""
    label = evaluation.config.labels[-1]
    key = (label, "calibration", "all")
    value, low, high = interval(evaluation.model[key])
    if value is None or low is None or high is None or evaluation.positives[label, "all"] < FEWEST_POSITIVES:
        return []
    fails = high < _CALIBRATED[0] or low > _CALIBRATED[1]
    sentence = f"calibration of {label}: {value:.2f} (95%: {low:.2f} to {high:.2f}), where 1 is right."
    if evaluation.baseline and key in evaluation.baseline:
        of_baseline = evaluation.baseline[key][0]
        fails &= bool(abs(np.log(value)) > abs(np.log(of_baseline)) + np.log(_CALIBRATED[1]) / 2)
        sentence += f" The baseline's is {of_baseline:.2f}."
    return [Finding("fails" if fails else "passes", sentence)]


def _check_findings(evaluation: Evaluation, check: Check) -> list[Finding]:
    """Each must rule out a loss beyond its tolerance."""
    title = f"{check.metric} of {check.label}"
    if check.metric == LIFT and evaluation.examination is None:
        remedy = "Too few of these rows are shuffled." if evaluation.config.columns.shuffled else LIFT_REMEDY
        return [Finding("cannot tell", f"{title}: there is no lift. {remedy}")]
    if check.metric == LIFT and evaluation.examination and evaluation.examination.has_few_clicks:
        return [Finding("cannot tell", f"{title}: the shuffled rows have too few clicks. Judge on more days.")]
    if not check.by:
        return [_judge(evaluation, check, "all", title)]

    figures = evaluation.gate_slices[check.by]
    slices = [name for label, name in figures.positives if label == check.label and name != "all"]
    small = [name for name in slices if figures.positives[check.label, name] < FEWEST_POSITIVES]
    findings = [_judge(figures, check, name, f"{title} in {check.by} {name}") for name in slices if name not in small]
    if small:
        sentence = f"{title} in {check.by} {', '.join(small)}: under {FEWEST_POSITIVES} positives each."
        findings.append(Finding("skipped" if findings else "cannot tell", sentence))
    return findings


def _judge(figures: Figures, check: Check, slice_name: str, title: str) -> Finding:
    positives = figures.positives[check.label, slice_name]
    if positives < FEWEST_POSITIVES:
        more = f", about {FEWEST_POSITIVES / positives:.1f} times as much data" if positives else ""
        return Finding(
            "cannot tell", f"{title}: there are {positives} positives, and {FEWEST_POSITIVES} are needed{more}."
        )
    gain, low, high = interval(relative_gains(figures, check, slice_name))
    if gain is None or low is None or high is None:
        cause = " A page's metric needs a `by` column that is the same for a whole page." if check.by else ""
        return Finding("cannot tell", f"{title}: it cannot be computed for both rankers on this log.{cause}")

    sentence = gain_sentence(title, gain, low, high, check.tolerance)
    if low >= -check.tolerance:
        return Finding("passes", sentence)
    if high < 0:
        return Finding("fails", sentence)
    # An interval narrows with the root of the data. It must shrink until it passes, or until it shows a loss.
    to_pass = (gain - low) / (gain + check.tolerance) if gain > -check.tolerance else np.inf
    to_fail = (high - gain) / -gain if gain < 0 else np.inf
    factor = min(to_pass, to_fail) ** 2
    remedy = f"About {factor:.1f} times as much data would settle it." if factor < 1e3 else "Allow a tolerance."
    return Finding("cannot tell", f"{sentence} {remedy}")


def gain_sentence(title: str, gain: float, low: float, high: float, tolerance: float) -> str:
    return f"{title}: a gain of {gain:+.2%} (95%: {low:+.2%} to {high:+.2%}), where {-tolerance:+.2%} is allowed."


def relative_gains(figures: Figures, check: Check, slice_name: str) -> np.ndarray:
    """Draws of the model's gain, as a share of the baseline's figure. Without a baseline, that is the reference's."""
    key = check.label, check.metric, slice_name
    others = figures.reference if figures.baseline is None else figures.baseline
    if key not in figures.model or key not in others:
        return np.full(1, np.nan)
    of_model = figures.compared(key)
    other = others[key]
    if check.metric == LIFT:
        return (of_model - other) / np.abs(figures.signs[check.label, slice_name] + other)
    if check.metric == "calibration":
        return np.abs(other - 1) - np.abs(of_model - 1)
    gain = other - of_model if check.metric == "logloss" else of_model - other
    return gain / np.where(other != 0, np.abs(other), np.nan)
