"""The report's charts, as SVG data URLs."""

import base64
import io

import numpy as np
from matplotlib.figure import Figure

from slaterank.evaluation.examination import Examination
from slaterank.evaluation.tradeoffs import ChargeEffect, Tradeoff
from slaterank.model.parts import Record

_BLUE = "#2563eb"
_ORANGE = "#ea580c"
_SMALL = (3.8, 3)


def learning_curves(record: Record) -> str | None:
    if max(len(record.steps), len(record.rounds)) < 2:
        return None
    figure = Figure((9, 2.8), layout="constrained")
    held_out = "each day, before training on it" if record.rounds and "day" in record.rounds[0] else "validation"
    lines = ((record.steps, "training", _BLUE, ""), (record.rounds, held_out, _ORANGE, "o"))
    for axes, metric, title in zip(figure.subplots(1, 2), ("auc", "logloss"), ("AUC", "log loss"), strict=True):
        for points, name, colour, marker in lines:
            steps, values = np.array([[point["step"], point[metric]] for point in points], float).reshape(-1, 2).T
            axes.plot(steps, values, label=name, color=colour, marker=marker)
        axes.set(xlabel="step", ylabel=title)
    figure.axes[0].legend(frameon=False)
    return image_of(figure)


def calibration(bins: np.ndarray) -> str:
    axes = (figure := Figure(_SMALL, layout="constrained")).subplots()
    axes.axline((0, 0), slope=1, color="#999", linewidth=1)
    axes.plot(*bins.T, marker="o", color=_BLUE)
    axes.set(xlabel="predicted", ylabel="observed")
    return image_of(figure)


def position_bias(examination: Examination | None, of_model: dict[str, np.ndarray]) -> str:
    """`of_model` has the factor that the model itself gives each slot, per surface."""
    axes = (figure := Figure((5.4, 3), layout="constrained")).subplots()
    measured = examination.curves() if examination else {}
    source = "given" if examination and examination.clicks is None else "on shuffled rows"
    for at, surface in enumerate({**of_model, **measured}):
        prefix = surface.replace("$", r"\$").lstrip("_") + ", " if surface else ""
        if (factors := of_model.get(surface)) is not None:
            axes.plot(np.arange(len(factors)) + 1, factors, "--", color=f"C{at}", label=f"{prefix}in the model")
        if surface in measured:
            slots, rates = measured[surface]
            axes.plot(slots + 1, rates[0], marker="o", color=f"C{at}", label=prefix + source)
            low, high = np.quantile(rates, [0.025, 0.975], axis=0)
            axes.fill_between(slots + 1, low, high, color=f"C{at}", alpha=0.15, linewidth=0)
    axes.set(xlabel="slot", ylabel="examined, against the first slot", ylim=(0, None))
    axes.legend(frameon=False)
    return image_of(figure)


def tradeoffs(points: list[Tradeoff]) -> str:
    axes = (figure := Figure((5.4, 3), layout="constrained")).subplots()
    axes.plot([point.first_label for point in points], [point.gmv for point in points], marker="o", color=_BLUE)
    for number, point in enumerate(points, 1):
        axes.annotate(str(number), (point.first_label, point.gmv), xytext=(5, 3), textcoords="offset points")
    axes.set(xlabel="first label, a page", ylabel="GMV a page")
    return image_of(figure)


def charge_effects(points: list[ChargeEffect]) -> str:
    figure = Figure((5.4, 3), layout="constrained")
    axes = figure.subplots()
    percents = [(100 * point.orders, 100 * point.money) for point in points]
    axes.plot(*zip(*percents, strict=True), marker="o", color=_BLUE)
    for point, place in zip(points, percents, strict=True):
        axes.annotate(f"{point.competition:g}", place, xytext=(5, 3), textcoords="offset points")
    axes.set(xlabel="change in the last label, %", ylabel="change in GMV, %")
    return image_of(figure)


def image_of(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
