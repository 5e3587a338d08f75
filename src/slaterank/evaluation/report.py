"""One self-contained HTML page. Users' names go through the template's escaping, and never into a chart."""

import base64
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from slaterank.evaluation.comparison import verdict
from slaterank.evaluation.evaluate import Evaluation
from slaterank.evaluation.insight import look_closer
from slaterank.evaluation.metrics import NDCG
from slaterank.evaluation.sums import interval
from slaterank.io.output import replacing
from slaterank.model.model import Model
from slaterank.model.parts import Record

Rows = list[dict[str, Any]]
_BLUE, _ORANGE = "#2563eb", "#ea580c"


def write_report(path: Path, model: Model, evaluation: Evaluation, ablation: Rows | None = None) -> None:
    insight, record, last = look_closer(model, evaluation.sample), model._parts.record, model._encoder.config.labels[-1]
    rows = [
        {**row, "verdict": verdict(row), "reference": interval(evaluation.reference[key])[0]}
        for key, row in zip(evaluation.model, evaluation.rows(), strict=True)
    ]
    ladders = {m: [row for row in ablation or [] if (row["label"], row["metric"]) == (last, m)] for m in ("auc", NDCG)}
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    html = page.from_string(files(__package__).joinpath("report.html").read_text("utf-8")).render(
        verdicts=[*_ablation_verdicts(ladders["auc"]), *_verdicts(evaluation, last)],
        evaluation=evaluation,
        whole=[row for row in rows if row["slice"] == "all"],
        slices=[
            row
            for row in rows
            if row["slice"] != "all" and row["label"] == last and row["metric"] in ("auc", "calibration", NDCG)
        ],
        ladders=ladders if ablation else {},
        last=last,
        insight=insight,
        record=record,
        curves=_learning_curves(record),
        calibration={label: _calibration(bins) for label, bins in insight.calibration.items()},
    )
    with replacing(path) as partial:
        partial.write_text(html, "utf-8")


def _verdicts(evaluation: Evaluation, last: str) -> list[tuple[str, str]]:
    """Each a judgement, and the sentence behind it."""
    verdicts = []
    views = [(last, "auc", "As shown", "position alone"), (last, NDCG, "Re-ranked", "the shown order")]
    if evaluation.baseline and last != "gmv" and ("gmv", NDCG, "all") in evaluation.model:
        views.append(("gmv", *views[1][1:]))
    for label, metric, view, reference in views:
        key = (label, metric, "all")
        other, name = (
            (evaluation.baseline, "the baseline") if evaluation.baseline else (evaluation.reference, reference)
        )
        gain, low, high = interval(evaluation.model[key] - other.get(key, np.nan))
        if gain is None or low is None or high is None:
            verdicts.append(("", f"{view}: this log is too small to compare {metric} of {label}."))
            continue
        judgement = verdict({"metric": metric, "diff": gain, "diff_low": low, "diff_high": high})
        figures = f"{100 * gain:+.2f} points against {name} (95%: {100 * low:+.2f} to {100 * high:+.2f})"
        verdicts.append((judgement, f"{view}, {metric} of {label} is {evaluation.model[key][0]:.4f}: {figures}."))
    return verdicts


def _ablation_verdicts(rows: Rows) -> list[tuple[str, str]]:
    pairs: dict[str, list[str]] = {"better": [], "worse": [], "within noise": []}
    for row in rows:
        pairs.get(row["verdict"], []).append(f"“{row['variant']}” against “{row['against']}”")
    return [(word, f"In AUC: {'; '.join(found)}.") for word, found in pairs.items() if found]


def _learning_curves(record: Record) -> str | None:
    if not record.steps and not record.rounds:
        return None
    figure = Figure((9, 2.8), layout="constrained")
    held_out = "each day, before training on it" if record.rounds and "day" in record.rounds[0] else "validation"
    for axes, metric, title in zip(figure.subplots(1, 2), ("auc", "logloss"), ("AUC", "log loss"), strict=True):
        for points, name, style in (
            (record.steps, "training", {"color": _BLUE}),
            (record.rounds, held_out, {"color": _ORANGE, "marker": "o"}),
        ):
            axes.plot(
                *np.array([[point["step"], point[metric]] for point in points], float).reshape(-1, 2).T,
                label=name,
                **style,
            )
        axes.set(xlabel="step", ylabel=title)
    figure.axes[0].legend(frameon=False)
    return _image(figure)


def _calibration(bins: np.ndarray) -> str:
    figure = Figure((3.6, 3), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="#999", linewidth=1)
    axes.plot(*bins.T, marker="o", color=_BLUE)
    axes.set(xlabel="predicted", ylabel="observed")
    return _image(figure)


def _image(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
