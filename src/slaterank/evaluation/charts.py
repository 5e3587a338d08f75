"""The report's charts, as SVG data URLs."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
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
    return _image(figure)


def calibration(bins: np.ndarray) -> str:
    axes = (figure := Figure(_SMALL, layout="constrained")).subplots()
    axes.axline((0, 0), slope=1, color="#999", linewidth=1)
    axes.plot(*bins.T, marker="o", color=_BLUE)
    axes.set(xlabel="predicted", ylabel="observed")
    return _image(figure)


def position_bias(examination: Examination | None, of_model: np.ndarray) -> str:
    """`of_model` is the factor that the model itself gives each slot."""
    axes = (figure := Figure((5.4, 3), layout="constrained")).subplots()
    axes.plot(np.arange(len(of_model)) + 1, of_model, color=_ORANGE, label="in the model")
    if examination:
        slots = np.flatnonzero(examination.scope.covers(np.arange(examination.rates.shape[1])))
        rates = examination.rates[:, slots]
        axes.plot(
            slots + 1,
            rates[0],
            marker="o",
            color=_BLUE,
            label="given" if examination.clicks is None else "on shuffled rows",
        )
        axes.fill_between(slots + 1, *np.quantile(rates, [0.025, 0.975], axis=0), color=_BLUE, alpha=0.15, linewidth=0)
    axes.set(xlabel="slot", ylabel="examined, against the first slot", ylim=(0, None))
    axes.legend(frameon=False)
    return _image(figure)


def tradeoffs(points: list[Tradeoff]) -> str:
    axes = (figure := Figure((5.4, 3), layout="constrained")).subplots()
    axes.plot([point.first_label for point in points], [point.gmv for point in points], marker="o", color=_BLUE)
    for number, point in enumerate(points, 1):
        axes.annotate(str(number), (point.first_label, point.gmv), xytext=(5, 3), textcoords="offset points")
    axes.set(xlabel="first label, a page", ylabel="GMV a page")
    return _image(figure)


def charge_effects(points: list[ChargeEffect]) -> str:
    figure = Figure((5.4, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        [100 * traded.orders for traded in points], [100 * traded.money for traded in points], marker="o", color=_BLUE
    )
    for point in points:
        axes.annotate(
            f"{point.competition:g}", (100 * point.orders, 100 * point.money), xytext=(5, 3), textcoords="offset points"
        )
    axes.set(xlabel="change in the last label, %", ylabel="change in GMV, %")
    return _image(figure)


def over_days(days: list[str], panels: dict[str, dict[str, list[float | None]]], set_aside: list[str]) -> str:
    """A panel per figure, and in each a line per arm. A grey band marks a day that was set aside."""
    figure = Figure((9, 5), layout="constrained")
    dates = np.array(days, "M8[D]")
    for axes, (title, lines) in zip(figure.subplots(2, 2, sharex=True).flat, panels.items(), strict=True):
        for arm, values in lines.items():
            axes.plot(dates, np.array(values, float), marker="o", markersize=4, label=arm.replace("$", r"\$"))
        for day in np.array(set_aside, "M8[h]"):
            axes.axvspan(day - 12, day + 12, color="#e5e7eb", linewidth=0)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_ylim(bottom=0)
        _label_days(axes, dates)
    figure.axes[0].legend(frameon=False)
    return _image(figure)


def lift_over_days(days: list[str], lift_low_high: list[list[float | None]]) -> str:
    axes = (figure := Figure((9, 2.6), layout="constrained")).subplots()
    dates = np.array(days, "M8[D]")
    lift, low, high = 100 * np.array(lift_low_high, float)
    axes.axhline(0, color="#999", linewidth=1)
    axes.plot(dates, lift, marker="o", markersize=4, color=_BLUE)
    axes.fill_between(dates, low, high, color=_BLUE, alpha=0.15, linewidth=0)
    axes.set(ylabel="lift so far, %")
    _label_days(axes, dates)
    return _image(figure)


def _label_days(axes: Axes, dates: np.ndarray) -> None:
    labelled = dates[:: 1 + len(dates) // 7]
    axes.set_xticks(labelled, [str(day)[5:] for day in labelled])


def _image(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
