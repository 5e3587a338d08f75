"""What an evaluation found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slaterank.config import Config
from slaterank.corrections.shuffle_sums import Measured
from slaterank.evaluation.examination import Examination
from slaterank.evaluation.scorecard import Draws
from slaterank.evaluation.sums import interval
from slaterank.logs.pages import Pages

Key = tuple[str, str, str]  # label, metric, slice


@dataclass
class Figures:
    """The metrics under one slicing."""

    model: Draws = field(default_factory=dict)
    reference: Draws = field(default_factory=dict)  # position alone as shown, and the logged order otherwise
    baseline: Draws | None = None
    on_equal_terms: Draws = field(default_factory=dict)  # the model's, without the slot, against a column of scores
    positives: Counter[tuple[str, str]] = field(default_factory=Counter)  # per label and slice
    signs: dict[tuple[str, str], float] = field(default_factory=dict)  # of the totals that the lifts are relative to

    def compared(self, key: Key) -> np.ndarray:
        """The model's draws, as they are set against the baseline's."""
        return self.on_equal_terms.get(key, self.model[key])


class Reach(NamedTuple):
    """How far down the upstream list a ranker's pages go, where it may choose among unshown candidates too."""

    ranker: str
    unshown: float  # the share of its slots that go to candidates which the log did not show
    median_rank: float | None
    deep_rank: float | None  # that nine in ten of its items stay within


@dataclass
class Evaluation(Figures):
    config: Config = field(kw_only=True)
    origin: str = ""
    counts: Counter[str] = field(default_factory=Counter)
    sample: list[Pages] = field(default_factory=list)  # the first pages in hash order, for a closer look
    times: tuple[float, float] = (np.inf, -np.inf)  # the first and last, in days
    examination: Examination | None = None
    competition: dict[str, Measured] = field(default_factory=dict)
    units_needed: float | None = None  # per arm of an A/B test, to show the lift of `goal`
    context_slope: np.ndarray | None = None  # observed over predicted context effects, on shuffled rows
    context_size: float = 0  # the predicted effects' RMS, as a share of the first label's rate
    revenue_cap: float = np.inf
    drift: list[str] = field(default_factory=list)
    reach: list[Reach] = field(default_factory=list)
    by: str | None = None  # the column whose values name the slices
    gate_slices: dict[str, Figures] = field(default_factory=dict)  # per `by` of the gate's checks

    @property
    def goal(self) -> str:
        """What the verdict and the released gate judge."""
        return next((name for name in self.config.money if self.config.value.get(name)), self.config.labels[-1])

    def difference(self, key: Key) -> tuple[float | None, float | None, float | None]:
        assert self.baseline is not None
        return interval(self.compared(key) - self.baseline.get(key, np.nan))

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for key in self.model:
            draws = self.compared(key)
            row = dict(zip(("label", "metric", "slice", "value", "low", "high"), (*key, *interval(draws)), strict=True))
            if self.baseline is not None:
                row |= dict(zip(("diff", "diff_low", "diff_high"), self.difference(key), strict=True))
            rows.append(row)
        return rows
