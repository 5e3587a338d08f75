"""The README's two plots. A line is the mean over seeds, and a band their range."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import daily, shops

_COLOURS = {"slaterank": "#1f5fbf", "best trees": "#d9730d", "never retrained": "#8fb3e8"}


def _axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.6), dpi=130, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    return axes


def _line(axes: Axes, x: Sequence[int], by_seed: np.ndarray, ranker: str, label: str) -> None:
    axes.plot(x, 100 * by_seed.mean(axis=0), "o-", color=_COLOURS[ranker], markersize=3.5, label=label)
    axes.fill_between(x, 100 * by_seed.min(axis=0), 100 * by_seed.max(axis=0), color=_COLOURS[ranker], alpha=0.15, lw=0)


def draw(folder: Path) -> None:
    axes = _axes("Ten days of the loop (simulated)", "day", "true GMV over the live order, %")
    every_day, tree_days = (np.array(days) - daily.FIRST_DAY for days in (daily.DAYS, daily.TREE_DAYS))
    _line(axes, every_day, daily.gains_by_day("daily"), "slaterank", "slaterank with daily")
    _line(axes, every_day, daily.gains_by_day("never retrained"), "never retrained", "slaterank, never retrained")
    _line(axes, tree_days, daily.gains_by_day("best trees"), "best trees", "the best trees, retrained")
    axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
    axes.legend(frameon=False, fontsize=8)
    axes.figure.savefig(folder / "by-day.png")

    axes = _axes("The lead where shoppers tire of a brand (simulated)", "pages in the log", "points of true GMV")
    by_size = [shops.compared(shops.GROWING, pages)[0] for pages in shops.SIZES]
    leads = np.column_stack([gains["slaterank"] - gains["best trees"] for gains in by_size])
    _line(axes, shops.SIZES, leads, "slaterank", "slaterank over the best trees")
    axes.set_xscale("log")
    axes.set_xticks(shops.SIZES, [f"{pages:,}" for pages in shops.SIZES])
    axes.minorticks_off()
    axes.axhline(0, color="black", linewidth=0.8)
    axes.legend(frameon=False, fontsize=8)
    axes.figure.savefig(folder / "by-size.png")
