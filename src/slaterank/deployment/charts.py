"""The daily report's charts."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from slaterank import clock
from slaterank.deployment.experiments.lift import Lift
from slaterank.deployment.timeline import Change
from slaterank.evaluation.charts import image_of

_CHANGE_STYLES = {"deploy": "-", "rollback": "-.", "policy": "--", "config": (0, (3, 1, 1, 1, 1, 1)), "catalogue": ":"}
_LEGEND_COLUMNS = 5


class Marks(NamedTuple):
    set_aside: list[str]
    unusual: list[str]  # such as a sale's
    changes: list[Change]


def over_days(days: list[str], panels: dict[str, dict[str, list[float | None]]], marks: Marks) -> str:
    """A panel per figure, and in each a line per arm."""
    figure = Figure((9, 5.4), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(2, 2, sharex=True).flat, panels.items(), strict=True):
        for arm, values in lines.items():
            axes.plot(_middles(days), np.array(values, float), marker="o", markersize=4, label=_as_text(arm))
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        _mark(axes, days, marks)
    return _with_legend(figure)


def lifts_over_days(days: list[str], lifts: dict[str, list[Lift | None]], metric: str, marks: Marks) -> str:
    """Each test's lift so far, with its interval."""
    figure = Figure((9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="#999", linewidth=1)
    for name, by_day in lifts.items():
        lift, low, high = 100 * np.array([(each or Lift())[2:5] for each in by_day], float).T
        (line,) = axes.plot(_middles(days), lift, marker="o", markersize=4, label=_as_text(name))
        axes.fill_between(_middles(days), low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set_title(f"lift so far in {_as_text(metric)} per visitor, %", loc="left", fontsize=11)
    _mark(axes, days, marks)
    return _with_legend(figure)


def _middles(days: list[str]) -> np.ndarray:
    return np.array([clock.day_number(day) + 0.5 for day in days])


def _mark(axes: Axes, days: list[str], marks: Marks) -> None:
    shadings = {"set aside": ("#e5e7eb", marks.set_aside), "unusual level": ("#fef3c7", marks.unusual)}
    for label, (colour, marked) in shadings.items():
        for middle in _middles(marked):
            axes.axvspan(middle - 0.5, middle + 0.5, color=colour, linewidth=0, zorder=0, label=label)
    middles = _middles(days)
    for change in marks.changes:
        if (day := change.time / clock.DAY_SECONDS) <= middles[-1] + 0.5:
            axes.axvline(day, color="#555", linewidth=1, linestyle=_CHANGE_STYLES[change.kind], label=change.kind)
    step = 1 + len(days) // 7
    axes.set_xticks(middles[::step], [day[5:] for day in days[::step]])
    axes.set_xlim(middles[0] - 0.6, middles[-1] + 0.6)


def _with_legend(figure: Figure) -> str:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    by_label = dict(zip(labels, handles, strict=True))
    figure.legend(by_label.values(), by_label.keys(), loc="outside lower center", ncols=_LEGEND_COLUMNS, frameon=False)
    return image_of(figure)


def _as_text(name: str) -> str:
    """Matplotlib reads `$` as the start of a formula, and hides a label that starts with `_`."""
    return name.replace("$", r"\$").replace("_", " _", name.startswith("_"))
