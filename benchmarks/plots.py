"""The README's two plots."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import daily, large_log

_COLOURS = {"slaterank": "#1f5fbf", "best trees": "#d9730d", "never retrained": "#8fb3e8"}


def _axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.6), dpi=130, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes


def _line(axes: Axes, x: Sequence[int], gains: Sequence[float], ranker: str, label: str) -> None:
    axes.plot(x, 100 * np.array(gains), "o-", color=_COLOURS[ranker], markersize=3.5, label=label)


def draw(folder: Path) -> None:
    axes = _axes("Ten days of the loop (simulated)", "day", "true GMV over the live order, %")
    every_day, tree_days = (np.array(days) - daily.FIRST_DAY for days in (daily.DAYS, daily.TREE_DAYS))
    _line(axes, every_day, daily.gains_by_day("daily"), "slaterank", "slaterank with daily")
    _line(axes, every_day, daily.gains_by_day("never retrained"), "never retrained", "slaterank, never retrained")
    _line(axes, tree_days, daily.gains_by_day("best trees"), "best trees", "the best trees, retrained")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.legend(frameon=False, fontsize=8)
    axes.figure.savefig(folder / "by-day.png")

    axes = _axes("Shoppers with hidden tastes (simulated)", "pages in the log", "true GMV over the live order, %")
    trees, ours = np.array([large_log.gains(pages) for pages in large_log.SIZES]).T
    _line(axes, large_log.SIZES, ours, "slaterank", "slaterank")
    _line(axes, large_log.SIZES, trees, "best trees", "the best trees")
    axes.set_xscale("log")
    axes.set_xticks(large_log.SIZES, [f"{pages:,}" for pages in large_log.SIZES])
    axes.minorticks_off()
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, fontsize=8)
    axes.figure.savefig(folder / "by-size.png")
